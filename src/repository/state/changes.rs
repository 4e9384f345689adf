//! Telling a scheduler what others have done to the queue, at a cost in proportion to that.

use std::collections::BTreeMap;
use std::time::Duration;

use super::destinations::{STATE, StoredDestination, state};
use super::unknown_replies::{self, AllUnknownReplies};
use crate::clock::{Timestamp, earliest};
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};
use crate::repository::mail::rows::destination;
use crate::retry::Destination;

/// A change is dated before its commit, so each look goes back further than to the last look.
const SLOW_COMMIT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Everything,
    Since(Timestamp),
}

#[derive(Debug, Default)]
pub struct QueueChanges {
    pub destinations: BTreeMap<Destination, StoredDestination>,
    /// A destination that is not listed has neither mail nor a fault.
    pub is_complete: bool,
    /// In a cluster: where mail has lately fallen due that no relay has got round to.
    pub fallen_due: Vec<(Destination, Timestamp)>,
    pub next_alarm: Option<Timestamp>,
    pub unknown_replies: AllUnknownReplies,
}

impl QueueChanges {
    /// Whether it tells of this destination, or of its processor as a whole.
    pub fn concerns(&self, at: &Destination) -> bool {
        self.is_complete || self.destinations.contains_key(at) || self.destinations.contains_key(&at.whole_processor())
    }
}

impl Repository {
    pub async fn changes(&self, scope: Scope) -> Result<QueueChanges> {
        let now = self.clock.now();
        let is_shared = self.is_shared();
        let exclusion = self.damage.exclusion();
        self.read(move |sql| {
            let mut changes = QueueChanges {
                next_alarm: next_alarm(sql, &exclusion)?,
                unknown_replies: unknown_replies::read_all(sql)?,
                ..QueueChanges::default()
            };
            match scope {
                Scope::Everything => {
                    changes.destinations = changed_since(sql, Timestamp::MIN)?;
                    add_all_with_mail(sql, &mut changes.destinations)?;
                    changes.is_complete = true;
                }
                Scope::Since(last) => {
                    changes.destinations = changed_since(sql, last - SLOW_COMMIT)?;
                    if is_shared {
                        changes.fallen_due = fallen_due(sql, last - SLOW_COMMIT, now)?;
                    }
                }
            }
            Ok(changes)
        })
        .await
    }

    pub async fn next_alarm(&self) -> Result<Option<Timestamp>> {
        let exclusion = self.damage.exclusion();
        self.read(move |sql| next_alarm(sql, &exclusion)).await
    }
}

fn changed_since(sql: &mut dyn Sql, since: Timestamp) -> Result<BTreeMap<Destination, StoredDestination>> {
    let query = format!(
        "SELECT processor, domain,
                (SELECT due_at FROM spool_recipient r INDEXED BY spool_by_due
                 WHERE state = 'waiting' AND r.processor = d.processor AND r.domain = d.domain ORDER BY due_at LIMIT 1),
                {STATE}
         FROM spool_destination d INDEXED BY spool_destination_by_change WHERE changed_at >= ?1"
    );
    let read =
        |row: &mut Fields<'_>| Ok((destination(row)?, StoredDestination { next_due: row.get()?, ..state(row)? }));
    Ok(sql.all(&query, params![since], read)?.into_iter().collect())
}

/// Goes through the index in pages, and hops from the end of each past the rest of that destination's mail.
fn add_all_with_mail(sql: &mut dyn Sql, found: &mut BTreeMap<Destination, StoredDestination>) -> Result<()> {
    let page = "SELECT processor, domain, due_at FROM spool_recipient INDEXED BY spool_by_due
                WHERE state = 'waiting' AND (processor, domain, due_at) > (?1, ?2, ?3)
                ORDER BY processor, domain, due_at LIMIT 50";
    let read = |row: &mut Fields<'_>| Ok((destination(row)?, row.get::<Timestamp>()?));
    let mut last = Destination::default();
    loop {
        let rows = sql.all(page, params![last.processor, last.domain, i64::MAX], read)?;
        let Some((end, _)) = rows.last() else { return Ok(()) };
        last = end.clone();
        for (at, due) in rows {
            found.entry(at).or_default().next_due.get_or_insert(due);
        }
    }
}

/// `due_at > 0` admits an index that only PostgreSQL has, and that no other query must be planned on.
/// The limit is for a flood, whose destinations are soon all seen.
fn fallen_due(sql: &mut dyn Sql, since: Timestamp, now: Timestamp) -> Result<Vec<(Destination, Timestamp)>> {
    let query = "SELECT processor, domain, min(due_at)
                 FROM (SELECT processor, domain, due_at FROM spool_recipient
                       WHERE state = 'waiting' AND due_at > 0 AND due_at BETWEEN ?1 AND ?2
                       ORDER BY due_at DESC LIMIT 5000) AS due
                 GROUP BY 1, 2";
    sql.all(query, params![since, now], |row| Ok((destination(row)?, row.get()?)))
}

fn next_alarm(sql: &mut dyn Sql, exclusion: &str) -> Result<Option<Timestamp>> {
    let query = format!(
        "SELECT alarm_at FROM spool_recipient INDEXED BY spool_by_alarm
         WHERE state = 'waiting' AND alarm_at IS NOT NULL{exclusion} ORDER BY alarm_at LIMIT 1"
    );
    let of_mail = earliest(sql.value(&query, &[])?, crate::repository::mail::notices::next_due(sql)?);
    Ok(earliest(of_mail, unknown_replies::next_wake(sql)?))
}
