//! One processor's retry settings, with everything inherited filled in.

use std::time::Duration;

use super::{Fault, Jitter, Name, Schedule, Timer};

#[derive(Clone, Debug)]
pub struct Policy {
    /// The processor whose policy this is.
    pub name: Name,
    pub schedule: Schedule,
    pub jitter: Jitter,
    pub expire_after: Option<Duration>,
    pub warn_after: Option<Duration>,
    pub retry_processor: Name,
    pub error_processor: Name,
    /// In the order of `Fault::ALL`.
    pub timers: [Timer; 4],
    pub preprocess: Preprocess,
}

impl Policy {
    pub fn timer(&self, fault: Fault) -> Timer {
        self.timers[fault as usize]
    }

    /// How long this process must have seen a destination fail before it gives up on mail that
    /// only waited. A week switched off, or a clock jump, must not empty the queue.
    pub fn patience(&self) -> Duration {
        self.schedule.unused(0).unwrap_or(Duration::MAX).min(Duration::from_mins(15))
    }
}

/// Header edits for retries.
#[derive(Clone, Debug, Default)]
pub struct Preprocess {
    pub add_headers: Vec<(String, String)>,
    pub remove_headers: Vec<String>,
}

impl Preprocess {
    pub const PLACEHOLDERS: [&str; 2] = ["{retry}", "{original_error}"];

    pub fn is_empty(&self) -> bool {
        self.add_headers.is_empty() && self.remove_headers.is_empty()
    }

    pub fn fill(template: &str, retry: u64, original_error: &str) -> String {
        // The remote's error is filled in last, so that braces in it are not taken for placeholders.
        let [retry_mark, error_mark] = Self::PLACEHOLDERS;
        template.replace(retry_mark, &retry.to_string()).replace(error_mark, original_error)
    }
}
