//! New mail going in.

use std::sync::Arc;

use bytes::Bytes;

use super::bodies::{self, Body, Upload};
use super::error::Result;
use super::sql::Sql;
use super::writer::Urgency;
use super::{Repository, rows};
use crate::mail::Message;
use crate::queue::QueuedRecipient;

#[derive(Clone, Debug)]
pub struct NewMail {
    pub message: Arc<Message>,
    /// Those that have a claim start out as being sent.
    pub recipients: Vec<QueuedRecipient>,
    pub upload: Upload,
    /// What follows the part that `upload` has stored.
    pub last_lines: Bytes,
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
        self.writer.grouped(Urgency::Client(mail.last_lines.len()), move |sql| insert(sql, &mail)).await
    }
}

pub fn insert(sql: &mut dyn Sql, mail: &NewMail) -> Result<()> {
    bodies::complete(sql, &mail.upload, &mail.last_lines)?;
    rows::insert_message(sql, &mail.message, &mail.body())?;
    mail.recipients.iter().try_for_each(|row| rows::insert_queued(sql, &mail.message.id, row))
}
