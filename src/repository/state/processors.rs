//! Whether each processor gets mail through, as far as its destinations' failure timers do not show it.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::clock::{Timestamp, as_millis};
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};
use crate::repository::backend::transaction::Transaction;
use crate::retry::Name;

#[derive(Clone, Debug)]
pub struct ProcessorState {
    pub delivered_at: Timestamp,
    pub refusal_run: Option<Arc<RefusalRun>>,
    pub rate_until: Option<Timestamp>,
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

#[derive(Clone, Debug, PartialEq)]
pub enum ProcessorChange {
    Delivered,
    Refusing(Box<RefusalRun>),
}

impl Transaction<'_> {
    pub fn store_processor_change(&mut self, processor: &Name, change: &ProcessorChange, now: Timestamp) -> Result<()> {
        match change {
            ProcessorChange::Delivered => self.sql.run(
                "UPDATE spool_processor SET delivered_at = ?2, streak = NULL WHERE name = ?1",
                params![processor, now],
            ),
            // Another relay may have got mail through meanwhile.
            ProcessorChange::Refusing(run) => self.sql.run(
                "UPDATE spool_processor SET streak = ?2 WHERE name = ?1 AND delivered_at <= ?3",
                params![processor, serde_json::to_string(run).ok(), run.since],
            ),
        }
    }
}

pub fn forget(sql: &mut dyn Sql, processor: &Name) -> Result<()> {
    sql.run("UPDATE spool_processor SET streak = NULL WHERE name = ?1 AND streak IS NOT NULL", params![processor])
}

pub fn processor_states(sql: &mut dyn Sql) -> Result<HashMap<Name, ProcessorState>> {
    let read = |row: &mut Fields<'_>| {
        Ok((row.get()?, ProcessorState { delivered_at: row.get()?, refusal_run: row.json()?, rate_until: row.get()? }))
    };
    Ok(sql.all("SELECT name, delivered_at, streak, rate_until FROM spool_processor", &[], read)?.into_iter().collect())
}
