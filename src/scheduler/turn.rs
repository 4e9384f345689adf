//! What passes between the dispatcher and the task that works for a destination.

use std::time::Duration;

use super::threads::ThreadId;
use crate::clock::Moment;
use crate::retry::{AttemptKind, BlameDecision, Destination, Health};

/// The use of one thread by one destination, for one claim or one send.
#[derive(Clone, Debug)]
pub struct Turn {
    pub destination: Destination,
    /// The destination's health when the turn began.
    pub health: Health,
    pub started: Moment,
    pub attempt_kind: AttemptKind,
    /// No other mail goes to the destination during this send.
    pub is_alone: bool,
    pub thread: ThreadId,
}

impl Turn {
    /// Whether it goes to a failing destination.
    pub fn is_test(&self) -> bool {
        self.attempt_kind != AttemptKind::Normal
    }
}

/// What follows from an attempt.
#[derive(Debug)]
pub struct FollowUp {
    pub decision: BlameDecision,
    /// The destination's health, if the attempt changed it.
    pub health: Option<Health>,
    /// Set if waiting mail is to be checked for the end of its schedule. It is how long this process
    /// has seen the destination fail.
    pub sweep: Option<Duration>,
}
