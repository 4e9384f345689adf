//! How long this process has seen a destination fail.
//!
//! After each failed probe, a sweep gives up on waiting mail whose schedule has run out. It does so
//! only for an outage that this process has watched for a while, so that a week switched off does
//! not empty the queue.

use std::time::Duration;

use crate::clock::Moment;

/// The wall clock has jumped if it strays this far from the steady one. Drift is far less.
const CLOCK_JUMP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Outage {
    watched_since: Option<Moment>,
    is_sweeping: bool,
}

impl Outage {
    /// Gives how long the destination has been seen to fail. `None` if a sweep is under way already.
    pub fn start_sweep(&mut self, now: Moment) -> Option<Duration> {
        // After a jump of the clock, the deadlines prove nothing until the destination has been watched anew.
        let is_steady = |since: &Moment| now.wall.since(since.wall).abs_diff(now.steady - since.steady) < CLOCK_JUMP;
        let since = self.watched_since.filter(is_steady).unwrap_or(now);
        self.watched_since = Some(since);
        if self.is_sweeping {
            return None;
        }
        self.is_sweeping = true;
        Some(now.steady - since.steady)
    }

    pub fn finish_sweep(&mut self) {
        self.is_sweeping = false;
    }

    pub fn is_sweeping(&self) -> bool {
        self.is_sweeping
    }

    pub fn end(&mut self) {
        self.watched_since = None;
    }
}
