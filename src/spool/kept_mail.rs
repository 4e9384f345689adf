//! Keeping mail that a gateway refuses in unknown words, and letting it go again.
//!
//! `retry::UnknownReplies` decides. It is asked in the transaction that stores the result, so no
//! number of connections or relays can bounce too much.

use std::sync::Arc;

use super::applied::Applied;
use super::revise::{self, Revision};
use crate::clock::{Timestamp, earliest};
use crate::config::Config;
use crate::queue::{Context, Input, QueuedRecipient};
use crate::repository::{Delivery, KeptFor, Key, Repository, Result, Store, Transaction, Urgency};
use crate::retry::{Answer, AnswerKind, Offer, Pair, Policy, Release, UnknownReply, VerdictKind};

/// Gives `inputs`, one for each recipient of `delivery`, with the rejected ones marked that are to be kept.
pub fn judge(
    transaction: &mut Transaction<'_>,
    delivery: &Delivery,
    inputs: &[Input],
    began_at: Timestamp,
    Context { config, message, now }: Context<'_>,
    applied: &mut Applied,
) -> Result<Vec<Input>> {
    let processor = &delivery.destination.processor;
    let sender = message.envelope.sender_text();
    let answers = delivery.recipients.iter().zip(inputs).map(|(row, input)| answer(sender, row, input)).collect();
    let queued_at = delivery.recipients.iter().map(|row| row.progress.started_at).max().unwrap_or(began_at);
    let offer = Offer { id: &message.id, queued_at, began_at, answers };

    let before = transaction.lock_unknown_replies(processor)?;
    let mut replies = before.clone();
    let kept = replies.judge(&offer, config.policy(processor), now);
    for (signature, reply) in &replies.0 {
        if reply.is_releasing() || before.0.get(signature) != Some(reply) {
            let wake_at = if reply.is_releasing() { Some(now) } else { reply.wake_at() };
            let name = KeptFor { processor: processor.clone(), signature: signature.clone() };
            transaction.store_unknown_reply(&name, reply, wake_at)?;
            applied.alarm_at = earliest(applied.alarm_at, wake_at);
        }
    }
    applied.unknown_replies.push((processor.clone(), replies));

    let mut inputs = inputs.to_vec();
    for (input, kept) in inputs.iter_mut().zip(kept) {
        if let Input::Result(result) = input {
            result.keep = kept;
        }
    }
    Ok(inputs)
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

/// Lets go the kept mail that is due another offer, for each reply.
pub async fn release_kept_mail(repository: &Repository, config: &Arc<Config>) -> Result<Applied> {
    let mut applied = Applied::default();
    for name in repository.unknown_replies_due().await? {
        let config = config.clone();
        let clock = repository.clock().clone();
        let write = move |transaction: &mut Transaction<'_>| release(transaction, &name, &config, clock.now());
        applied.add(repository.transact(Urgency::Now, write).await?);
    }
    Ok(applied)
}

fn release(transaction: &mut Transaction<'_>, name: &KeptFor, config: &Config, now: Timestamp) -> Result<Applied> {
    let mut applied = Applied::default();
    let mut replies = transaction.lock_unknown_replies(&name.processor)?;
    let Some(reply) = replies.0.get_mut(&name.signature) else { return Ok(applied) };
    if transaction.has_kept_mail(name)? {
        let keys = next_to_go(transaction, name, reply, config.policy(&name.processor), now)?;
        let revision = Revision { store: Store::Queue, keys, input: Arc::new(|_| Input::OfferAgain), is_logged: true };
        applied = revise::apply(transaction, &revision, config, now)?;
    } else {
        reply.note_none_kept();
    }
    if reply.is_forgotten(now) {
        transaction.delete_unknown_reply(name)?;
        replies.0.remove(&name.signature);
    } else {
        transaction.store_unknown_reply(name, reply, reply.wake_at())?;
    }
    applied.unknown_replies.push((name.processor.clone(), replies));
    Ok(applied)
}

fn next_to_go(
    transaction: &mut Transaction<'_>,
    name: &KeptFor,
    reply: &mut UnknownReply,
    policy: &Policy,
    now: Timestamp,
) -> Result<Vec<Key>> {
    let under_way = transaction.count_kept_under_way(name)?;
    while let Some(release) = reply.next_release(under_way, policy, now) {
        let keys = find(transaction, name, &release, &mut reply.last_turn)?;
        if !keys.is_empty() || under_way > 0 {
            return Ok(keys);
        }
        reply.finish_release(&release);
    }
    Ok(Vec::new())
}

/// Gives the recipients of a release, in order. The pairs of sender and domain share it equally.
fn find(
    transaction: &mut Transaction<'_>,
    name: &KeptFor,
    release: &Release,
    last_turn: &mut Option<Pair>,
) -> Result<Vec<Key>> {
    let pairs = match release.pair {
        Some(proven) => vec![proven],
        None => next_pairs(transaction, name, release.messages, last_turn)?,
    };
    let mut keys = Vec::new();
    for pair in &pairs {
        keys.extend(transaction.oldest_kept(name, release, Some(*pair), release.messages / pairs.len())?);
    }
    if keys.is_empty() && release.pair.is_none() {
        keys = transaction.oldest_kept(name, release, None, release.messages)?;
    }
    keys.sort();
    keys.dedup();
    Ok(keys)
}

/// Up to `most` pairs that have kept mail, going round from the pair whose turn was last.
fn next_pairs(
    transaction: &mut Transaction<'_>,
    name: &KeptFor,
    most: usize,
    last_turn: &mut Option<Pair>,
) -> Result<Vec<Pair>> {
    let mut pairs = Vec::new();
    while pairs.len() < most {
        let mut next = transaction.next_kept_pair(name, *last_turn)?;
        if next.is_none() {
            next = transaction.next_kept_pair(name, None)?;
        }
        match next {
            Some(pair) if !pairs.contains(&pair) => pairs.push(pair),
            Some(_) | None => break,
        }
        *last_turn = next;
    }
    Ok(pairs)
}
