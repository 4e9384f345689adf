//! The state of each destination, and what the repository keeps of the config.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::changes::mark_changed;
use super::processors;
use super::unknown_replies;
use crate::clock::Timestamp;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};
use crate::repository::mail::rows::{self, destination};
use crate::retry::{Destination, FailureTimer, Health, Name};

pub const STATE: &str = "paused, version, symptom, failures, failing_since, next_probe_at, last_error, refused_mail";

#[derive(Debug, Default)]
pub struct DestinationState {
    pub is_paused: bool,
    pub health: Health,
    /// Only a survey fills this in.
    pub next_due: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DestinationChange {
    Pause,
    Resume,
    Retry,
}

#[derive(Debug)]
pub struct ProcessorFacts {
    pub name: Name,
    pub gateway: Option<String>,
    pub signature: String,
}

impl Repository {
    pub async fn change_destinations(&self, change: DestinationChange, all: Vec<Destination>) -> Result<()> {
        let now = self.clock.now();
        self.write_and_announce(move |sql| {
            mark_changed(sql, &all, now)?;
            all.iter().try_for_each(|at| match change {
                DestinationChange::Pause | DestinationChange::Resume => sql.run(
                    "UPDATE spool_destination SET paused = ?3 WHERE processor = ?1 AND domain = ?2",
                    params![at.processor, at.domain, change == DestinationChange::Pause],
                ),
                DestinationChange::Retry => {
                    end_pause(sql, at, now)?;
                    retry_refused_mail(sql, &at.processor, now)?;
                    free_backlog(sql, at, now)
                }
            })
        })
        .await
    }

    /// Notes the processors in force. One that has changed gets a clean slate, so that a
    /// corrected host or password need not wait out the old timer.
    pub async fn register(&self, processors: Vec<ProcessorFacts>) -> Result<()> {
        let now = self.clock.now();
        self.write_and_announce(move |sql| {
            let known: Vec<(Name, String)> =
                sql.all("SELECT name, signature FROM spool_processor", &[], |row| Ok((row.get()?, row.get()?)))?;
            for (name, signature) in known {
                if !processors.iter().any(|facts| facts.name == name && facts.signature == signature) {
                    forgive(sql, &name, now)?;
                }
            }
            // The rates may be others now. Each is counted afresh when it is next asked.
            sql.run("DELETE FROM spool_rate", &[])?;
            processors.iter().try_for_each(|facts| {
                sql.run(
                    "INSERT INTO spool_processor (name, gateway, signature) VALUES (?1, ?2, ?3)
                     ON CONFLICT (name) DO UPDATE SET gateway = ?2, signature = ?3, rate_until = NULL",
                    params![facts.name, facts.gateway, facts.signature],
                )
            })
        })
        .await
    }

    /// Those that a relay has had in force.
    pub async fn processors(&self) -> Result<Vec<ProcessorFacts>> {
        self.read(processors).await
    }

    pub async fn setting(&self, name: &'static str) -> Result<Option<String>> {
        self.read(move |sql| sql.value("SELECT value FROM spool_setting WHERE name = ?1", params![name])).await
    }

