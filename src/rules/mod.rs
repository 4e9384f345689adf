//! What the operator's rules make of a message. No I/O.

mod counts;
mod evaluation;

pub use counts::{Counts, Slot};
pub use evaluation::{Addressee, Rejection, Ruling, evaluate};
