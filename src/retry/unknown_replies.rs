//! What becomes of mail that a gateway refuses with a 5xx in unknown words. No I/O.
//!
//! Such a reply may be about one message, or it may be a block of the whole account. So each reply
//! bounces at most five messages in ten minutes, and at most five with no delivery between them.
//! Further mail that gets the reply is kept, and all other mail still gets its own try.
//!
//! Kept mail is offered again in three ways, none of which costs it an attempt:
//!
//! - **As a probe:** one message each time that the `busy` timer runs out.
//! - **Following** a probe that got through, or the operator's word, until five in a row are refused.
//! - **After a proof** that the reply is about mailboxes. Only then does the same reply bounce it.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Fault, Name, Policy, ReplySignature};
use crate::clock::{Timestamp, as_millis};
use crate::format::sha256;
use crate::mail::{Address, QueueId};

/// How many messages one reply may bounce, in a row or within `WINDOW`. This limits what a block of the account
/// costs.
const MAX_BOUNCES: usize = 5;
/// How long a bounce counts against `MAX_BOUNCES`, even if other mail is delivered meanwhile.
const WINDOW: Duration = Duration::from_mins(10);
/// The most kept messages that are on their way at once. It keeps each write short.
const MAX_FOLLOWING: usize = 100;
/// Bounds what is stored for a gateway. Further replies are counted together as `OTHER_REPLIES`.
const MAX_REPLIES: usize = 32;
/// Bounds each list of pairs that is stored for a reply.
const MAX_PAIRS: usize = 200;
const OTHER_REPLIES: &str = "other";

/// A digest of a sender and a recipient's domain.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pair(pub i64);

impl Pair {
    pub fn of(sender: &str, recipient: &Address) -> Self {
        let digest = sha256(format!("{} {}", sender.to_lowercase(), recipient.dns_domain()).as_bytes());
        Self(digest.as_ref().first_chunk().map_or(0, |bytes| i64::from_le_bytes(*bytes)))
    }
}

/// Why one recipient is kept.
#[derive(Clone, Debug, PartialEq)]
pub struct Kept {
    /// The reply's signature, as text.
    pub reply: Name,
    pub pair: Pair,
    pub since: Timestamp,
}

/// What a gateway has said to one client's message. Our own bounces are not judged.
pub struct Offer<'a> {
    pub id: &'a QueueId,
    /// When the message was received, or last replayed.
    pub queued_at: Timestamp,
    pub began_at: Timestamp,
    pub answers: Vec<Answer<'a>>,
}

/// The gateway's answer for one recipient.
pub struct Answer<'a> {
    pub pair: Pair,
    /// Set if the recipient was kept until this offer.
    pub kept: Option<&'a Kept>,
    pub kind: AnswerKind<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AnswerKind<'a> {
    Delivered,
    Unknown {
        signature: &'a ReplySignature,
        text: &'a str,
    },
    /// A deferral, or a rejection in known words.
    Other,
    /// The gateway has not answered for this recipient.
    Missing,
}

