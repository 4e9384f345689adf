//! Storing a new message.

use std::sync::Arc;

use super::capture::CapturedRecipient;
use super::history;
use crate::mail::{Message, Recipient};
use crate::queue::QueuedRecipient;
use crate::repository::{Body, MessageStart, Repository, Result, Transaction, Upload, Urgency};
use crate::retry::{Destination, Name};

#[derive(Clone, Debug)]
pub struct NewMail {
    pub message: Arc<Message>,
    /// Those that have a claim start out as being sent.
    pub recipients: Vec<QueuedRecipient>,
    /// The recipients that a rule has discarded. Only the history has them.
    pub discarded: Vec<Recipient>,
    pub captured: Vec<CapturedRecipient>,
    pub upload: Upload,
    /// The header, and the lines that follow the part that `upload` has stored.
    pub text: MessageStart,
    /// The destinations whose claimed recipients count against a rate. If it has no room, storing fails as `Overtaken`.
    pub metered: Vec<Destination>,
    /// The hooks that want to hear of accepted mail.
    pub hooks: Vec<Name>,
    /// The hooks that want to hear of delivered mail, which captured mail counts as.
    pub delivery_hooks: Vec<Name>,
    /// These tell the sender of recipients that were refused. They are stored with the message or not at all.
    pub bounces: Vec<NewMail>,
}

impl NewMail {
    /// The handle on its bytes, for once it is stored.
    pub fn body(&self) -> Body {
        self.upload.body(&self.text)
    }

    /// Its recipients that start out as being sent to `destination`.
    pub fn claimed_at(&self, destination: &Destination) -> impl Iterator<Item = &QueuedRecipient> {
        self.recipients.iter().filter(move |row| row.claim.is_some() && row.progress.destination == *destination)
    }
}

/// Returns once the message is on disk.
pub async fn store(repository: &Repository, mail: Arc<NewMail>) -> Result<()> {
    let urgency = Urgency::Client(mail.text.header.len() + mail.text.lines.len());
    repository.transact(urgency, move |transaction| insert(transaction, &mail)).await
}

pub fn insert(transaction: &mut Transaction<'_>, mail: &NewMail) -> Result<()> {
    let id = &mail.message.id;
    for destination in &mail.metered {
        if let Some(claim) = mail.claimed_at(destination).find_map(|row| row.claim) {
            transaction.begin_send_if_allowed(id, claim.token, destination, mail.claimed_at(destination).count())?;
        }
    }
    for bounce in &mail.bounces {
        insert(transaction, bounce)?;
    }
    history::note_accepted(transaction, &mail.message, &mail.recipients, &mail.discarded, &mail.hooks)?;
    let keep = mail.captured.iter().map(|captured| captured.keep).max();
    if mail.recipients.is_empty() && keep.is_none() {
        return transaction.discard_upload(&mail.upload);
    }
    transaction.insert_message(&mail.message, &mail.upload, &mail.text)?;
    if let Some(keep) = keep {
        transaction.keep_captured(id, mail.message.received_at + keep)?;
        let first_ordinal =
            mail.recipients.last().map_or(0, QueuedRecipient::next_ordinal) + mail.discarded.len() as u32;
        history::note_captured(
            transaction,
            &mail.message,
            first_ordinal,
            &mail.captured,
            (&mail.hooks, &mail.delivery_hooks),
        )?;
    }
    mail.recipients.iter().try_for_each(|row| transaction.insert_recipient(id, row))
}
