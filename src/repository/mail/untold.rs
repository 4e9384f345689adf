//! Marking the dead letters whose senders have not been told. The mark goes with its dead letter.

use super::rows::{self, Key};
use crate::clock::Timestamp;
use crate::mail::QueueId;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};
use crate::repository::backend::transaction::Transaction;

/// `status` must stay quick, so it counts no more than this many.
const MOST_COUNTED: u32 = 10_000;

/// The untold dead letters that no notice to the postmaster has been written for.
const UNREPORTED: &str =
    "FROM spool_dead INDEXED BY spool_dead_by_notice WHERE sender_news = 'untold' AND postmaster_notice IS NULL";

/// The dead letters whose senders have not been told.
pub struct Untold {
    pub recipients: u64,
    pub messages: u64,
    pub is_count_whole: bool,
    pub since: Timestamp,
    pub newest: UntoldExample,
}

pub struct UntoldExample {
    pub id: QueueId,
    pub recipient: String,
    pub subject: Option<String>,
    pub error: Option<String>,
}

impl Transaction<'_> {
    pub fn mark_untold(&mut self, id: &QueueId, ordinal: u32) -> Result<()> {
        self.sql
            .run("UPDATE spool_dead SET sender_news = 'untold' WHERE id = ?1 AND ordinal = ?2", params![id, ordinal])
    }

    /// Notes that `bounce` is all that tells the sender of the message `about`.
    pub fn set_bounce_about(&mut self, bounce: &QueueId, about: &QueueId) -> Result<()> {
        self.sql.run("UPDATE spool_message SET about = ?2 WHERE id = ?1", params![bounce, about])
    }

    pub fn bounce_about(&mut self, bounce: &QueueId) -> Result<Option<QueueId>> {
        self.sql.value("SELECT about FROM spool_message WHERE id = ?1", params![bounce])
    }

    /// Marks the dead letters of `about` that `bounce` was to tell of, unless a hook has been told.
    pub fn mark_untold_by_bounce(&mut self, about: &QueueId, bounce: &QueueId) -> Result<()> {
        self.sql.run(
            "UPDATE spool_dead SET sender_news = 'untold'
             WHERE id = ?1 AND report = ?2 AND sender_news IS NULL AND cause <> 'operator'",
            params![about, bounce],
        )
    }

    /// Has `notice` be about the oldest untold dead letters that no other notice is about, and gives them in order.
    pub fn assign_untold(&mut self, notice: &QueueId, most: u32) -> Result<Vec<Key>> {
        let update = format!(
            "UPDATE spool_dead SET postmaster_notice = ?1
             WHERE (id, ordinal) IN (SELECT id, ordinal {UNREPORTED} ORDER BY failed_at LIMIT ?2)
                 AND coalesce(postmaster_notice, '') = ''
             RETURNING id, ordinal"
        );
        let mut keys = self.sql.all(&update, params![notice, most], rows::key)?;
        keys.sort();
        Ok(keys)
    }

    /// For a bounce that has been delivered. If it was a notice to the postmaster, its dead letters are now told of.
    pub fn note_postmaster_told(&mut self, notice: &QueueId) -> Result<()> {
        self.sql.run(
            "UPDATE spool_dead SET sender_news = 'postmaster' WHERE sender_news = 'untold' AND postmaster_notice = ?1",
            params![notice],
        )
    }
}

pub fn note_hook_told(sql: &mut dyn Sql, id: &QueueId) -> Result<()> {
    sql.run("UPDATE spool_dead SET sender_news = 'hook' WHERE id = ?1", params![id])
}

impl Repository {
    pub async fn untold(&self) -> Result<Option<Untold>> {
        const MARKED: &str = "FROM spool_dead INDEXED BY spool_dead_untold WHERE sender_news = 'untold'";
        self.read(|sql| {
            let query = format!(
                "SELECT x.id, x.address, m.subject, x.last_error
                 FROM (SELECT id, address, last_error {MARKED} ORDER BY failed_at DESC LIMIT 1) AS x
                 JOIN spool_message m ON m.id = x.id"
            );
            let example = |row: &mut Fields<'_>| {
                Ok(UntoldExample { id: row.get()?, recipient: row.get()?, subject: row.get()?, error: row.get()? })
            };
            let Some(newest) = sql.first(&query, &[], example)? else { return Ok(None) };
            let query = format!(
                "SELECT count(*), count(DISTINCT id), coalesce(min(failed_at), 0)
                 FROM (SELECT id, failed_at {MARKED} ORDER BY failed_at LIMIT ?1) AS oldest"
            );
            let counts = sql.first(&query, params![MOST_COUNTED], |row| Ok((row.get()?, row.get()?, row.get()?)))?;
            let (recipients, messages, since) = counts.unwrap_or_default();
            let is_count_whole = recipients < u64::from(MOST_COUNTED);
            Ok(Some(Untold { recipients, messages, is_count_whole, since, newest }))
        })
        .await
    }

    pub async fn has_unreported_mail(&self) -> Result<bool> {
        Ok(self.read(|sql| sql.value::<i64>(&format!("SELECT 1 {UNREPORTED} LIMIT 1"), &[])).await?.is_some())
    }

    /// How many of clients' recipients have become dead letters since `since`, and are still kept.
    pub async fn count_dead_since(&self, since: Timestamp) -> Result<u64> {
        let query = "SELECT count(*) FROM spool_dead x JOIN spool_message m ON m.id = x.id
            WHERE x.failed_at >= ?1 AND x.cause <> 'operator' AND m.source <> 'bounce'";
        Ok(self.search(move |sql| sql.value(query, params![since])).await?.unwrap_or(0))
    }
}