/// Kept mail that is to be offered again.
#[derive(Debug, PartialEq)]
pub struct Release {
    pub messages: usize,
    /// Only mail that was last refused by then, the longest ago first.
    pub refused_by: Timestamp,
    pub pair: Option<Pair>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Dated<T> {
    value: T,
    #[serde(with = "as_millis")]
    at: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Following {
    #[serde(with = "as_millis")]
    since: Timestamp,
    /// At least one of `passed_in_a_row` and `refused_in_a_row` is zero.
    passed_in_a_row: usize,
    refused_in_a_row: usize,
}

/// All that is known of one reply at one gateway.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UnknownReply {
    /// The reply's text when it last came.
    pub text: String,
    /// The ids of the last five messages that the reply bounced.
    bounced: Vec<Dated<String>>,
    bounced_in_a_row: usize,
    has_come_since_delivery: bool,
    /// When the first delivery after the reply's last occurrence was made.
    #[serde(with = "as_millis")]
    pub delivered_at: Timestamp,
    /// The pairs that got this reply at RCPT, each with when it was first refused.
    refused_pairs: Vec<Dated<Pair>>,
    /// Refused pairs for which the gateway later accepted a recipient, each with the time of that proof.
    proven_pairs: Vec<Dated<Pair>>,
    /// Set while mail is kept for the reply: how many probes have gone, and when the next one goes.
    probes: Option<Dated<u64>>,
    following: Option<Following>,
    /// Senders and domains take turns, so that mail which is refused for good holds up no other kept mail.
    pub last_turn: Option<Pair>,
}

/// One gateway's unknown replies, by signature.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnknownReplies(pub BTreeMap<Name, UnknownReply>);

impl UnknownReplies {
    /// Gives for each answer why its recipient is kept. `None` leaves the answer as it is, so a rejection bounces.
    pub fn judge(&mut self, offer: &Offer<'_>, policy: &Policy, now: Timestamp) -> Vec<Option<Kept>> {
        let delivered = offer.answers.iter().filter(|answer| answer.kind == AnswerKind::Delivered);
        for answer in delivered.clone() {
            self.0.values_mut().for_each(|reply| reply.note_delivery(answer, offer.began_at, now));
        }
        let accepted_pairs: Vec<Pair> = delivered.map(|answer| answer.pair).collect();
        let kept_after: Vec<Option<Kept>> =
            offer.answers.iter().map(|answer| self.judge_one(offer, answer, &accepted_pairs, policy, now)).collect();
        for (name, reply) in &mut self.0 {
            reply.note_offer_of_kept_mail(name, offer, &kept_after, now);
        }
        kept_after
    }

    /// False if `judge` would change nothing for the delivery of mail that was not kept.
    pub fn awaits_delivery(&self, mut pairs: impl Iterator<Item = Pair>) -> bool {
        let has_refused_pairs = self.0.values().any(|reply| !reply.refused_pairs.is_empty());
        let is_refused = |pair: Pair| self.0.values().any(|reply| find(&reply.refused_pairs, pair).is_some());
        self.0.values().any(|reply| reply.has_come_since_delivery) || (has_refused_pairs && pairs.any(is_refused))
    }

    fn judge_one(
        &mut self,
        offer: &Offer<'_>,
        answer: &Answer<'_>,
        accepted_pairs: &[Pair],
        policy: &Policy,
        now: Timestamp,
    ) -> Option<Kept> {
        let AnswerKind::Unknown { signature, text } = answer.kind else { return None };
        let mut name = Name::from(signature.to_string());
        if self.0.len() >= MAX_REPLIES && !self.0.contains_key(&name) {
            name = OTHER_REPLIES.into();
        }
        let reply = self.0.entry(name.clone()).or_default();
        reply.text = text.into();
        reply.has_come_since_delivery = true;
        if signature.is_at_rcpt() && accepted_pairs.contains(&answer.pair) {
            reply.prove(answer.pair, now);
            return None;
        }
        if let Some(kept) = answer.kept.filter(|kept| kept.reply == name) {
            let is_proven = find(&reply.proven_pairs, kept.pair).is_some_and(|proven_at| proven_at >= kept.since);
            return if is_proven { None } else { Some(kept.clone()) };
        }
        if signature.is_at_rcpt() && find(&reply.refused_pairs, answer.pair).is_none() {
            push_bounded(&mut reply.refused_pairs, answer.pair, now, MAX_PAIRS);
        }
        if reply.may_bounce(offer, now) {
            return None;
        }
        reply.probes.get_or_insert_with(|| Dated { value: 0, at: now + pause_before_probe(1, policy) });
        Some(Kept { reply: name, pair: answer.pair, since: now })
    }
}

impl UnknownReply {
    pub fn next_probe_at(&self) -> Option<Timestamp> {
        self.probes.as_ref().map(|probes| probes.at)
    }

