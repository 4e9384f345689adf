//! When mail is retried, paused and given up. No I/O; time is an argument.

pub mod delay_time;
mod destination;
mod failure_timer;
mod fault;
mod policy;
mod rate;
mod schedule;
mod verdict;

pub use destination::{Destination, Name};
pub use failure_timer::{FailureTimer, Health, Timer};
pub use fault::{Fault, ProviderReply, Symptom};
pub use policy::{Policy, Preprocess};
pub use rate::{Rate, RateUnit};
pub use schedule::{Backoff, Jitter, MaxRetries, Schedule};
pub use verdict::{Disposition, Evidence, Verdict};
