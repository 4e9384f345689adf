//! Turning a transport's verdicts into results to store.

use crate::clock::Timestamp;
use crate::queue::{AttemptResult, Input};
use crate::repository::{Delivery, Results};
use crate::retry::{BlameDecision, Verdict};

/// Each verdict comes with the index of its recipient.
pub fn results_of(
    delivery: &Delivery,
    verdicts: impl Iterator<Item = (usize, Verdict)>,
    decision: BlameDecision,
    chance: f64,
    at: Timestamp,
) -> Results {
    let Delivery { message, body, destination, claim, checked_at, .. } = delivery;
    let result = |(index, verdict): (usize, Verdict)| {
        let (verdict, deferral) = decision.weigh(verdict);
        let result = AttemptResult {
            token: claim.token,
            destination: destination.clone(),
            verdict,
            deferral,
            keep: None,
            chance,
        };
        Some((delivery.recipients.get(index)?.clone(), Input::Result(result)))
    };
    let (recipients, inputs) = verdicts.filter_map(result).unzip();
    let message = message.clone();
    let body = body.clone();
    let destination = destination.clone();
    let delivery = Delivery { message, body, destination, claim: *claim, checked_at: *checked_at, recipients };
    Results { delivery, inputs, at, health: None, processor_state: None, rate_use: None, offered_at: None }
}
