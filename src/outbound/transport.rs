//! The boundary between the scheduler and whatever carries the mail.

use crate::repository::{Delivery, RateUse};
use crate::retry::{Evidence, Verdict, VerdictKind};

/// A simulation stands in for the network here.
#[async_trait::async_trait]
pub trait Transport: Send + Sync {
    /// Makes one attempt, at as many of the destination's hosts as it takes.
    async fn send(&self, delivery: &Delivery, receipts: &dyn Receipts) -> Attempt;
}

/// How a transport keeps in touch with the scheduler during one attempt.
#[async_trait::async_trait]
pub trait Receipts: Send + Sync {
    /// For recipients that are delivered while others are not done with. Returns once they are recorded, so
    /// that a crash does not repeat them. Each verdict has the index of its recipient.
    async fn delivered(&self, verdicts: Vec<(usize, Verdict)>);

    /// Whether the operator has held, deleted or paused this mail. Ask just before each transaction.
    async fn is_recalled(&self) -> bool;

    /// Returns once the mail is recalled. Use this to cut short a wait before a transaction.
    async fn recalled(&self);

    /// The hop has taken a piece of a large message, so a slow transfer is not taken for silence.
    fn piece_sent(&self);
}

/// One step that a probe took.
pub struct ProbeStep<'a> {
    pub name: &'static str,
    pub text: &'a str,
    pub is_ok: bool,
}

pub struct Attempt {
    /// A verdict for each recipient of the delivery, including recipients already passed to `Receipts::delivered`.
    pub verdicts: Vec<Verdict>,
    pub evidence: Evidence,
    /// The error text that goes with `evidence`.
    pub error: String,
    pub rate_use: RateUse,
    /// Each connection can have a second delivery under way.
    pub overlaps: bool,
    /// Keeps the connection from other mail. Drop it once the result is recorded, so that a
    /// crash repeats at most one message per connection.
    pub connection: Option<Box<dyn Send + Sync>>,
}

impl Attempt {
    /// The same verdict for all `recipients`, none of whom the hop was asked about.
    pub fn uniform(recipients: usize, verdict: Verdict, evidence: Evidence) -> Self {
        let error = verdict.reply.clone().unwrap_or_default();
        let verdict = Verdict { is_evidence: verdict.kind != VerdictKind::Delivered, ..verdict };
        Self {
            verdicts: vec![verdict; recipients],
            evidence,
            error,
            rate_use: RateUse::Nothing,
            overlaps: false,
            connection: None,
        }
    }
}
