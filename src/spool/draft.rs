//! A message on its way in: its limits, its repairs and its place in the queue. No I/O.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::origin::{self, Origin};
use crate::clock::Timestamp;
use crate::config::{Config, Facts, HookEvent};
use crate::mail::header::{self, Summary};
use crate::mail::repair::{Defaults, repair};
use crate::mail::{Envelope, LineMender, Message, QueueId, Recipient};
use crate::queue::{Hold, QueuedRecipient, place};
use crate::repository::{NewMail, Upload};
use crate::rules::{self, Addressee, Counts, Rejection, RuleEffects};

pub const MAX_HEADER: usize = 256 * 1024;
const ORDINARY_HEADER: usize = 16 * 1024;
const ORDINARY_RECIPIENTS: usize = 50;
/// RFC 5321 §6.3.
const MAX_HOPS: usize = 100;

/// Why a message is not taken. Each reads as an SMTP reply.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("552 5.3.4 The message is larger than this relay accepts")]
    TooLarge,
    #[error("552 5.3.4 The header is larger than 256 KiB")]
    HeaderTooLarge,
    #[error("554 5.4.6 Too many Received headers; this mail is in a loop")]
    Loop,
    #[error("452 4.3.1 The relay is short of disk space; try again later")]
    DiskFull,
    #[error("451 4.3.0 The relay cannot store mail just now; try again later")]
    CannotStore,
    #[error("{}", .0.reply)]
    Rule(Rejection),
}

pub struct Draft {
    id: QueueId,
    origin: Origin,
    envelope: Envelope,
    recipients: Vec<Recipient>,
    mender: LineMender,
    counts: Arc<Mutex<Counts>>,
    /// `None` until the header has been read.
    summary: Option<Summary>,
    effects: RuleEffects,
    /// Of what has been taken out to be stored.
    size: u64,
}

impl Draft {
    pub fn begin(id: QueueId, origin: Origin, envelope: Envelope, recipients: Vec<Recipient>) -> Self {
        let (mender, counts, effects) = Default::default();
        Self { id, origin, envelope, recipients, mender, counts, summary: None, effects, size: 0 }
    }

    /// For a client's mail, which rules with `over` count.
    pub fn counted_in(self, counts: Arc<Mutex<Counts>>) -> Self {
        Self { counts, ..self }
    }

    pub fn write(&mut self, text: &[u8]) {
        self.mender.push(text);
    }

    /// How many bytes it holds.
    pub(super) fn pending(&self) -> usize {
        self.mender.ready().len()
    }

    /// No piece can be taken before the header has ended, or is known to be too large.
    pub(super) fn is_in_header(&self) -> bool {
        let lines = self.mender.ready();
        self.summary.is_none() && lines.len() < MAX_HEADER && !header::has_ended(lines)
    }

    /// Whether the next piece, or the end, may take so long to work out that other clients would notice.
    pub(super) fn has_long_work_ahead(&self) -> bool {
        let recipients = self.recipients.len() + self.effects.addressees.len();
        let has_large_header = self.summary.is_none()
            && self.pending() > ORDINARY_HEADER
            && !header::has_ended(&self.mender.ready()[..ORDINARY_HEADER]);
        recipients > ORDINARY_RECIPIENTS || has_large_header
    }

    /// The lines so far.
    pub(super) fn take_piece(&mut self, config: &Config, now: Timestamp) -> Result<Bytes, Refusal> {
        let lines = self.mender.take();
        self.prepare(lines, config, now)
    }

    /// `upload` has the pieces that were taken.
    pub fn finish(mut self, upload: Upload, config: &Config, now: Timestamp) -> Result<NewMail, Refusal> {
        let lines = self.mender.finish();
        let last_lines = self.prepare(lines, config, now)?;
        let Self { id, envelope, summary, size, effects: RuleEffects { addressees, discarded, send_as, .. }, .. } =
            self;
        let queue = |(ordinal, Addressee { recipient, held_by, priority }): (u32, Addressee)| {
            let progress = place(config, &envelope, &recipient.address, now);
            QueuedRecipient {
                hold: held_by.map(Hold::Rule),
                priority,
                ..QueuedRecipient::new(ordinal, recipient, progress)
            }
        };
        let recipients: Vec<QueuedRecipient> = (0..).zip(addressees).map(queue).collect();
        let Summary { subject, message_id, author } = summary.unwrap_or_default();
        let count = recipients.len() as u32;
        let message =
            Message { id, envelope, subject, message_id, author, send_as, size, recipients: count, received_at: now };
        let hooks = config.hooks_for(HookEvent::Accepted).cloned().collect();
        Ok(NewMail {
            message: Arc::new(message),
            recipients,
            discarded,
            upload,
            last_lines,
            metered: Vec::new(),
            hooks,
            bounces: Vec::new(),
        })
    }

