//! The recipients that the operator was told a change would reach.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::repository::Key;

/// It keeps a hash of each key, so that a million recipients take 8 MB.
#[derive(Debug)]
pub struct Counted {
    sorted_hashes: Vec<u64>,
}

/// A `Counted` in the making.
#[derive(Default)]
pub struct Counting {
    hashes: Vec<u64>,
}

impl Counted {
    pub fn has(&self, key: &Key) -> bool {
        self.sorted_hashes.binary_search(&hash_of(key)).is_ok()
    }
}

impl Counting {
    pub fn add(&mut self, keys: &[Key]) {
        self.hashes.extend(keys.iter().map(hash_of));
    }

    /// Sorts, so it can take a while.
    pub fn finish(mut self) -> Counted {
        self.hashes.sort_unstable();
        Counted { sorted_hashes: self.hashes }
    }
}

fn hash_of(key: &Key) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&key.id, key.ordinal).hash(&mut hasher);
    hasher.finish()
}
