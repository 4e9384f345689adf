//! When mail is retried, paused and given up. No I/O; time is an argument.

mod blame;
pub mod delay_time;
mod destination;
mod failure_timer;
mod fault;
mod policy;
mod rate;
mod schedule;
mod suspicion;
mod verdict;
mod wording;

pub use blame::{Blame, Case, Errand, HealthChange, Judgement, Record};
pub use destination::{Destination, Name};
pub use failure_timer::{FailureTimer, Health, Timer};
pub use fault::{Fault, Symptom};
pub use policy::{Policy, Preprocess};
pub use rate::{Rate, RateUnit};
pub use schedule::{Backoff, Jitter, MaxRetries, Schedule};
pub use suspicion::{Culprits, Parties, Suspicion};
pub use verdict::{Deferral, Disposition, Evidence, Refusal, RefusalKind, Stage, Verdict};
pub use wording::{Meaning, ProviderReply, ReplyRule, Vocabulary, gist};