    pub async fn set(&self, name: &'static str, value: String) -> Result<()> {
        self.write(move |sql| set(sql, name, &value)).await
    }
}

pub fn processors(sql: &mut dyn Sql) -> Result<Vec<ProcessorFacts>> {
    sql.all("SELECT name, gateway, signature FROM spool_processor", &[], |row| {
        Ok(ProcessorFacts { name: row.get()?, gateway: row.get()?, signature: row.get()? })
    })
}

pub fn set(sql: &mut dyn Sql, name: &str, value: &str) -> Result<()> {
    sql.run(
        "INSERT INTO spool_setting AS s (name, value) VALUES (?1, ?2)
         ON CONFLICT (name) DO UPDATE SET value = ?2 WHERE s.value <> ?2",
        params![name, value],
    )
}

pub fn state(row: &mut Fields<'_>) -> Result<DestinationState> {
    let is_paused = row.get()?;
    let version = row.get()?;
    let timer = match row.get()? {
        Some(symptom) => Some(FailureTimer {
            symptom,
            failures: row.get()?,
            since: row.get()?,
            next_probe_at: row.get()?,
            last_error: row.get()?,
            refused_mail: from_json(row.get()?),
        }),
        None => None,
    };
    Ok(DestinationState { is_paused, health: Health { timer, version }, next_due: None })
}

/// What cannot be read is forgotten, which costs only a few more tries.
pub fn from_json<T: DeserializeOwned>(text: Option<String>) -> Option<Arc<T>> {
    serde_json::from_str(&text?).ok()
}

fn to_json(value: Option<&impl Serialize>) -> Option<String> {
    serde_json::to_string(value?).ok()
}

/// Whether the operator has paused this destination, or its processor as a whole.
pub fn is_paused(sql: &mut dyn Sql, at: &Destination) -> Result<bool> {
    let query = "SELECT 1 FROM spool_destination WHERE processor = ?1 AND domain IN (?2, '') AND paused = 1 LIMIT 1";
    Ok(sql.value::<i64>(query, params![at.processor, at.domain])?.is_some())
}

/// Locks the row, if there is one.
pub fn read_state(sql: &mut dyn Sql, at: &Destination) -> Result<DestinationState> {
    let query =
        format!("SELECT {STATE} FROM spool_destination WHERE processor = ?1 AND domain = ?2 /*pg FOR UPDATE */");
    Ok(sql.first(&query, params![at.processor, at.domain], state)?.unwrap_or_default())
}

pub fn write_health(sql: &mut dyn Sql, at: &Destination, health: &Health, now: Timestamp) -> Result<()> {
    let timer = health.timer.as_ref();
    sql.run(
        "INSERT INTO spool_destination AS d
             (processor, domain, version, fault, symptom, failures, failing_since, next_probe_at, last_error,
              refused_mail, refusals, is_partial, changed_at)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13) ON CONFLICT (processor, domain) DO UPDATE
         SET version = ?3, fault = ?4, symptom = ?5, failures = ?6, failing_since = ?7, next_probe_at = ?8, last_error = ?9,
             refused_mail = ?10, refusals = ?11, is_partial = ?12, changed_at = ?13
         WHERE d.version < ?3",
        params![
            at.processor,
            at.domain,
            health.version,
            timer.map(|timer| timer.symptom.fault()),
            timer.map(|timer| timer.symptom),
            timer.map_or(0, |timer| timer.failures),
            timer.map(|timer| timer.since),
            timer.map(|timer| timer.next_probe_at),
            timer.map(|timer| &timer.last_error),
            to_json(health.refused_mail()),
            health.refused_mail().map_or(0, |refused| refused.refusals_in_a_row),
            health.is_partly_paused(),
            now,
        ],
    )?;
    if timer.is_none() {
        free_backlog(sql, at, now)?;
    }
    sql.announce()
}

/// Makes due the mail whose last failure was the destination's fault.
fn free_backlog(sql: &mut dyn Sql, at: &Destination, now: Timestamp) -> Result<()> {
    let rest = "INDEXED BY spool_by_blame WHERE deferral IN ('destination', 'refused')
                AND processor = ?1 AND domain = ?2 AND due_at > ?3 /*pg FOR UPDATE */";
    for (id, row) in rows::all_queued(sql, rest, params![at.processor, at.domain, now])? {
        if let Some(freed) = row.freed(now) {
            rows::update_queued(sql, &id, &row, &freed)?;
        }
    }
    Ok(())
}

/// Lets the next probe go at once. If it is refused, the list of refused mail begins anew, so every sender gets a try.
pub fn end_pause(sql: &mut dyn Sql, at: &Destination, now: Timestamp) -> Result<()> {
    sql.run(
        "UPDATE spool_destination SET next_probe_at = ?3, refused_mail = NULL, version = version + 1
         WHERE processor = ?1 AND domain = ?2 AND next_probe_at > ?3",
        params![at.processor, at.domain, now],
    )
}

/// Ends the failure timers of a processor.
pub fn forgive(sql: &mut dyn Sql, processor: &Name, now: Timestamp) -> Result<()> {
    let query = "SELECT processor, domain FROM spool_destination WHERE processor = ?1 AND fault IS NOT NULL";
    for at in sql.all(query, params![processor], destination)? {
        let mut health = read_state(sql, &at)?.health;
        health.recover(now);
        write_health(sql, &at, &health, now)?;
    }
    retry_refused_mail(sql, processor, now)
}

fn retry_refused_mail(sql: &mut dyn Sql, processor: &Name, now: Timestamp) -> Result<()> {
    let has_kept_mail = unknown_replies::follow(sql, processor, now)?;
    // Kept mail is about to show whether the refusals go on. With none, nothing would.
    if has_kept_mail { Ok(()) } else { processors::forget(sql, processor) }
}
