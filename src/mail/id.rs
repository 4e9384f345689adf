//! The queue id.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use crate::clock::Timestamp;

const ALPHABET: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";

/// Nine characters of time, then six of a counter that starts at random. Ids sort by age, so new
/// rows land together at the end of each table, and relays need not agree on anything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId(Arc<str>);

impl QueueId {
    pub const LENGTH: u32 = 15;

    pub fn new(now: Timestamp) -> Self {
        static COUNTER: LazyLock<AtomicU64> = LazyLock::new(|| fastrand::u64(..).into());
        Self::encode(now, COUNTER.fetch_add(1, Ordering::Relaxed))
    }

    /// Sorts before every id made at `time` or later.
    pub fn floor(time: Timestamp) -> Self {
        Self::encode(time, 0)
    }

    pub fn stored(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn encode(time: Timestamp, counter: u64) -> Self {
        let bits = u128::from(time.millis().unsigned_abs()) << 30 | u128::from(counter % (1 << 30));
        let digit = |place: u32| char::from(ALPHABET[(bits >> (5 * place)) as usize % 32]);
        Self((0..Self::LENGTH).rev().map(digit).collect::<String>().into())
    }
}

impl fmt::Display for QueueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
