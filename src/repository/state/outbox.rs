//! The events that hooks are still owed, and how each hook is doing.

use std::time::Duration;

use serde::Serialize;

use crate::clock::Timestamp;
use crate::config::{Hook, HookEvent};
use crate::mail::QueueId;
use crate::queue::Token;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};
use crate::repository::backend::transaction::Transaction;
use crate::repository::mail::untold;
use crate::retry::Name;

/// How the body of a `failed` event begins.
const FAILED_EVENT: &str = r#"{"type":"failed""#;
/// An event that has been failing for this long is dropped and counted.
const MAX_AGE: Duration = Duration::from_hours(3 * 24);
/// How long `status` tells of dropped events.
const DROPS_TOLD_FOR: Duration = Duration::from_hours(24);

#[derive(Clone, Debug)]
pub struct OwedEvent {
    pub due_at: Timestamp,
    /// No other event has it.
    pub seq: Token,
    /// Of the message that it is about.
    pub id: QueueId,
    made_at: Timestamp,
    pub failures: u64,
    pub body: String,
}

#[derive(Clone, Copy)]
pub enum DueEvents {
    All,
    UntriedFrom(Timestamp),
}

#[derive(Clone, Debug)]
pub struct HookState {
    pub key: Name,
    pub name: String,
    pub failing_since: Option<Timestamp>,
    pub error: Option<String>,
    /// Lately.
    pub dropped: u64,
    /// As JSON: the trouble that it has been told of, until it has had the all-clear.
    pub alert: Option<String>,
}

/// What a hook is sent.
pub fn body(event: HookEvent, text: &str, data: &impl Serialize, now: Timestamp) -> String {
    // A chat would take what is in angle brackets for a link or a mention.
    let text = text.replace('<', "‹").replace('>', "›");
    serde_json::json!({ "type": event, "timestamp": now.iso8601(), "text": text, "data": data }).to_string()
}

impl Transaction<'_> {
    /// Puts an event about the message `id` into a hook's outbox.
    pub fn insert_event(&mut self, hook: &Name, id: &QueueId, body: &str, now: Timestamp) -> Result<()> {
        self.sql.run(
            "INSERT INTO spool_event (hook, due_at, seq, id, made_at, failures, body) VALUES (?1, ?2, ?3, ?4, ?2, 0, ?5)",
            params![hook, now, Token::fresh(), id, body],
        )
    }
}

impl Repository {
    /// Notes the hooks in force. One whose target was corrected is owed what the old target was.
    pub async fn register_hooks(&self, hooks: Vec<Hook>) -> Result<()> {
        self.write(move |sql| {
            let known: Vec<(Name, u32)> =
                sql.all("SELECT hook, number FROM spool_hook", &[], |row| Ok((row.get()?, row.get()?)))?;
            for (old, number) in known.iter().filter(|(key, _)| hooks.iter().all(|hook| hook.key != *key)) {
                let is_heir = |hook: &&Hook| hook.number == *number && known.iter().all(|(key, _)| *key != hook.key);
                for table in ["spool_event", "spool_hook"] {
                    match hooks.iter().find(is_heir) {
                        Some(heir) => {
                            sql.run(&format!("UPDATE {table} SET hook = ?2 WHERE hook = ?1"), params![old, heir.key])?
                        }
                        None => sql.run(&format!("DELETE FROM {table} WHERE hook = ?1"), params![old])?,
                    }
                }
            }
            for hook in &hooks {
                if known.iter().all(|(key, _)| *key != hook.key) {
                    // The old target's failure says nothing of the new one.
                    sql.run(
                        "UPDATE spool_hook SET failing_since = NULL, error = NULL WHERE hook = ?1",
                        params![hook.key],
                    )?;
                }
                sql.run(
                    "INSERT INTO spool_hook (hook, number, name) VALUES (?1, ?2, ?3)
                     ON CONFLICT (hook) DO UPDATE SET number = ?2, name = ?3",
                    params![hook.key, hook.number, hook.name()],
                )?;
            }
            // A command may have gone by a config that no relay has had.
            sql.run("DELETE FROM spool_event WHERE hook NOT IN (SELECT hook FROM spool_hook)", &[])
        })
        .await
    }