    /// When `next_release` or `is_forgotten` next has something to say, unless an offer is judged before then.
    pub fn wake_at(&self) -> Option<Timestamp> {
        if self.probes.is_none() && self.bounced_in_a_row == 0 {
            return Some(self.bounced.last().map_or(Timestamp::MIN, |last| last.at + WINDOW));
        }
        self.next_probe_at()
    }

    /// Whether kept mail is being let go, as fast as its results come.
    pub fn is_releasing(&self) -> bool {
        self.following.is_some() || !self.proven_pairs.is_empty()
    }

    /// Whether the reply's record can no longer affect a later refusal.
    pub fn is_forgotten(&self, now: Timestamp) -> bool {
        self.probes.is_none() && self.wake_at().is_some_and(|at| at <= now)
    }

    /// Starts releasing kept mail, because the operator has asked for that or has changed the processor.
    pub fn follow(&mut self, now: Timestamp) {
        if self.probes.is_some() {
            self.following = Some(Following { since: now, ..Following::default() });
        }
    }

    /// The kept mail to offer next, if any. `under_way` is how many of the reply's kept messages are due or being
    /// sent.
    pub fn next_release(&mut self, under_way: usize, policy: &Policy, now: Timestamp) -> Option<Release> {
        let probes = self.probes.get_or_insert(Dated { value: 0, at: now });
        let is_probe_due = probes.at <= now;
        if is_probe_due {
            probes.value += 1;
            probes.at = now + pause_before_probe(probes.value + 1, policy);
        }
        let mut release = if let Some(proof) = self.proven_pairs.first() {
            Release { messages: MAX_FOLLOWING, refused_by: proof.at, pair: Some(proof.value) }
        } else if let Some(following) = &self.following {
            Release { messages: following.at_once(), refused_by: following.since, pair: None }
        } else if is_probe_due {
            Release { messages: 1, refused_by: now, pair: None }
        } else {
            return None;
        };
        if release.messages <= under_way {
            return None;
        }
        release.messages -= under_way;
        Some(release)
    }

    /// Ends a release that has found no mail, once none is under way.
    pub fn finish_release(&mut self, release: &Release) {
        match release.pair {
            Some(pair) => self.proven_pairs.retain(|proof| proof.value != pair),
            None => self.following = None,
        }
    }

    pub fn note_none_kept(&mut self) {
        self.probes = None;
        self.following = None;
        self.proven_pairs.clear();
    }

    /// Moves every later time back to `now`, after the clock has gone back.
    pub fn rewind(&mut self, now: Timestamp) {
        let pairs = self.refused_pairs.iter_mut().chain(&mut self.proven_pairs).map(|pair| &mut pair.at);
        let bounces = self.bounced.iter_mut().map(|bounce| &mut bounce.at);
        let probe = self.probes.iter_mut().map(|probes| &mut probes.at);
        let following = self.following.iter_mut().map(|following| &mut following.since);
        for at in pairs.chain(bounces).chain(probe).chain(following).chain([&mut self.delivered_at]) {
            *at = now.min(*at);
        }
    }

    /// Whether the reply may bounce this message, which is then counted. A message counts once, and once more each
    /// time that it is replayed.
    fn may_bounce(&mut self, offer: &Offer<'_>, now: Timestamp) -> bool {
        if self.bounced.iter().any(|bounce| bounce.value == offer.id.as_str() && bounce.at >= offer.queued_at) {
            return true;
        }
        let lately = self.bounced.iter().filter(|bounce| now.since(bounce.at) < WINDOW).count();
        if lately >= MAX_BOUNCES || self.bounced_in_a_row >= MAX_BOUNCES {
            return false;
        }
        self.bounced_in_a_row += 1;
        push_bounded(&mut self.bounced, offer.id.to_string(), now, MAX_BOUNCES);
        true
    }

