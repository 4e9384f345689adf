//! When a sender is told. What happens to one message within a short time shares a report.

use std::time::Duration;

use super::bodies::{self, Body};
use super::new_mail;
use super::rows;
use super::transitions::{Applied, Original, Terms};
use crate::clock::{Timestamp, earliest};
use crate::mail::{Message, QueueId};
use crate::queue::{Notice, NoticeKind, QueuedRecipient};
use crate::repository::Repository;
use crate::repository::backend::error::{Error, Result};
use crate::repository::backend::sql::{Fields, Sql, params};

/// The longest that a notice waits for those of the message's other recipients.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// Recipients that failed together come due again within this of each other.
const SOON: Duration = Duration::from_secs(2);
const MAX_NOTICES: u32 = 1000;

/// A notice, with the ordinal of its recipient.
pub type Told = (u32, Notice);

/// The reports about one message.
pub struct Reporter<'a> {
    pub message: &'a Message,
    pub body: &'a Body,
    pub terms: &'a Terms,
    pub now: Timestamp,
}

impl Repository {
    /// Queues a batch of the reports that have waited long enough.
    pub async fn send_due_reports(&self, terms: &Terms) -> Result<Applied> {
        let terms = terms.clone();
        let now = self.clock.now();
        if self.read(next_due).await?.is_none_or(|due| due > now) {
            return Ok(Applied::default());
        }
        self.write(move |sql| {
            let query = "SELECT id FROM spool_notice WHERE due_at <= ?1 ORDER BY due_at LIMIT 50";
            let mut ids: Vec<QueueId> = sql.all(query, params![now], |row| row.get())?;
            ids.sort();
            ids.dedup();
            let mut applied = Applied::default();
            for id in ids {
                rows::lock_message(sql, &id)?;
                let notices = take_waiting(sql, &id)?;
                if let Some((message, body)) = rows::read_message(sql, &id)? {
                    Reporter { message: &message, body: &body, terms: &terms, now }.send(
                        sql,
                        &notices,
                        &mut applied,
                    )?;
                    rows::delete_message_if_finished(sql, &id)?;
                }
            }
            Ok(applied)
        })
        .await
    }
}

pub fn next_due(sql: &mut dyn Sql) -> Result<Option<Timestamp>> {
    sql.value("SELECT due_at FROM spool_notice ORDER BY due_at LIMIT 1", &[])
}

impl Reporter<'_> {
    /// Sends these notices with any that wait, unless other recipients are about to add theirs.
    pub fn send_or_wait(&self, sql: &mut dyn Sql, notices: Vec<Told>, applied: &mut Applied) -> Result<()> {
        let id = &self.message.id;
        let count = "SELECT count(*) FROM spool_notice WHERE id = ?1";
        let told = notices.len() as u32 + sql.value::<u32>(count, params![id])?.unwrap_or(0);
        if told == 0 {
            return Ok(());
        }
        rows::lock_message(sql, id)?;
        if told >= MAX_NOTICES || !self.has_more_under_way(sql)? {
            let all = [take_waiting(sql, id)?, notices].concat();
            return self.send(sql, &all, applied);
        }
        let due_at = self.now + MAX_WAIT;
        applied.alarm_at = earliest(applied.alarm_at, Some(due_at));
        notices.iter().try_for_each(|told| keep(sql, id, told, due_at))
    }

    fn has_more_under_way(&self, sql: &mut dyn Sql) -> Result<bool> {
        let query = "SELECT 1 FROM spool_recipient WHERE id = ?1
            AND CASE state WHEN 'sending' THEN true WHEN 'waiting' THEN due_at <= ?2 END LIMIT 1";
        Ok(sql.value::<i64>(query, params![self.message.id, self.now + SOON])?.is_some())
    }

    pub fn send(&self, sql: &mut dyn Sql, notices: &[Told], applied: &mut Applied) -> Result<()> {
        if notices.is_empty() {
            return Ok(());
        }
        let Self { message, terms, now, .. } = *self;
        let start = match bodies::read_start(sql, self.body, message.size, Original::MAX_WHOLE) {
            // A body that cannot be read must not keep its sender from being told.
            Err(Error::Missing) => Vec::new(),
            read => read?,
        };
        for kind in NoticeKind::ALL {
            let (ordinals, notices): (Vec<u32>, Vec<Notice>) =
                notices.iter().filter(|(_, notice)| notice.kind == kind).cloned().unzip();
            for report in (terms.reports)(&terms.config, &Original { message, start: &start }, &notices, now) {
                new_mail::insert(sql, &report)?;
                if kind == NoticeKind::Failed {
                    link(sql, &message.id, &ordinals, &report.message.id)?;
                }
                for row in report.recipients {
                    applied.reports.push((message.id.clone(), report.message.clone(), row.recipient.address.clone()));
                    applied.waiting.extend(Some(row).filter(QueuedRecipient::is_waiting));
                }
            }
        }
        Ok(())
    }
}

