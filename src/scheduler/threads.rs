//! Counting the threads in use. A send that is overdue gives its thread back and goes on waiting
//! without one, so that hosts that say nothing cannot take them all.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

/// How long a send may keep its thread from other mail. The more sends are overdue, the shorter it gets,
/// so that thousands of silent hosts are passed in seconds.
const LONGEST_PATIENCE: Duration = Duration::from_millis(500);
const SHORTEST_PATIENCE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ThreadId(u64);

#[derive(Clone, Copy)]
pub enum Work {
    Claim,
    Send { since: Instant },
}

pub struct Threads {
    /// Each with whether it tests a failing destination. The sends are in order of age.
    claims: BTreeMap<ThreadId, bool>,
    sends: BTreeMap<ThreadId, (Instant, bool)>,
    testing: usize,
    overdue: usize,
    max_overdue: usize,
    started: u64,
}

impl Threads {
    pub fn new(max_overdue: usize) -> Self {
        Self { claims: BTreeMap::new(), sends: BTreeMap::new(), testing: 0, overdue: 0, max_overdue, started: 0 }
    }

    pub fn busy(&self) -> usize {
        self.claims.len() + self.sends.len()
    }

    pub fn testing(&self) -> usize {
        self.testing
    }

    pub fn overdue(&self) -> usize {
        self.overdue
    }

    pub fn start(&mut self, work: Work, is_test: bool) -> ThreadId {
        self.started += 1;
        let id = ThreadId(self.started);
        match work {
            Work::Claim => {
                self.claims.insert(id, is_test);
            }
            Work::Send { since } => {
                self.sends.insert(id, (since, is_test));
            }
        }
        self.testing += usize::from(is_test);
        id
    }

    pub fn finish(&mut self, id: ThreadId) {
        match self.claims.remove(&id).or_else(|| self.sends.remove(&id).map(|(_, is_test)| is_test)) {
            Some(is_test) => self.testing -= usize::from(is_test),
            None => self.overdue -= 1,
        }
    }

    /// When the oldest send will be overdue, if there are `threads` in all.
    pub fn next_overdue(&self, threads: usize) -> Option<Instant> {
        if self.overdue >= self.max_overdue {
            return None;
        }
        let (_, (since, _)) = self.sends.first_key_value()?;
        let rounds = u32::try_from(1 + self.overdue / threads).unwrap_or(u32::MAX);
        Some(*since + (LONGEST_PATIENCE / rounds).max(SHORTEST_PATIENCE))
    }

    /// Takes the thread of the oldest send, if that is overdue.
    pub fn reclaim(&mut self, threads: usize, now: Instant) -> bool {
        let is_overdue = self.next_overdue(threads).is_some_and(|at| at <= now);
        if is_overdue && let Some((_, (_, is_test))) = self.sends.pop_first() {
            self.testing -= usize::from(is_test);
            self.overdue += 1;
        }
        is_overdue
    }
}