    pub async fn hook_states(&self) -> Result<Vec<HookState>> {
        let query = "SELECT hook, name, failing_since, error, CASE WHEN dropped_at > ?1 THEN dropped ELSE 0 END, alert
            FROM spool_hook ORDER BY number";
        let read = |row: &mut Fields<'_>| {
            Ok(HookState {
                key: row.get()?,
                name: row.get()?,
                failing_since: row.get()?,
                error: row.get()?,
                dropped: row.get()?,
                alert: row.get()?,
            })
        };
        let since = self.clock.now() - DROPS_TOLD_FOR;
        self.read(move |sql| sql.all(query, params![since], read)).await
    }

    #[cfg(test)]
    pub async fn run_for_test(&self, statement: &str) -> Result<()> {
        let statement = statement.to_owned();
        self.write(move |sql| sql.run(&statement, &[])).await
    }

    #[cfg(test)]
    pub async fn is_any_event_owed(&self) -> Result<bool> {
        Ok(self.read(|sql| sql.value::<i64>("SELECT 1 FROM spool_event LIMIT 1", &[])).await?.is_some())
    }

    /// The longest due first.
    pub async fn due_events(&self, hook: &Name, which: DueEvents, limit: u32) -> Result<Vec<OwedEvent>> {
        let (from, most_failures) = match which {
            DueEvents::All => (Timestamp::MIN, u64::MAX),
            DueEvents::UntriedFrom(from) => (from, 0),
        };
        let query = "SELECT due_at, seq, id, made_at, failures, body FROM spool_event
            WHERE hook = ?1 AND due_at BETWEEN ?4 AND ?2 AND failures <= ?5 ORDER BY due_at, seq LIMIT ?3";
        let read = |row: &mut Fields<'_>| {
            Ok(OwedEvent {
                due_at: row.get()?,
                seq: row.get()?,
                id: row.get()?,
                made_at: row.get()?,
                failures: row.get()?,
                body: row.get()?,
            })
        };
        let hook = hook.clone();
        let now = self.clock.now();
        self.read(move |sql| sql.all(query, params![hook, now, limit, from, most_failures], read)).await
    }

    /// Each event comes with its wait before the next try, or with `None` if it was sent.
    pub async fn settle_events(&self, hook: &Name, tried: Vec<(OwedEvent, Option<Duration>)>) -> Result<()> {
        const THIS: &str = "hook = ?1 AND due_at = ?2 AND seq = ?3";
        let hook = hook.clone();
        let now = self.clock.now();
        self.write(move |sql| {
            for (OwedEvent { due_at, seq, made_at, id, body, .. }, wait) in &tried {
                if let Some(wait) = *wait
                    && now.since(*made_at) < MAX_AGE
                {
                    let update = format!("UPDATE spool_event SET due_at = ?4, failures = failures + 1 WHERE {THIS}");
                    sql.run(&update, params![hook, due_at, seq, now + wait])?;
                    continue;
                }
                sql.run(&format!("DELETE FROM spool_event WHERE {THIS}"), params![hook, due_at, seq])?;
                if wait.is_some() {
                    count_dropped(sql, &hook, 1, now)?;
                } else if body.starts_with(FAILED_EVENT) {
                    untold::note_hook_told(sql, id)?;
                }
            }
            Ok(())
        })
        .await
    }

    /// `None` if it works.
    pub async fn note_hook_error(&self, hook: &Name, error: Option<String>) -> Result<()> {
        let hook = hook.clone();
        let now = self.clock.now();
        self.write(move |sql| match &error {
            Some(error) => sql.run(
                "UPDATE spool_hook SET failing_since = coalesce(failing_since, ?2), error = ?3 WHERE hook = ?1",
                params![hook, now, error],
            ),
            None => sql.run("UPDATE spool_hook SET failing_since = NULL, error = NULL WHERE hook = ?1", params![hook]),
        })
        .await
    }

    pub async fn note_alert(&self, hook: &Name, alert: Option<String>) -> Result<()> {
        let hook = hook.clone();
        let update = "UPDATE spool_hook SET alert = ?2, is_alerted = ?3 WHERE hook = ?1";
        self.write(move |sql| sql.run(update, params![hook, alert, alert.is_some()])).await
    }

    /// Drops the oldest events beyond `most`, and gives how many.
    pub async fn trim_outbox(&self, hook: &Name, most: u32) -> Result<u64> {
        let query =
            "SELECT due_at, seq FROM spool_event WHERE hook = ?1 ORDER BY due_at DESC, seq DESC LIMIT 1 OFFSET ?2";
        let key = hook.clone();
        let hook = hook.clone();
        let now = self.clock.now();
        let read = |row: &mut Fields<'_>| Ok((row.get::<Timestamp>()?, row.get::<Token>()?));
        let Some((due_at, seq)) = self.read(move |sql| sql.first(query, params![key, most], read)).await? else {
            return Ok(0);
        };
        self.write(move |sql| {
            let delete = "DELETE FROM spool_event WHERE hook = ?1 AND (due_at, seq) <= (?2, ?3)";
            let dropped = sql.change(delete, params![hook, due_at, seq])?;
            count_dropped(sql, &hook, dropped, now).map(|()| dropped)
        })
        .await
    }
}

fn count_dropped(sql: &mut dyn Sql, hook: &Name, count: u64, now: Timestamp) -> Result<()> {
    sql.run(
        "UPDATE spool_hook SET dropped = ?2 + CASE WHEN dropped_at > ?4 THEN dropped ELSE 0 END, dropped_at = ?3
         WHERE hook = ?1",
        params![hook, count, now, now - DROPS_TOLD_FOR],
    )
}
