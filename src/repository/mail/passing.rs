//! Choosing the mail that goes to a failing destination: the probe, and mail that its pause does not hold.

use std::cmp::Reverse;

use crate::clock::Timestamp;
use crate::mail::{Address, Priority, QueueId};
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};
use crate::retry::{Deferral, Destination, Names, RefusedMail};

/// How many recipients are looked at in one go.
const BATCH: u32 = 1000;
const PROBE_BATCH: u32 = 100;

/// A place in a destination's queue.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub due_at: Timestamp,
    id: QueueId,
    ordinal: u32,
}

impl Position {
    /// Before all mail that is due at `due_at`.
    pub fn at(due_at: Timestamp) -> Self {
        Self { due_at, id: QueueId::stored(""), ordinal: 0 }
    }
}

pub struct Search {
    /// The likeliest to get through come first.
    pub found: Vec<QueueId>,
    /// Where to go on. The pause holds all mail before it.
    pub resume_at: Option<Position>,
}

struct Candidate {
    position: Position,
    deferral: Option<Deferral>,
    priority: Option<Priority>,
    names: Names,
}

impl Candidate {
    fn was_refused(&self) -> bool {
        matches!(self.deferral, Some(Deferral::Refused | Deferral::Message))
    }
}

/// The longest-due message that has not been refused, if there is one near the front.
pub fn find_probe(sql: &mut dyn Sql, at: &Destination, exclusion: &str, now: Timestamp) -> Result<Option<QueueId>> {
    let mut due = candidates(sql, at, &Position::at(Timestamp::MIN), exclusion, PROBE_BATCH)?;
    due.retain(|candidate| candidate.position.due_at <= now);
    let chosen = due.iter().find(|candidate| !candidate.was_refused()).or(due.first());
    Ok(chosen.map(|candidate| candidate.position.id.clone()))
}

/// Looks at one batch, so that the queue is read once for each list of refused mail.
pub fn find_passing(
    sql: &mut dyn Sql,
    at: &Destination,
    refused: &RefusedMail,
    from: &Position,
    exclusion: &str,
    now: Timestamp,
) -> Result<Search> {
    let batch = candidates(sql, at, from, exclusion, BATCH)?;
    let is_due = |candidate: &&Candidate| candidate.position.due_at <= now;
    let may_pass = |candidate: &&Candidate| match candidate.deferral {
        Some(Deferral::Refused) => !refused.holds_refused(&candidate.names),
        _ => !refused.holds(&candidate.names),
    };
    let mut passing: Vec<&Candidate> = batch.iter().filter(is_due).filter(may_pass).collect();

    let first_passing = passing.first().map(|candidate| &candidate.position);
    let first_not_due = batch.iter().find(|candidate| !is_due(candidate)).map(|candidate| &candidate.position);
    let end_of_batch = batch
        .get(BATCH as usize - 1)
        .map(|last| Position { ordinal: last.position.ordinal + 1, ..last.position.clone() });
    let resume_at = first_passing.or(first_not_due).cloned().or(end_of_batch);
    passing.sort_by_cached_key(|candidate| {
        (candidate.priority != Some(Priority::High), Reverse(refused.new_names(&candidate.names)))
    });
    Ok(Search { found: passing.into_iter().map(|candidate| candidate.position.id.clone()).collect(), resume_at })
}

fn candidates(
    sql: &mut dyn Sql,
    at: &Destination,
    from: &Position,
    exclusion: &str,
    limit: u32,
) -> Result<Vec<Candidate>> {
    let query = &format!(
        "SELECT r.due_at, r.id, r.ordinal, r.deferral, r.priority, m.sender, m.author, r.address
                 FROM (SELECT due_at, id, ordinal, deferral, priority, address
                       FROM spool_recipient INDEXED BY spool_by_due
                       WHERE state = 'waiting' AND processor = ?1 AND domain = ?2
                           AND (due_at, id) >= (?3, ?4) AND NOT (due_at = ?3 AND id = ?4 AND ordinal < ?5){exclusion}
                       ORDER BY due_at, id LIMIT ?6) AS r
                 JOIN spool_message m ON m.id = r.id ORDER BY 1, 2, 3"
    );
    let read = |row: &mut Fields<'_>| {
        let position = Position { due_at: row.get()?, id: row.get()?, ordinal: row.get()? };
        let deferral = row.get()?;
        let priority = row.get()?;
        let sender: String = row.get()?;
        let author: Option<String> = row.get()?;
        let names = Names::new(&sender, author.as_deref(), &Address::stored(row.get()?));
        Ok(Candidate { position, deferral, priority, names })
    };
    sql.all(query, params![at.processor, at.domain, from.due_at, from.id, from.ordinal, limit], read)
}
