//! When mail is retried, paused and given up. No I/O; time is an argument.

mod blame;
pub mod delay_time;
mod destination;
mod failure_timer;
mod fault;
mod policy;
mod rate;
mod refused_mail;
mod schedule;
mod unknown_replies;
mod verdict;
mod wording;

pub use blame::{Blame, Case, Errand, HealthChange, Judgement};
pub use destination::{Destination, Name};
pub use failure_timer::{FailureTimer, Health, Timer};
pub use fault::{Fault, Symptom};
pub use policy::{Policy, Preprocess};
pub use rate::{Rate, RateUnit};
pub use refused_mail::{Names, RefusedMail};
pub use schedule::{Backoff, Jitter, MaxRetries, Schedule};
pub use unknown_replies::{Answer, AnswerKind, Kept, Offer, Pair, Release, UnknownReplies, UnknownReply};
pub use verdict::{Deferral, Disposition, Evidence, Refusal, Signature, SmtpStep, Stage, Verdict};
pub use wording::{Meaning, ProviderReply, ReplyRule, Vocabulary};
