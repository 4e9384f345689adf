//! What the operator's rules make of a message. No I/O.

mod counts;
mod evaluation;
mod limits;
mod matching;

pub use counts::{Counts, Slot};
pub use evaluation::{Addressee, Rejection, RuleEffects, evaluate, screen};
pub use limits::Charges;
pub use matching::match_all;
