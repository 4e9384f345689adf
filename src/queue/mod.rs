//! A recipient's life, from acceptance to its end. No I/O.
//!
//! Every change of state is made here: [`transition`] takes a row and an input, and gives the new
//! row and its events. `spool` stores the row, and logs, metrics, history and bounces are
//! all made from the events.

mod event;
mod input;
mod placement;
mod progress;
mod recipient;
#[cfg(test)]
mod tests;
mod transition;
mod wait;

pub use event::{AttemptOutcome, AttemptRecord, Event, Handling, HistoryOutcome, Notice, NoticeKind};
pub use input::{AttemptResult, Command, Context, Input};
pub use placement::{may_send, place, placement_signature};
pub use progress::Progress;
pub use recipient::{Claim, DeadLetter, GiveUp, Hold, NodeId, QueuedRecipient, Row, Token, Unresolved};
pub use transition::{Transition, transition};
pub use wait::{Stoppage, WaitCause, WaitClass};
