//! Whether each processor gets mail through, as far as its destinations' failure timers do not show it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clock::{Timestamp, as_millis};
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};
use crate::repository::backend::transaction::Transaction;
use crate::retry::{Fault, Name};

#[derive(Clone, Debug)]
pub struct ProcessorState {
    /// When it last delivered a client's mail, to within a second.
    pub delivered_at: Timestamp,
    /// When it last delivered a bounce, or had a successful try without mail.
    pub worked_at: Timestamp,
    /// When it last finished an attempt, or had a reason to finish none.
    pub progress_at: Timestamp,
    /// Whether it has ever finished an attempt.
    pub is_tried: bool,
    pub refusal_run: Option<Arc<RefusalRun>>,
    pub rate_until: Option<Timestamp>,
    pub trouble: Option<GatewayTrouble>,
}

impl ProcessorState {
    /// Mail stands still once it has been due for this long, with no progress meanwhile. The views have the same figure.
    pub const STANDSTILL: Duration = Duration::from_mins(1);

    pub fn last_success_at(&self) -> Timestamp {
        self.delivered_at.max(self.worked_at)
    }
}

/// A gateway is silent, refuses everything, or has mail that stands still.
#[derive(Clone, Debug)]
pub struct GatewayTrouble {
    pub fault: Fault,
    pub since: Timestamp,
    pub error: String,
}

/// The last few messages were all refused or deferred.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefusalRun {
    /// When the first of them was.
    #[serde(with = "as_millis")]
    pub since: Timestamp,
    /// The rest is about the last of them.
    pub reply: String,
    pub is_deferral: bool,
    pub sender: String,
    pub recipient: String,
}

impl RefusalRun {
    pub const LENGTH: usize = 5;
}

/// What a finished attempt says of its processor.
#[derive(Clone, Debug, PartialEq)]
pub enum ProcessorChange {
    Delivered,
    DeliveredBounce,
    Refusing(Box<RefusalRun>),
    Finished,
}

impl Transaction<'_> {
    pub fn store_processor_change(&mut self, processor: &Name, change: &ProcessorChange, now: Timestamp) -> Result<()> {
        let update =
            |more: &str| format!("UPDATE spool_processor SET progress_at = ?2, is_tried = 1{more} WHERE name = ?1");
        match change {
            ProcessorChange::Delivered => self
                .sql
                .run(&update(", delivered_at = ?2, streak = NULL, silent_since = NULL"), params![processor, now]),
            ProcessorChange::DeliveredBounce => self.sql.run(&update(", worked_at = ?2"), params![processor, now]),
            // Another relay may have got mail through meanwhile.
            ProcessorChange::Refusing(run) => self.sql.run(
                &update(", streak = CASE WHEN delivered_at <= ?4 THEN ?3 ELSE streak END"),
                params![processor, now, serde_json::to_string(run).ok(), run.since],
            ),
            ProcessorChange::Finished => self.sql.run(&update(""), params![processor, now]),
        }
    }

    /// The processor's mail was kept back on purpose until now, so it has not been standing still.
    pub fn excuse_processor(&mut self, processor: &Name, now: Timestamp) -> Result<()> {
        excuse(self.sql, processor, now)
    }
}

impl Repository {
    /// The processor's mail does not stand still before a minute after `at`.
    pub async fn excuse_processor(&self, processor: Name, at: Timestamp) -> Result<()> {
        self.write(move |sql| excuse(sql, &processor, at)).await
    }

    /// For a relay that starts, since the minute of a standstill counts from then at the earliest.
    pub async fn excuse_all_processors(&self) -> Result<()> {
        let now = self.clock.now();
        self.write(move |sql| sql.run("UPDATE spool_processor SET progress_at = ?1, silent_since = NULL", params![now]))
            .await
    }

    /// Notes since when a gateway has been silent, unless it has delivered since. `None` ends the silence.
    pub async fn note_silence(&self, processor: Name, since: Option<Timestamp>) -> Result<()> {
        let update =
            "UPDATE spool_processor SET silent_since = CASE WHEN delivered_at <= ?2 THEN ?2 END WHERE name = ?1";
        self.write(move |sql| sql.run(update, params![processor, since])).await
    }

    /// Gives each gateway that the operator has asked to be tried, to one relay only.
    pub async fn take_asked_tries(&self) -> Result<Vec<Name>> {
        let any = "SELECT 1 FROM spool_processor WHERE is_try_asked = 1 LIMIT 1";
        if self.read(|sql| sql.value::<i64>(any, &[])).await?.is_none() {
            return Ok(Vec::new());
        }
        let take = "UPDATE spool_processor SET is_try_asked = 0 WHERE is_try_asked = 1 RETURNING name";
        self.write(|sql| sql.all(take, &[], |row| row.get())).await
    }

    pub async fn processor_states(&self) -> Result<HashMap<Name, ProcessorState>> {
        self.read(processor_states).await
    }
}

pub fn excuse(sql: &mut dyn Sql, processor: &Name, at: Timestamp) -> Result<()> {
    sql.run("UPDATE spool_processor SET progress_at = ?2 WHERE name = ?1 AND progress_at < ?2", params![processor, at])
}

pub fn forget(sql: &mut dyn Sql, processor: &Name) -> Result<()> {
    sql.run("UPDATE spool_processor SET streak = NULL WHERE name = ?1 AND streak IS NOT NULL", params![processor])
}

pub fn processor_states(sql: &mut dyn Sql) -> Result<HashMap<Name, ProcessorState>> {
    let query = "SELECT p.name, p.delivered_at, p.worked_at, p.progress_at, p.is_tried, p.streak, p.rate_until, g.fault, g.since, g.error
        FROM spool_processor p LEFT JOIN spool_gateway_troubles g ON g.processor = p.name";
    let read = |row: &mut Fields<'_>| {
        let name = row.get()?;
        let state = ProcessorState {
            delivered_at: row.get()?,
            worked_at: row.get()?,
            progress_at: row.get()?,
            is_tried: row.get()?,
            refusal_run: row.json()?,
            rate_until: row.get()?,
            trouble: match row.get()? {
                Some(fault) => Some(GatewayTrouble { fault, since: row.get()?, error: row.get()? }),
                None => None,
            },
        };
        Ok((name, state))
    };
    Ok(sql.all(query, &[], read)?.into_iter().collect())
}
