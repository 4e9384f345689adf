//! Who has failed to log in too often. No I/O.
//!
//! An address's window begins with its first failure. After ten failures in the window, the address is refused for
//! the user names that failed. If three names failed, it is refused for every name. All is forgotten when the window
//! ends.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

/// After this many failures from an address, the names that failed are refused for the rest of the window.
const MAX_FAILURES: u32 = 10;
/// An address that fails with this many names is guessing, and is not one device with an old password.
const MAX_NAMES: usize = 3;
/// How long failures count, and so the longest that a client with a corrected password stays locked out.
const WINDOW: Duration = Duration::from_mins(5);
/// Bounds memory. Failures from further addresses are not counted.
const MAX_ADDRESSES: usize = 50_000;

#[derive(Default)]
pub struct Lockout {
    by_address: HashMap<IpAddr, Failures>,
    hasher: RandomState,
}

struct Failures {
    since: Instant,
    count: u32,
    /// Hashed, since a name may be long, or a password typed into the wrong field.
    names: HashSet<u64>,
}

impl Lockout {
    pub fn is_locked(&self, address: IpAddr, name: &str, now: Instant) -> bool {
        self.by_address.get(&address).is_some_and(|Failures { since, count, names }| {
            let is_suspect = names.len() >= MAX_NAMES || names.contains(&self.hasher.hash_one(name));
            now - *since < WINDOW && *count >= MAX_FAILURES && is_suspect
        })
    }

    pub fn count_failure(&mut self, address: IpAddr, name: &str, now: Instant) {
        self.by_address.retain(|_, failures| now - failures.since < WINDOW);
        if self.by_address.len() < MAX_ADDRESSES || self.by_address.contains_key(&address) {
            let new = Failures { since: now, count: 0, names: HashSet::new() };
            let failures = self.by_address.entry(address).or_insert(new);
            failures.count += 1;
            failures.names.insert(self.hasher.hash_one(name));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_order_of_names_buys_more_than_twelve_guesses_in_a_window() {
        let address = IpAddr::from([10, 0, 0, 1]);
        let now = Instant::now();
        for tries_for_each_name in [1, 4, 10, 50] {
            let mut lockout = Lockout::default();
            let mut guesses = 0;
            for name in (0..500).map(|number| format!("user{}", number / tries_for_each_name)) {
                if !lockout.is_locked(address, &name, now) {
                    lockout.count_failure(address, &name, now);
                    guesses += 1;
                }
            }
            assert!((10..=12).contains(&guesses), "{guesses}");
            assert!(!lockout.is_locked(address, "user0", now + WINDOW));
        }
    }
}
