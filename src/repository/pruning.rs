//! Forgetting what is old, and giving its space back. Each write is a short one.

use std::time::Duration;

use super::error::{Result, blocking};
use super::sql::{Disk, Sql, params};
use super::{Repository, rows};
use crate::clock::Timestamp;
use crate::mail::QueueId;
use crate::retry::Name;

const BATCH: u32 = 500;
const DAY: Duration = Duration::from_hours(24);

impl Repository {
    /// Forgets what happened to mail that has left the repository, if it all happened before `before`.
    pub async fn prune_history(&self, before: Timestamp) -> Result<()> {
        self.prune_table("spool_attempt", "attempted_at", before).await?;
        self.prune_table("spool_command", "made_at", before).await
    }

    async fn prune_table(&self, table: &'static str, time: &'static str, before: Timestamp) -> Result<()> {
        let mut after = QueueId::stored("");
        loop {
            let query = format!(
                "SELECT id FROM {table} a WHERE id > ?1 AND id < ?2 GROUP BY id HAVING max({time}) < ?3
                 AND NOT EXISTS (SELECT 1 FROM spool_message m WHERE m.id = a.id) ORDER BY id LIMIT ?4"
            );
            let find = move |sql: &mut dyn Sql| {
                sql.all(&query, params![after, QueueId::floor(before), before, BATCH], |row| row.get())
            };
            let ids: Vec<QueueId> = self.read(find).await?;
            let Some(last) = ids.last() else { return Ok(()) };
            after = last.clone();
            let delete = format!("DELETE FROM {table} WHERE id = ?1");
            self.write(move |sql| ids.iter().try_for_each(|id| sql.run(&delete, params![id]))).await?;
        }
    }

    /// Deletes dead letters older than `keep` gives for their processor.
    pub async fn prune_dead(&self, keep: impl Fn(&Name) -> Duration) -> Result<()> {
        let mut processor = Name::default();
        let next = "SELECT min(processor) FROM spool_dead WHERE processor > ?1";
        while let Some(found) = self.read(move |sql| sql.value::<Name>(next, params![processor])).await? {
            let before = self.clock.now() - keep(&found);
            while self.prune_dead_batch(found.clone(), before).await? {}
            processor = found;
        }
        Ok(())
    }

    async fn prune_dead_batch(&self, processor: Name, before: Timestamp) -> Result<bool> {
        let query = "SELECT id, ordinal FROM spool_dead WHERE processor = ?1 AND failed_at < ?2
                     ORDER BY failed_at LIMIT 100 /*pg FOR UPDATE SKIP LOCKED */";
        self.write(move |sql| {
            let keys = sql.all(query, params![processor, before], rows::key)?;
            for key in &keys {
                rows::delete_dead(sql, &key.id, key.ordinal)?;
                rows::lock_message(sql, &key.id)?;
                rows::delete_message_if_finished(sql, &key.id)?;
            }
            Ok(!keys.is_empty())
        })
        .await
    }

    /// Forgets destinations that have had nothing to say for a day, and totals older than a week.
    pub async fn prune_leftovers(&self) -> Result<()> {
        let now = self.clock.now();
        self.write(move |sql| {
            sql.run("DELETE FROM spool_activity WHERE minute_at < ?1", params![now - 7 * DAY])?;
            sql.run(
                "DELETE FROM spool_destination AS d WHERE paused = 0 AND coalesce(next_probe_at, version) < ?1 AND NOT EXISTS
                 (SELECT 1 FROM spool_recipient r WHERE state IN ('waiting', 'sending') AND r.processor = d.processor AND r.domain = d.domain)",
                params![now - DAY],
            )
        })
        .await
    }

    /// Gives a little unused space back to the system. True if there is more.
    pub async fn shrink(&self) -> Result<bool> {
        self.writer.alone(|connection| connection.shrink()).await
    }

    pub async fn disk(&self) -> Result<Disk> {
        let backend = self.backend.clone();
        blocking(move || Ok(backend.disk())).await
    }
}
