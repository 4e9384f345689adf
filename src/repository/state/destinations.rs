//! The state of each destination, and what the repository keeps of the config.

use std::collections::BTreeSet;

use serde::Serialize;

use super::processors;
use super::unknown_replies;
use crate::clock::Timestamp;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};
use crate::repository::backend::transaction::Transaction;
use crate::repository::mail::recipients;
use crate::repository::mail::rows::{Delivery, destination};
use crate::retry::{Destination, FailureTimer, Health, Name};

pub const STATE: &str = "paused, version, symptom, failures, failing_since, next_probe_at, last_error, refused_mail";

#[derive(Debug, Default)]
pub struct StoredDestination {
    pub is_paused: bool,
    pub health: Health,
    /// Only `changes` fills this in.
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
                DestinationChange::Pause => set_paused(sql, at, true).map(drop),
                DestinationChange::Resume if set_paused(sql, at, false)? => processors::excuse(sql, &at.processor, now),
                DestinationChange::Resume => Ok(()),
                DestinationChange::Retry => {
                    if at.is_gateway() {
                        sql.run("UPDATE spool_processor SET is_try_asked = 1 WHERE name = ?1", params![at.processor])?;
                    }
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
            sql.run("DELETE FROM spool_turn", &[])?;
            processors.iter().try_for_each(|facts| {
                sql.run(
                    "INSERT INTO spool_processor AS p (name, gateway, signature, progress_at) VALUES (?1, ?2, ?3, ?4)
                     ON CONFLICT (name) DO UPDATE SET gateway = ?2, signature = ?3, rate_until = NULL,
                         progress_at = CASE WHEN p.rate_until > p.progress_at THEN ?4 ELSE p.progress_at END",
                    params![facts.name, facts.gateway, facts.signature, now],
                )
            })
        })
        .await
    }

    /// Ends a gateway's failure timer, after a try without mail has worked.
    pub async fn note_gateway_works(&self, at: Destination) -> Result<()> {
        let now = self.clock.now();
        self.write_and_announce(move |sql| {
            sql.run("UPDATE spool_processor SET worked_at = ?2 WHERE name = ?1", params![at.processor, now])?;
            let mut health = read_state(sql, &at)?.health;
            health.recover(now);
            write_health(sql, &at, &health, now)
        })
        .await
    }

    /// Notes why a try without mail has failed. The timer runs on as it was.
    pub async fn note_gateway_error(&self, at: Destination, error: String) -> Result<()> {
        let update =
            "UPDATE spool_destination SET last_error = ?3 WHERE processor = ?1 AND domain = ?2 AND fault IS NOT NULL";
        self.write(move |sql| sql.run(update, params![at.processor, at.domain, error])).await
    }

    /// How many recipients of a delivery may still be sent: claimed, not held, and not at a paused destination.
    pub async fn count_sendable(&self, delivery: &Delivery) -> Result<u64> {
        let id = delivery.message.id.clone();
        let at = delivery.destination.clone();
        let token = delivery.claim.token;
        self.read(move |sql| {
            if is_paused(sql, &at)? {
                return Ok(0);
            }
            let query = "SELECT count(*) FROM spool_recipient WHERE id = ?1
                AND CASE WHEN claim = ?2 AND processor = ?3 AND domain = ?4 THEN hold IS NULL END";
            Ok(sql.value(query, params![id, token, at.processor, at.domain])?.unwrap_or(0))
        })
        .await
    }

    /// Those that a relay has had in force.
    pub async fn processors(&self) -> Result<Vec<ProcessorFacts>> {
        self.read(processors).await
    }
}

impl Transaction<'_> {
    /// Reads a destination's health, and keeps other relays from changing it until the commit.
    pub fn lock_health(&mut self, at: &Destination) -> Result<Health> {
        Ok(read_state(self.sql, at)?.health)
    }

    /// Does nothing if the stored health is newer.
    pub fn store_health(&mut self, at: &Destination, health: &Health, now: Timestamp) -> Result<()> {
        write_health(self.sql, at, health, now)
    }

    pub fn is_paused(&mut self, at: &Destination) -> Result<bool> {
        is_paused(self.sql, at)
    }

    pub fn make_probe_due(&mut self, at: &Destination, now: Timestamp) -> Result<()> {
        end_pause(self.sql, at, now)
    }

    pub fn mark_changed(&mut self, destinations: &[Destination], now: Timestamp) -> Result<()> {
        mark_changed(self.sql, destinations, now)
    }

    /// Tells the other relays of a cluster which message is the destination's probe.
    pub fn store_probe(&mut self, Delivery { message, destination: at, .. }: &Delivery) -> Result<()> {
        let update = "UPDATE spool_destination SET probe_id = ?3 WHERE processor = ?1 AND domain = ?2";
        self.sql.run(update, params![at.processor, at.domain, message.id])
    }

    /// Whether the message that `store_probe` named is still being sent.
    pub fn is_being_probed(&mut self, at: &Destination) -> Result<bool> {
        let query = "SELECT 1 FROM spool_recipient
            WHERE id = (SELECT probe_id FROM spool_destination WHERE processor = ?1 AND domain = ?2)
                AND CASE WHEN processor = ?1 AND domain = ?2 THEN state = 'sending' END LIMIT 1";
        Ok(self.sql.value::<i64>(query, params![at.processor, at.domain])?.is_some())
    }
}

