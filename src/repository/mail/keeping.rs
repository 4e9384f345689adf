//! Asking `retry::UnknownReplies` whether rejected mail bounces or is kept. That is done in the
//! transaction that stores the result, so no number of connections or relays can bounce too much.

use super::rows::Delivery;
use crate::clock::{Timestamp, earliest};
use crate::config::Config;
use crate::queue::{Input, QueuedRecipient};
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::Sql;
use crate::repository::state::unknown_replies;
use crate::retry::{Answer, AnswerKind, Offer, Pair, UnknownReplies, VerdictKind};

pub struct JudgedOffer {
    /// As they were, but saying which recipients are kept.
    pub inputs: Vec<Input>,
    pub replies: UnknownReplies,
    pub wake_at: Option<Timestamp>,
}

/// `inputs` has one for each recipient of `delivery`.
pub fn judge(
    sql: &mut dyn Sql,
    delivery: &Delivery,
    inputs: &[Input],
    began_at: Timestamp,
    config: &Config,
    now: Timestamp,
) -> Result<JudgedOffer> {
    let processor = &delivery.destination.processor;
    let before = unknown_replies::lock_and_read(sql, processor)?;
    let sender = delivery.message.envelope.sender_text();
    let answers = delivery.recipients.iter().zip(inputs).map(|(row, input)| answer(sender, row, input)).collect();
    let mut replies = before.clone();
    let queued_at = delivery.recipients.iter().map(|row| row.progress.started_at).max().unwrap_or(began_at);
    let offer = Offer { id: &delivery.message.id, queued_at, began_at, answers };
    let fates = replies.judge(&offer, config.policy(processor), now);

    let mut first_wake_at = None;
    for (signature, reply) in &replies.0 {
        if reply.is_releasing() || before.0.get(signature) != Some(reply) {
            let wake_at = if reply.is_releasing() { Some(now) } else { reply.wake_at() };
            unknown_replies::write(sql, processor, signature, reply, wake_at)?;
            first_wake_at = earliest(first_wake_at, wake_at);
        }
    }
    let mut inputs = inputs.to_vec();
    for (input, handling) in inputs.iter_mut().zip(fates) {
        if let Input::Result(result) = input {
            result.keep = handling;
        }
    }
    Ok(JudgedOffer { inputs, replies, wake_at: first_wake_at })
}

fn answer<'a>(sender: &str, row: &'a QueuedRecipient, input: &'a Input) -> Answer<'a> {
    Answer { pair: Pair::of(sender, &row.recipient.address), kept: row.progress.kept.as_ref(), kind: kind_of(input) }
}

fn kind_of(input: &Input) -> AnswerKind<'_> {
    let Input::Result(result) = input else { return AnswerKind::Missing };
    let verdict = &result.verdict;
    if let Some(signature) = &verdict.unknown_reply {
        return AnswerKind::Unknown { signature, text: verdict.reply.as_deref().unwrap_or_default() };
    }
    match verdict.kind {
        VerdictKind::Delivered => AnswerKind::Delivered,
        VerdictKind::Deferred | VerdictKind::Rejected if !verdict.is_evidence => AnswerKind::Other,
        VerdictKind::Deferred | VerdictKind::Rejected | VerdictKind::Untried => AnswerKind::Missing,
    }
}
