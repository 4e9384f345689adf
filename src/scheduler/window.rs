//! How many connections a destination gets: one at first, and one more with each success.

use std::time::Duration;

use crate::clock::Timestamp;

/// A destination that takes mail faster than this is worth claiming mail ahead for.
const QUICK: Duration = Duration::from_millis(250);
/// One that has taken nothing for this long is silent. Its pace cannot tell, since a relay that is
/// overrun makes every hop look slow.
const MOVING: Duration = Duration::from_secs(2);
/// How long to stay at the number of connections that a crowded destination took.
const CROWDED: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Window {
    /// Each connection can have a second delivery under way.
    pub overlaps: bool,
    beyond_first: usize,
    crowded_at: Option<Timestamp>,
    /// How long the last success took.
    pace: Option<Duration>,
    succeeded_at: Option<Timestamp>,
}

impl Window {
    pub fn size(&self, most: usize) -> usize {
        (1 + self.beyond_first).min(most)
    }

    /// How many deliveries may be under way.
    pub fn deliveries(&self, most: usize) -> usize {
        self.size(most) * if self.overlaps { 2 } else { 1 }
    }

    pub fn is_quick(&self) -> bool {
        self.pace.is_some_and(|pace| pace < QUICK)
    }

    pub fn is_moving(&self, now: Timestamp) -> bool {
        self.succeeded_at.is_some_and(|at| now.since(at) < MOVING)
    }

    /// How much mail is worth claiming before a connection is free for it.
    pub fn read_ahead(&self, most: usize) -> usize {
        match self.pace {
            // A claim takes about as long as two sends.
            _ if self.is_quick() => 2 * self.size(most),
            Some(_) => 1,
            None => 0,
        }
    }

    pub fn grow(&mut self, most: usize, took: Duration, now: Timestamp) {
        self.pace = Some(took);
        self.succeeded_at = Some(now);
        if self.crowded_at.is_none_or(|at| !(at..at + CROWDED).contains(&now)) {
            // Each round takes long with a far hop, so there are fewer of them.
            self.beyond_first = self.size(most) + if self.overlaps { 2 } else { 0 };
        }
    }

    /// The destination has turned a connection away while `open` others work.
    pub fn shrink_to(&mut self, open: usize, now: Timestamp) {
        self.beyond_first = open.min(self.beyond_first).saturating_sub(1);
        self.crowded_at = Some(now);
    }

    pub fn reset(&mut self) {
        self.beyond_first = 0;
        self.pace = None;
        self.overlaps = false;
    }
}
