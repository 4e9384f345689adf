//! How much mail has lately met each rule with `over`.
//!
//! A counter is a list of slots, each an amount and the time at which it expires. The count is the sum of the
//! unexpired slots. New amounts also go into `unsaved`, until they are taken to be stored. Both maps are bounded by
//! `MAX_COUNTERS`.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::clock::Timestamp;

/// A window is counted in this many slots, so with `"200/day"` a message can count for up to 25 hours.
const SLOTS: u32 = 24;
/// Bounds memory, since clients can invent any number of senders.
const MAX_COUNTERS: usize = 20_000;

/// The mail of one counter that leaves its window at one time.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub counter: String,
    pub expires_at: Timestamp,
    pub amount: u64,
}

#[derive(Default)]
pub struct Counts {
    counters: HashMap<String, Vec<(Timestamp, u64)>>,
    unsaved: BTreeMap<(String, Timestamp), u64>,
}

impl Slot {
    pub fn new(counter: String, amount: u64, window: Duration, now: Timestamp) -> Self {
        let step = i64::try_from((window / SLOTS).as_millis()).unwrap_or(i64::MAX).max(1);
        let expires_at = Timestamp::from_millis((now.millis() / step + 1).saturating_mul(step)) + window;
        Self { counter, expires_at, amount }
    }
}

impl Counts {
    /// The count at `now`. Mail that came now would expire at `latest`, so a later slot is from a clock that was
    /// ahead, and is left out.
    pub fn get(&self, counter: &str, now: Timestamp, latest: Timestamp) -> u64 {
        self.counters.get(counter).map_or(0, |slots| total(slots, now) - total(slots, latest))
    }

    pub fn add(&mut self, slot: Slot, now: Timestamp) {
        self.remember(&slot, now);
        if self.unsaved.len() < MAX_COUNTERS {
            *self.unsaved.entry((slot.counter, slot.expires_at)).or_default() += slot.amount;
        }
    }

    pub fn take_unsaved(&mut self) -> Vec<Slot> {
        let slot = |((counter, expires_at), amount): ((String, Timestamp), u64)| Slot { counter, expires_at, amount };
        std::mem::take(&mut self.unsaved).into_iter().map(slot).collect()
    }

    /// Takes in what the repository has, which includes the mail of other relays.
    pub fn adopt(&mut self, stored: Vec<Slot>, now: Timestamp) {
        for mut slot in stored {
            let unsaved = self.unsaved.get(&(slot.counter.clone(), slot.expires_at)).copied().unwrap_or(0);
            let mut known = self.counters.get(&slot.counter).into_iter().flatten();
            let known = known.find(|(at, _)| *at == slot.expires_at).map_or(0, |(_, amount)| *amount);
            slot.amount = (slot.amount + unsaved).saturating_sub(known);
            self.remember(&slot, now);
        }
    }

    fn remember(&mut self, slot: &Slot, now: Timestamp) {
        if self.counters.len() >= MAX_COUNTERS && !self.counters.contains_key(&slot.counter) {
            self.forget_the_smaller_half(now);
        }
        let slots = self.counters.entry(slot.counter.clone()).or_default();
        slots.retain(|(expires_at, _)| *expires_at > now);
        match slots.iter_mut().find(|(expires_at, _)| *expires_at == slot.expires_at) {
            Some((_, amount)) => *amount += slot.amount,
            None => slots.push((slot.expires_at, slot.amount)),
        }
    }

    /// Keeps the largest counts, so that a flood of new names cannot push out a runaway sender's count.
    fn forget_the_smaller_half(&mut self, now: Timestamp) {
        let mut all: Vec<(String, Vec<(Timestamp, u64)>)> = self.counters.drain().collect();
        all.sort_by_cached_key(|(_, slots)| total(slots, now));
        self.counters.extend(all.split_off(all.len() / 2));
    }
}

fn total(slots: &[(Timestamp, u64)], now: Timestamp) -> u64 {
    slots.iter().filter(|(expires_at, _)| *expires_at > now).map(|(_, amount)| amount).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runaway_outlasts_a_flood_of_names_and_leaves_with_its_window() {
        let mut counts = Counts::default();
        let day = Duration::from_hours(24);
        let now = Timestamp::from_millis(1 << 40);
        counts.add(Slot::new("runaway".into(), 300, day, now), now);
        for number in 0..3 * MAX_COUNTERS {
            counts.add(Slot::new(number.to_string(), 1, day, now), now);
        }
        assert!(counts.counters.len() <= MAX_COUNTERS && counts.unsaved.len() <= MAX_COUNTERS);
        assert_eq!([now + day, now + day + day / SLOTS].map(|at| counts.get("runaway", at, Timestamp::MAX)), [300, 0]);
    }
}
