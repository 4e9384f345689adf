//! Mail that is kept to be read, and never sent.
//!
//! A recipient that is routed to a capture processor is never queued. It is stored as delivered, in the transaction
//! that accepts its message, so no command and no later config can send it.

use std::time::Duration;

use crate::clock::Timestamp;
use crate::config::Config;
use crate::mail::{Envelope, Recipient};
use crate::queue::{AttemptOutcome, AttemptRecord, Token};
use crate::retry::{Name, Verdict};
use crate::rules::RuleEffects;

#[derive(Clone, Debug)]
pub struct CapturedRecipient {
    pub recipient: Recipient,
    pub processor: Name,
    pub keep: Duration,
}

impl CapturedRecipient {
    pub fn attempt(&self, now: Timestamp) -> AttemptRecord {
        AttemptRecord {
            token: Token::fresh(),
            host: 0,
            at: now,
            processor: self.processor.clone(),
            remote: None,
            tls: None,
            outcome: AttemptOutcome::Delivered,
            reply: Verdict::CAPTURED.into(),
        }
    }
}

/// Takes the recipients that are to be captured out of `effects`, even if a rule would hold them.
pub fn take_captured(effects: &mut RuleEffects, config: &Config, envelope: &Envelope) -> Vec<CapturedRecipient> {
    let mut captured = Vec::new();
    if config.smtp.values().all(|smtp| smtp.capture.is_none()) {
        return captured;
    }
    let mut is_captured = |recipient: &Recipient| {
        let processor = config.route(envelope, &recipient.address);
        let Some(keep) = processor.capture else { return false };
        captured.push(CapturedRecipient { recipient: recipient.clone(), processor: processor.name().clone(), keep });
        true
    };
    effects.addressees.retain(|addressee| !is_captured(&addressee.recipient));
    if config.is_capturing_all {
        effects.discarded.retain(|recipient| !is_captured(recipient));
    }
    captured
}