pub fn processors(sql: &mut dyn Sql) -> Result<Vec<ProcessorFacts>> {
    sql.all("SELECT name, gateway, signature FROM spool_processor", &[], |row| {
        Ok(ProcessorFacts { name: row.get()?, gateway: row.get()?, signature: row.get()? })
    })
}

pub fn state(row: &mut Fields<'_>) -> Result<StoredDestination> {
    let is_paused = row.get()?;
    let version = row.get()?;
    let timer = match row.get()? {
        Some(symptom) => Some(FailureTimer {
            symptom,
            failures: row.get()?,
            since: row.get()?,
            next_probe_at: row.get()?,
            last_error: row.get()?,
            refused_mail: row.json()?,
        }),
        None => None,
    };
    Ok(StoredDestination { is_paused, health: Health { timer, version }, next_due: None })
}

fn to_json(value: Option<&impl Serialize>) -> Option<String> {
    serde_json::to_string(value?).ok()
}

/// Whether the operator has paused this destination, or its processor as a whole.
fn is_paused(sql: &mut dyn Sql, at: &Destination) -> Result<bool> {
    let query = "SELECT 1 FROM spool_destination WHERE processor = ?1 AND domain IN (?2, '') AND paused = 1 LIMIT 1";
    Ok(sql.value::<i64>(query, params![at.processor, at.domain])?.is_some())
}

/// False if nothing changed.
fn set_paused(sql: &mut dyn Sql, at: &Destination, is_paused: bool) -> Result<bool> {
    let update = "UPDATE spool_destination SET paused = ?3 WHERE processor = ?1 AND domain = ?2 AND paused <> ?3";
    Ok(sql.change(update, params![at.processor, at.domain, is_paused])? > 0)
}

/// Locks the row, if there is one.
fn read_state(sql: &mut dyn Sql, at: &Destination) -> Result<StoredDestination> {
    let lock = sql.dialect().for_update();
    let query = format!("SELECT {STATE} FROM spool_destination WHERE processor = ?1 AND domain = ?2 {lock}");
    Ok(sql.first(&query, params![at.processor, at.domain], state)?.unwrap_or_default())
}

fn write_health(sql: &mut dyn Sql, at: &Destination, health: &Health, now: Timestamp) -> Result<()> {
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
    let blamed_on_it = "spool_recipient r INDEXED BY spool_by_blame
        WHERE deferral IN ('destination', 'refused') AND processor = ?1 AND domain = ?2 AND due_at > ?3";
    for (id, row) in recipients::lock_all(sql, blamed_on_it, params![at.processor, at.domain, now])? {
        if let Some(freed) = row.freed(now) {
            recipients::update(sql, &id, &row, &freed)?;
        }
    }
    Ok(())
}

/// Lets the next probe go at once. If it is refused, the list of refused mail begins anew, so every sender gets a try.
fn end_pause(sql: &mut dyn Sql, at: &Destination, now: Timestamp) -> Result<()> {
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
        processors::excuse(sql, processor, now)?;
        write_health(sql, &at, &health, now)?;
    }
    retry_refused_mail(sql, processor, now)
}

fn retry_refused_mail(sql: &mut dyn Sql, processor: &Name, now: Timestamp) -> Result<()> {
    let has_kept_mail = unknown_replies::follow(sql, processor, now)?;
    // Kept mail is about to show whether the refusals go on. With none, nothing would.
    if has_kept_mail { Ok(()) } else { processors::forget(sql, processor) }
}

/// Has every relay look at these destinations again.
pub fn mark_changed<'a>(
    sql: &mut dyn Sql,
    destinations: impl IntoIterator<Item = &'a Destination>,
    now: Timestamp,
) -> Result<()> {
    let destinations: BTreeSet<&Destination> = destinations.into_iter().collect();
    for at in &destinations {
        sql.run(
            "INSERT INTO spool_destination (processor, domain, changed_at) VALUES (?1, ?2, ?3)
             ON CONFLICT (processor, domain) DO UPDATE SET changed_at = ?3",
            params![at.processor, at.domain, now],
        )?;
    }
    if destinations.is_empty() { Ok(()) } else { sql.announce() }
}
