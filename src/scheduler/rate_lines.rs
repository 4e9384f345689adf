//! The destinations that wait for their processor's rate. They are called a few at a time, or each
//! free place in a rate would have them all ask the repository for it.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use crate::clock::Timestamp;
use crate::retry::{Destination, Name};

/// In case the destination that was called has no use for its place.
const CALL_NEXT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct RateLines(HashMap<Name, RateLine>);

struct RateLine {
    opens_at: Timestamp,
    waiting: VecDeque<Destination>,
}

impl RateLines {
    /// A destination that was called and found no room `keeps_place` at the front.
    pub fn join(&mut self, destination: &Destination, opens_at: Timestamp, keeps_place: bool) {
        let new = || RateLine { opens_at, waiting: VecDeque::new() };
        let line = self.0.entry(destination.processor.clone()).or_insert_with(new);
        line.opens_at = opens_at;
        if keeps_place {
            line.waiting.push_front(destination.clone());
        } else {
            line.waiting.push_back(destination.clone());
        }
    }

    /// For when the rate is known to have room.
    pub fn call(&mut self, processor: &Name) -> Option<Destination> {
        let line = self.0.get_mut(processor)?;
        let called = line.waiting.pop_front();
        if line.waiting.is_empty() {
            self.0.remove(processor);
        }
        called
    }

    pub fn call_due(&mut self, now: Timestamp) -> Option<Destination> {
        let (processor, line) = self.0.iter_mut().find(|(_, line)| line.opens_at <= now)?;
        line.opens_at = now + CALL_NEXT;
        let processor = processor.clone();
        self.call(&processor)
    }

    pub fn wake_at(&self) -> Option<Timestamp> {
        self.0.values().map(|line| line.opens_at).min()
    }
}
