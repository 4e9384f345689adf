//! What has happened: attempts, the operator's commands, and the totals behind the chart.

use std::ops::AddAssign;

use super::rows::{self, Key};
use super::transitions::RecipientEvent;
use crate::clock::Timestamp;
use crate::mail::{Address, Message};
use crate::queue::{AttemptOutcome, AttemptRecord, Command, Event, Token};
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};

/// Recipients by what became of their tries.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Activity {
    pub delivered: u64,
    pub deferred: u64,
    pub failed: u64,
    /// Our own reports that were delivered. The others count only clients' mail.
    pub reports: u64,
}

impl Activity {
    pub fn of(events: &[RecipientEvent]) -> Self {
        let mut activity = Self::default();
        for about in events {
            match (about.event.counts_as(), about.is_bounce) {
                (Some(AttemptOutcome::Delivered), true) => activity.reports += 1,
                (Some(AttemptOutcome::Delivered), false) => activity.delivered += 1,
                (Some(AttemptOutcome::Deferred), false) => activity.deferred += 1,
                (Some(AttemptOutcome::Failed), false) => activity.failed += 1,
                (Some(_), true) | (None, _) => {}
            }
        }
        activity
    }
}

impl AddAssign for Activity {
    fn add_assign(&mut self, more: Self) {
        self.delivered += more.delivered;
        self.deferred += more.deferred;
        self.failed += more.failed;
        self.reports += more.reports;
    }
}

/// What the operator did to one recipient.
#[derive(Clone, Debug)]
pub struct CommandRecord {
    pub key: Key,
    pub recipient: String,
    pub command: Command,
    /// It counts as a failed recipient.
    pub is_failure: bool,
}

impl Repository {
    /// Gives a batch of the commands that were made with no relay's log at hand, each to one relay only.
    pub async fn take_unlogged_commands(&self) -> Result<Vec<CommandRecord>> {
        const UNLOGGED: &str = "FROM spool_command INDEXED BY spool_command_unlogged WHERE is_logged = 0";
        if self.read(|sql| sql.value::<i64>(&format!("SELECT 1 {UNLOGGED} LIMIT 1"), &[])).await?.is_none() {
            return Ok(Vec::new());
        }
        let query = format!(
            "SELECT id, ordinal, recipient, command, is_failure, seq {UNLOGGED}
             ORDER BY seq LIMIT 1000 /*pg FOR UPDATE SKIP LOCKED */"
        );
        let read = |row: &mut Fields<'_>| -> Result<(CommandRecord, Token)> {
            let key = rows::key(row)?;
            Ok((CommandRecord { key, recipient: row.get()?, command: row.get()?, is_failure: row.get()? }, row.get()?))
        };
        self.write(move |sql| {
            let found = sql.all(&query, &[], read)?;
            for (CommandRecord { key, .. }, seq) in &found {
                let mark = "UPDATE spool_command SET is_logged = 1 WHERE id = ?1 AND ordinal = ?2 AND seq = ?3";
                sql.run(mark, params![key.id, key.ordinal, seq])?;
            }
            Ok(found.into_iter().map(|(record, _)| record).collect())
        })
        .await
    }

    pub async fn add_activity(&self, activity: Activity) -> Result<()> {
        let now = self.clock.now();
        self.write(move |sql| add_activity(sql, activity, now)).await
    }

    /// The totals of each minute since `since` that has any.
    pub async fn activity(&self, since: Timestamp) -> Result<Vec<(Timestamp, Activity)>> {
        let query = "SELECT minute_at, delivered, deferred, failed, reports FROM spool_activity WHERE minute_at >= ?1 ORDER BY 1";
        let read = |row: &mut Fields<'_>| {
            Ok((
                row.get()?,
                Activity { delivered: row.get()?, deferred: row.get()?, failed: row.get()?, reports: row.get()? },
            ))
        };
        self.read(move |sql| sql.all(query, params![since], read)).await
    }
}

pub fn log_attempt(
    sql: &mut dyn Sql,
    message: &Message,
    ordinal: u32,
    recipient: &Address,
    attempt: &AttemptRecord,
) -> Result<()> {
    const HOSTS_PER_CLAIM: i64 = 16;
    let AttemptRecord { token, host, at, processor, remote, tls, outcome, reply } = attempt;
    let seq = token.0.wrapping_mul(HOSTS_PER_CLAIM).wrapping_add(*host as i64);
    let sender = message.envelope.sender_text();
    let recipient = recipient.as_str();
    sql.run(
        "INSERT INTO spool_attempt (id, ordinal, seq, sender, recipient, attempted_at, processor, remote, outcome, reply, tls)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11) ON CONFLICT DO NOTHING",
        params![message.id, ordinal, seq, sender, recipient, at, processor, remote, outcome, reply, tls],
    )
}

/// Notes the commands among `events`, and counts what they led to. No relay need be running for that.
pub fn log_commands(sql: &mut dyn Sql, events: &[RecipientEvent], is_logged: bool, now: Timestamp) -> Result<()> {
    for events in events.chunk_by(|a, b| a.key == b.key) {
        let [RecipientEvent { key, recipient, event: Event::Commanded(command), .. }, ..] = events else { continue };
        let is_failure = events.iter().any(|about| about.event.counts_as() == Some(AttemptOutcome::Failed));
        sql.run(
            "INSERT INTO spool_command (id, ordinal, seq, recipient, made_at, command, is_failure, is_logged)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)",
            params![key.id, key.ordinal, Token::fresh(), recipient.as_str(), now, command, is_failure, is_logged],
        )?;
    }
    add_activity(sql, Activity::of(events), now)
}

fn add_activity(sql: &mut dyn Sql, activity: Activity, now: Timestamp) -> Result<()> {
    if activity == Activity::default() {
        return Ok(());
    }
    let minute = now.millis() / 60_000 * 60_000;
    sql.run(
        "INSERT INTO spool_activity AS a (minute_at, delivered, deferred, failed, reports) VALUES (?1, ?2, ?3, ?4, ?5)
         ON CONFLICT (minute_at)
         DO UPDATE SET delivered = a.delivered + ?2, deferred = a.deferred + ?3, failed = a.failed + ?4,
                       reports = a.reports + ?5",
        params![minute, activity.delivered, activity.deferred, activity.failed, activity.reports],
    )
}
