//! Telling the operator how the upgrade of a repository is going.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Commands have no log, but print these lines.
pub const LOG_TARGET: &str = module_path!();

const EVERY: Duration = Duration::from_secs(2);

/// Runs `upgrade`, which brings format `from` up to `to`. Format 0 is a new repository, which is no news.
pub fn with_progress<T, E>(from: usize, to: usize, upgrade: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    if from == 0 {
        return upgrade();
    }
    tracing::info!(from, to, "upgrading the repository's format; stopping now would leave it as it was");
    let started = Instant::now();
    let (running, finished) = mpsc::channel::<()>();
    let result = std::thread::scope(|scope| {
        scope.spawn(move || {
            while finished.recv_timeout(EVERY) == Err(RecvTimeoutError::Timeout) {
                tracing::info!(seconds = started.elapsed().as_secs(), "still upgrading the repository");
            }
        });
        let _running = running;
        upgrade()
    });
    result.inspect(|_| tracing::info!(milliseconds = started.elapsed().as_millis(), "upgraded the repository"))
}

pub fn note_wait_for_older_relay() {
    tracing::warn!("the upgrade of the repository waits, since a relay of an older version may still be running on it");
}
