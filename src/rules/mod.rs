//! What the operator's aliases and rules make of a message. No I/O.

mod counts;
mod evaluation;
mod expansion;
mod limits;
mod matching;

pub use counts::{Counts, Slot};
pub use evaluation::{Addressee, Rejection, RuleEffects, evaluate, screen};
pub use expansion::{ExpansionError, FullName, MAX_TARGETS, Target, TargetKind, expand, expand_or_hold};
pub use limits::Charges;
pub use matching::match_all;