    fn note_delivery(&mut self, answer: &Answer<'_>, began_at: Timestamp, now: Timestamp) {
        self.bounced_in_a_row = 0;
        if std::mem::take(&mut self.has_come_since_delivery) {
            self.delivered_at = now;
        }
        if answer.kept.is_some() {
            // The very mailbox that was refused now takes mail, so the reply was a block that has been lifted.
            self.refused_pairs.retain(|refused| refused.value != answer.pair);
            self.proven_pairs.retain(|proof| proof.value != answer.pair);
            return;
        }
        // An offer that began before the refusal may have got in just before a block.
        if find(&self.refused_pairs, answer.pair).is_some_and(|refused_at| refused_at < began_at) {
            self.prove(answer.pair, now);
        }
    }

    /// The gateway takes other recipients of this sender and domain, so the reply is about mailboxes.
    fn prove(&mut self, pair: Pair, now: Timestamp) {
        self.bounced.clear();
        self.bounced_in_a_row = 0;
        self.refused_pairs.retain(|refused| refused.value != pair);
        if self.probes.is_some() {
            self.proven_pairs.retain(|proof| proof.value != pair);
            push_bounded(&mut self.proven_pairs, pair, now, MAX_PAIRS);
        }
    }

    /// If the offer was of mail that was kept for this reply, its result decides whether more follows.
    fn note_offer_of_kept_mail(&mut self, name: &Name, offer: &Offer<'_>, kept_after: &[Option<Kept>], now: Timestamp) {
        let mut is_refused_again = false;
        let mut has_passed = false;
        for (answer, still_kept) in offer.answers.iter().zip(kept_after) {
            if answer.kept.is_none_or(|kept| kept.reply != *name) {
                continue;
            }
            match (answer.kind, still_kept) {
                (AnswerKind::Delivered | AnswerKind::Other, _) => has_passed = true,
                (AnswerKind::Unknown { .. }, Some(_)) => is_refused_again = true,
                (AnswerKind::Unknown { .. }, None) | (AnswerKind::Missing, _) => {}
            }
        }
        if has_passed {
            let following = self.following.get_or_insert(Following { since: now, ..Following::default() });
            following.passed_in_a_row += 1;
            following.refused_in_a_row = 0;
        } else if is_refused_again && let Some(following) = &mut self.following {
            following.passed_in_a_row = 0;
            following.refused_in_a_row += 1;
            if following.refused_in_a_row >= MAX_BOUNCES {
                self.following = None;
            }
        }
    }
}

impl Following {
    /// While the block lasts, exactly five messages go. Each success lets one more go at once.
    fn at_once(&self) -> usize {
        (MAX_BOUNCES + self.passed_in_a_row).saturating_sub(self.refused_in_a_row).min(MAX_FOLLOWING)
    }
}

/// As with a destination's pause, a built-in timer is cut to a schedule that the operator wrote.
fn pause_before_probe(number: u64, policy: &Policy) -> Duration {
    let timer = policy.timer(Fault::Busy);
    let pause = timer.backoff.at(number);
    if timer.is_written || !policy.schedule.is_written {
        return pause;
    }
    let delay = policy.schedule.delay(number).unwrap_or_else(|| policy.schedule.last_delay());
    // A schedule may have a delay of zero, and a probe costs no attempt that would end the loop.
    pause.min(delay.max(Duration::from_millis(100)))
}

fn find(pairs: &[Dated<Pair>], pair: Pair) -> Option<Timestamp> {
    Some(pairs.iter().find(|known| known.value == pair)?.at)
}

/// Appends to `list`, and drops its oldest entries beyond `most`.
fn push_bounded<T>(list: &mut Vec<Dated<T>>, value: T, at: Timestamp, most: usize) {
    list.push(Dated { value, at });
    list.drain(..list.len().saturating_sub(most));
}