/// Notes which dead letters a report is about.
fn link(sql: &mut dyn Sql, id: &QueueId, ordinals: &[u32], report: &QueueId) -> Result<()> {
    sql.run("UPDATE spool_message SET failures_told = ?2 WHERE id = ?1", params![report, ordinals.len() as u64])?;
    let update = "UPDATE spool_dead SET report = ?3 WHERE id = ?1 AND ordinal = ?2";
    ordinals.iter().try_for_each(|ordinal| sql.run(update, params![id, ordinal, report]))
}

/// For a dead letter that is replayed. Gives its report, if that now tells of no failure that stands.
pub fn retract(sql: &mut dyn Sql, id: &QueueId, ordinal: u32) -> Result<Option<QueueId>> {
    sql.run("DELETE FROM spool_notice WHERE id = ?1 AND ordinal = ?2", params![id, ordinal])?;
    let query = "SELECT report FROM spool_dead WHERE id = ?1 AND ordinal = ?2";
    let Some(report) = sql.value::<QueueId>(query, params![id, ordinal])? else { return Ok(None) };
    let update = "UPDATE spool_message SET failures_told = failures_told - 1 WHERE id = ?1 RETURNING failures_told";
    let left = sql.value::<i64>(update, params![report])?;
    Ok((left == Some(0)).then_some(report))
}

fn keep(sql: &mut dyn Sql, id: &QueueId, (ordinal, notice): &Told, due_at: Timestamp) -> Result<()> {
    let Notice { kind, recipient, cause, attempts, remote, reply, retry_until } = notice;
    let address = recipient.address.as_str();
    let orcpt = &recipient.orcpt;
    sql.run(
        "INSERT INTO spool_notice (id, ordinal, kind, address, orcpt, cause, attempts, remote, reply, retry_until, due_at)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11) ON CONFLICT DO NOTHING",
        params![id, ordinal, kind, address, orcpt, cause, attempts, remote, reply, retry_until, due_at],
    )
}

fn take_waiting(sql: &mut dyn Sql, id: &QueueId) -> Result<Vec<Told>> {
    let query = "SELECT ordinal, kind, address, CAST(NULL AS TEXT), orcpt, CAST(NULL AS TEXT), CAST(NULL AS TEXT),
            cause, attempts, remote, reply, retry_until
        FROM spool_notice WHERE id = ?1 ORDER BY ordinal";
    let read = |row: &mut Fields<'_>| {
        let ordinal = row.get()?;
        let notice = Notice {
            kind: row.get()?,
            recipient: rows::recipient(row)?,
            cause: row.get()?,
            attempts: row.get()?,
            remote: row.get()?,
            reply: row.get()?,
            retry_until: row.get()?,
        };
        Ok((ordinal, notice))
    };
    let notices = sql.all(query, params![id], read)?;
    sql.run("DELETE FROM spool_notice WHERE id = ?1", params![id])?;
    Ok(notices)
}
