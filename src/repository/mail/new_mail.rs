//! New mail going in.

use std::sync::Arc;

use bytes::Bytes;

use super::bodies::{self, Body, Upload};
use super::outcomes::Entry;
use super::rows;
use crate::config::HookEvent;
use crate::mail::{Message, Recipient};
use crate::queue::{Claim, QueuedRecipient};
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::Sql;
use crate::repository::backend::writer::Urgency;
use crate::repository::state::rates;
use crate::retry::{Destination, Name};

#[derive(Clone, Debug)]
pub struct NewMail {
    pub message: Arc<Message>,
    /// Those that have a claim start out as being sent.
    pub recipients: Vec<QueuedRecipient>,
    /// By a rule. Only the history has them.
    pub discarded: Vec<Recipient>,
    pub upload: Upload,
    /// What follows the part that `upload` has stored.
    pub last_lines: Bytes,
    /// The destinations whose claimed recipients count against a rate. If it has no room, storing fails as `Overtaken`.
    pub metered: Vec<Destination>,
    /// Those that want to hear of it.
    pub hooks: Vec<Name>,
    /// They tell its sender of recipients that were refused, and are stored with it or not at all.
    pub bounces: Vec<NewMail>,
}

impl NewMail {
    /// The handle on its bytes, for once it is stored.
    pub fn body(&self) -> Body {
        let first_chunk = self.upload.is_empty().then(|| self.last_lines.clone());
        Body { id: self.message.id.clone(), chunks: self.upload.chunks + 1, first_chunk }
    }
}

impl Repository {
    /// Returns once the message is on disk.
    pub async fn enqueue(&self, mail: Arc<NewMail>) -> Result<()> {
        self.write_as(Urgency::Client(mail.last_lines.len()), move |sql| insert(sql, &mail)).await
    }
}

pub fn insert(sql: &mut dyn Sql, mail: &NewMail) -> Result<()> {
    for destination in &mail.metered {
        let claims = mail.recipients.iter().filter(|row| row.progress.destination == *destination);
        let claims: Vec<Claim> = claims.filter_map(|row| row.claim).collect();
        if let Some(claim) = claims.first() {
            rates::begin_if_allowed(sql, &mail.message.id, claim.token, destination, claims.len())?;
        }
    }
    for bounce in &mail.bounces {
        insert(sql, bounce)?;
    }
    let message = &mail.message;
    for row in mail.recipients.iter().filter(|_| !mail.hooks.is_empty()) {
        let entry = Entry::accepted(message, &row.recipient, row.hold.is_some());
        entry.announce(sql, HookEvent::Accepted, &mail.hooks, message, message.received_at)?;
    }
    for (ordinal, recipient) in (message.recipients..).zip(&mail.discarded) {
        let entry = Entry::discarded(message, recipient);
        entry.store(sql, ordinal)?;
        entry.announce(sql, HookEvent::Accepted, &mail.hooks, message, message.received_at)?;
    }
    if mail.recipients.is_empty() {
        return bodies::discard(sql, &message.id);
    }
    bodies::complete(sql, &mail.upload, &mail.last_lines)?;
    rows::insert_message(sql, &mail.message, &mail.body())?;
    mail.recipients.iter().try_for_each(|row| rows::insert_queued(sql, &mail.message.id, row))
}
