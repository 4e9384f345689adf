//! Choosing the mail that tests a failing destination.

use super::error::Result;
use super::sql::{Fields, Sql, params};
use crate::clock::Timestamp;
use crate::mail::{Address, QueueId};
use crate::retry::{Deferral, Destination, Parties, Suspicion};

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

#[derive(Default)]
pub struct Search {
    pub found: Option<QueueId>,
    /// Where to go on. No mail before it can be a witness in this round.
    pub resume_at: Option<Position>,
}

struct Candidate {
    position: Position,
    deferral: Option<Deferral>,
    is_at_fault: bool,
    parties: Parties,
}

impl Candidate {
    fn was_refused(&self) -> bool {
        self.is_at_fault || self.deferral == Some(Deferral::Suspected)
    }
}

/// The longest-due message that has not been refused, if there is one near the front.
pub fn find_probe(sql: &mut dyn Sql, at: &Destination, exclusion: &str, now: Timestamp) -> Result<Option<QueueId>> {
    let mut due = candidates(sql, at, &Position::at(Timestamp::MIN), exclusion, PROBE_BATCH)?;
    due.retain(|candidate| candidate.position.due_at <= now);
    let chosen = due.iter().find(|candidate| !candidate.was_refused()).or(due.first());
    Ok(chosen.map(|candidate| candidate.position.id.clone()))
}

/// Looks at one batch, so that a whole round reads the queue once.
pub fn find_witness(
    sql: &mut dyn Sql,
    at: &Destination,
    suspicion: &Suspicion,
    from: &Position,
    exclusion: &str,
    now: Timestamp,
) -> Result<Search> {
    let batch = candidates(sql, at, from, exclusion, BATCH)?;
    let is_due = |candidate: &&Candidate| candidate.position.due_at <= now;
    let eligible = batch.iter().filter(is_due).filter(|candidate| !candidate.was_refused());
    let witnesses: Vec<(usize, &Position)> = eligible
        .filter_map(|one| Some((suspicion.worth_as_witness(&one.parties, one.deferral.is_some())?, &one.position)))
        .collect();
    let best = witnesses.iter().min_by_key(|(worth, _)| std::cmp::Reverse(*worth));

    let first_witness = witnesses.first().map(|(_, position)| *position);
    let first_not_due = batch.iter().find(|candidate| !is_due(candidate)).map(|candidate| &candidate.position);
    let end_of_batch = batch
        .get(BATCH as usize - 1)
        .map(|last| Position { ordinal: last.position.ordinal + 1, ..last.position.clone() });
    Ok(Search {
        found: best.map(|(_, position)| position.id.clone()),
        resume_at: first_witness.or(first_not_due).cloned().or(end_of_batch),
    })
}

fn candidates(
    sql: &mut dyn Sql,
    at: &Destination,
    from: &Position,
    exclusion: &str,
    limit: u32,
) -> Result<Vec<Candidate>> {
    let query = &format!(
        "SELECT r.due_at, r.id, r.ordinal, r.deferral, r.is_at_fault, m.sender, m.author, r.address
                 FROM (SELECT due_at, id, ordinal, deferral, is_at_fault, address
                       FROM spool_recipient INDEXED BY spool_by_due
                       WHERE state = 'waiting' AND processor = ?1 AND domain = ?2
                           AND (due_at, id) >= (?3, ?4) AND NOT (due_at = ?3 AND id = ?4 AND ordinal < ?5){exclusion}
                       ORDER BY due_at, id LIMIT ?6) AS r
                 JOIN spool_message m ON m.id = r.id ORDER BY 1, 2, 3"
    );
    let read = |row: &mut Fields<'_>| {
        let position = Position { due_at: row.get()?, id: row.get()?, ordinal: row.get()? };
        let (deferral, is_at_fault) = (row.get()?, row.get()?);
        let (sender, author): (String, Option<String>) = (row.get()?, row.get()?);
        let parties = Parties::new(&sender, author.as_deref(), [&Address::stored(row.get()?)]);
        Ok(Candidate { position, deferral, is_at_fault, parties })
    };
    sql.all(query, params![at.processor, at.domain, from.due_at, from.id, from.ordinal, limit], read)
}