    fn prepare(&mut self, mut lines: Vec<u8>, config: &Config, now: Timestamp) -> Result<Bytes, Refusal> {
        if self.summary.is_none() {
            lines = self.mend_header(lines, config, now)?;
        }
        self.size += lines.len() as u64;
        self.envelope.eight_bit = self.envelope.eight_bit || !lines.is_ascii();
        Ok(lines.into())
    }

    fn mend_header(&mut self, mut lines: Vec<u8>, config: &Config, now: Timestamp) -> Result<Vec<u8>, Refusal> {
        header::mend_start(&mut lines);
        if header::length(&lines) >= MAX_HEADER {
            return Err(Refusal::HeaderTooLarge);
        }
        let hops = origin::hops(&lines);
        if hops >= MAX_HOPS {
            return Err(Refusal::Loop);
        }
        self.effects = self.apply_rules(&lines, config, now)?;
        let lines = self.effects.remove_fields(lines);
        let id = &self.id;
        let hostname = &config.hostname;
        let date = &now.rfc5322();
        let message_id = &format!("{id}@{hostname}");
        let received = match self.effects.removes("Received") {
            true => Origin::discreet_received_field(hops, hostname, id, date),
            false => self.origin.received_field(&self.envelope, hostname, id, date),
        };
        let mut repaired = received.into_bytes();
        repaired.reserve(lines.len() + 256);
        repair(&lines, &Defaults { hostname, sender: self.envelope.sender.as_ref(), message_id, date }, &mut repaired);
        // A short name for each of many addresses may have grown into a long one.
        if header::length(&repaired) >= 2 * MAX_HEADER {
            return Err(Refusal::HeaderTooLarge);
        }
        let repaired = self.effects.add_fields(repaired);
        self.summary = Some(header::summarize(&repaired));
        Ok(repaired)
    }

    fn apply_rules(&mut self, lines: &[u8], config: &Config, now: Timestamp) -> Result<RuleEffects, Refusal> {
        let recipients = std::mem::take(&mut self.recipients);
        if config.rules.all.is_empty() {
            return Ok(RuleEffects::unchanged(recipients));
        }
        let facts = Facts::new(&self.envelope, Some((lines, &config.hostname)));
        let matches = rules::match_all(&config.rules, &facts, &recipients);
        // One lock for both steps, so that of two messages only one takes the last place under a limit.
        let mut counts = self.counts.lock();
        let mut effects = rules::evaluate(&config.rules, &facts, &recipients, matches, &counts, now);
        match effects.rejection.take() {
            None => std::mem::take(&mut effects.charges).into_slots().for_each(|slot| counts.add(slot, now)),
            // A report has no client to refuse, so its history says what became of it.
            Some(Rejection { rule, .. }) if self.envelope.is_bounce() => {
                let discarded =
                    recipients.into_iter().map(|recipient| Recipient { rules: Some(rule.to_string()), ..recipient });
                effects = RuleEffects { discarded: discarded.collect(), ..RuleEffects::default() };
            }
            Some(rejection) => return Err(Refusal::Rule(rejection)),
        }
        Ok(effects)
    }
}

/// A short message, placed by `config` and ready to be stored.
#[cfg(test)]
pub fn example_mail(config: &Config, envelope: Envelope, to: &[&str], text: &str, now: Timestamp) -> NewMail {
    let recipient = |to: &&str| Recipient::plain(crate::mail::Address::parse(to, "").unwrap());
    let id = QueueId::new(now);
    let mut draft = Draft::begin(id.clone(), Origin::Relay, envelope, to.iter().map(recipient).collect());
    draft.write(text.as_bytes());
    draft.finish(Upload::new(id), config, now).unwrap()
}
