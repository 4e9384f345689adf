//! Finding the mail that is due, and claiming it.

use std::sync::Arc;
use std::time::Duration;

use super::Repository;
use super::destinations::read_state;
use super::error::Result;
use super::rates::{self, Allowance};
use super::rows::{self, Delivery, Key};
use super::sql::{Sql, ToValue, Value, params};
use super::witnesses::{self, Position};
use crate::clock::Timestamp;
use crate::mail::QueueId;
use crate::queue::Claim;
use crate::retry::{Destination, Health, Name, Rate};

/// How many recipients `find` starts from.
const BATCH: u32 = 200;

#[derive(Clone)]
pub struct Wanted {
    pub destination: Destination,
    /// As the caller knows it; the repository may know better.
    pub health: Health,
    pub deliveries: u32,
    pub recipients_each: usize,
    pub rates: Vec<Rate>,
    pub claim: Claim,
    /// Where to look for a witness, if the destination is in a suspected pause.
    pub search_from: Option<Position>,
}

#[derive(Debug, Default)]
pub struct Taken {
    pub deliveries: Vec<Delivery>,
    /// When the first of the mail left behind is due.
    pub next_due: Option<Timestamp>,
    /// Asking again before this would be in vain.
    pub not_before: Option<Timestamp>,
    /// Where to look for a witness next time.
    pub search_from: Option<Position>,
    pub health: Health,
}

/// Mail that needs something other than an attempt.
#[derive(Clone, Debug)]
pub enum Pick {
    /// Expired, or due a warning.
    Alarms,
    /// Past the end of its schedule at the given time.
    GivenUp { destination: Destination, policy: Name, before: Timestamp },
    /// Due, and governed by its destination's own processor.
    Due(Destination),
    /// The next messages after this one, whatever their state.
    After(QueueId),
}

impl Repository {
    /// Claims due mail, as far as the destination's state and the processor's rates allow.
    pub async fn take(&self, wanted: Wanted) -> Result<Taken> {
        let clock = self.clock.clone();
        self.write(move |sql| take(sql, &wanted, clock.now())).await
    }

    /// One batch, in order. It has all the picked recipients of each of its messages, so that they share a report.
    pub async fn find(&self, pick: Pick) -> Result<Vec<Key>> {
        let now = self.clock.now();
        let keys = |sql: &mut dyn Sql, condition: &str, params: &[Value<'_>]| {
            let query = format!("SELECT id, ordinal FROM spool_recipient r WHERE {condition} ORDER BY id, ordinal");
            sql.all(&query, params, rows::key)
        };
        self.read(move |sql| match &pick {
            Pick::Alarms => keys(sql, &first_waiting(BY_ALARM, "alarm_at <= ?2", ""), params![BATCH, now]),
            Pick::GivenUp { destination: at, policy, before } => {
                let condition = "processor = ?2 AND domain = ?3 AND policy = ?4 AND gives_up_at < ?5";
                let values = params![BATCH, at.processor, at.domain, policy, before];
                keys(sql, &first_waiting(BY_GIVE_UP, condition, ""), values)
            }
            Pick::Due(at) => {
                let condition = "processor = ?2 AND domain = ?3 AND policy = ?2 AND due_at <= ?4";
                keys(sql, &first_waiting(BY_DUE, condition, ""), params![BATCH, at.processor, at.domain, now])
            }
            Pick::After(id) => {
                let condition = "id IN (SELECT id FROM spool_recipient WHERE id > ?2 ORDER BY id LIMIT ?1)";
                keys(sql, condition, params![BATCH, id])
            }
        })
        .await
    }
}

struct Index {
    name: &'static str,
    order: &'static str,
}

const BY_DUE: Index = Index { name: "spool_by_due", order: "due_at, id" };
const BY_ALARM: Index = Index { name: "spool_by_alarm", order: "alarm_at" };
const BY_GIVE_UP: Index = Index { name: "spool_by_give_up", order: "gives_up_at" };

/// Selects the first `?1` waiting recipients in an index, each with its message's others that match too.
fn first_waiting(Index { name, order }: Index, condition: &str, lock: &str) -> String {
    // Joining the empty text keeps the outer query on the primary key and off the long indexes.
    format!(
        "r.id IN (SELECT id FROM spool_recipient INDEXED BY {name} WHERE state = 'waiting' AND {condition}
                  ORDER BY {order} LIMIT ?1 {lock})
         AND state || '' = 'waiting' AND {condition}"
    )
}

fn take(sql: &mut dyn Sql, wanted: &Wanted, now: Timestamp) -> Result<Taken> {
    let Destination { processor, domain } = &wanted.destination;
    let stored = read_state(sql, &wanted.destination)?;
    let health = if stored.health.version > wanted.health.version { stored.health } else { wanted.health.clone() };
    let is_probe = health.timer.is_some();
    let mut taken = Taken { search_from: wanted.search_from.clone(), ..Taken::default() };
    let is_in_pause = health.paused_until(now).is_some();
    let search = health.suspicion().zip(wanted.search_from.as_ref()).filter(|_| is_in_pause);
    if stored.is_paused || (is_probe && is_being_probed(sql, &wanted.destination)?) {
        taken.not_before = Some(now + Duration::from_millis(if search.is_some() { 100 } else { 500 }));
    } else if !is_in_pause || search.is_some() {
        let mut allowance = Allowance::read(sql, processor, &wanted.rates, now)?;
        let choice = match search {
            _ if allowance.is_spent() => None,
            Some((suspicion, from)) => {
                let search = witnesses::find_witness(sql, &wanted.destination, suspicion, from, now)?;
                taken.search_from = search.resume_at;
                search.found.map(Choice::Message)
            }
            None if is_probe => witnesses::find_probe(sql, &wanted.destination, now)?.map(Choice::Message),
            None => Some(Choice::LongestDue(wanted.deliveries.min(allowance.messages))),
        };
        let deliveries = choice.map(|choice| due_deliveries(sql, wanted, &choice, now)).transpose()?;
        for mut delivery in deliveries.unwrap_or_default() {
            delivery.recipients.truncate(wanted.recipients_each);
            allowance.spend(&mut delivery);
            if !delivery.recipients.is_empty() {
                claim(sql, &mut delivery, wanted, is_probe)?;
                taken.deliveries.push(delivery);
            }
        }
        taken.deliveries.sort_by_key(|delivery| delivery.recipients.first().map(|row| row.progress.due_at));
        taken.not_before = allowance.note_wait(sql, processor, &wanted.rates, now)?;
    }
    taken.next_due = sql.value(
        "SELECT min(due_at) FROM spool_recipient INDEXED BY spool_by_due
         WHERE state = 'waiting' AND processor = ?1 AND domain = ?2",
        params![processor, domain],
    )?;
    if taken.deliveries.is_empty() && !is_in_pause && taken.next_due.is_some_and(|due| due <= now) {
        // If nothing else explains it, another relay is claiming that mail right now.
        taken.not_before = taken.not_before.or(Some(now + Duration::from_millis(50)));
    }
    Ok(Taken { health, ..taken })
}

enum Choice {
    LongestDue(u32),
    Message(QueueId),
}

/// Their rows are locked, and not yet claimed.
fn due_deliveries(sql: &mut dyn Sql, wanted: &Wanted, choice: &Choice, now: Timestamp) -> Result<Vec<Delivery>> {
    // A small body comes along, which saves a read.
    const SMALL_BODY: &str = "CASE WHEN m.size <= 32768 AND m.recipients <= 4
        THEN (SELECT data FROM spool_chunk c WHERE c.id = m.id AND seq = 0) END";
    let due = "processor = ?2 AND domain = ?3 AND due_at <= ?4";
    let (condition, chosen) = match choice {
        Choice::LongestDue(limit) => (first_waiting(BY_DUE, due, "/*pg FOR UPDATE SKIP LOCKED */"), limit.to_value()),
        Choice::Message(id) => (format!("r.id = ?1 AND state || '' = 'waiting' AND {due}"), id.to_value()),
    };
    let query = format!(
        "SELECT {}, {}, {SMALL_BODY} FROM spool_recipient r JOIN spool_message m ON m.id = r.id
         WHERE {condition} ORDER BY r.id, r.ordinal /*pg FOR UPDATE OF r SKIP LOCKED */",
        rows::QUEUED,
        rows::MESSAGE,
    );
    let (destination, mut deliveries) = (&wanted.destination, Vec::<Delivery>::new());
    sql.each(&query, params![chosen, destination.processor, destination.domain, now], &mut |fields| {
        let row = rows::queued(fields)?;
        let (message, mut body) = rows::message(fields)?;
        if let Some(last) = deliveries.last_mut().filter(|last| last.message.id == message.id) {
            last.recipients.push(row);
            return Ok(());
        }
        // A damaged body must fail its own delivery, not this whole batch.
        body.first_chunk = fields.get().ok();
        let (message, destination) = (Arc::new(message), destination.clone());
        deliveries.push(Delivery { message, body, destination, claim: wanted.claim, recipients: vec![row] });
        Ok(())
    })?;
    Ok(deliveries)
}

fn claim(sql: &mut dyn Sql, delivery: &mut Delivery, wanted: &Wanted, is_probe: bool) -> Result<()> {
    let (id, Destination { processor, domain }) = (&delivery.message.id, &wanted.destination);
    for row in std::mem::take(&mut delivery.recipients) {
        if let Some(claimed) = row.claimed(wanted.claim) {
            rows::update_queued(sql, id, &row, &claimed)?;
            delivery.recipients.push(claimed);
        }
    }
    if is_probe {
        sql.run(
            "UPDATE spool_destination SET probe_id = ?3 WHERE processor = ?1 AND domain = ?2",
            params![processor, domain, id],
        )?;
    }
    if wanted.rates.is_empty() { Ok(()) } else { rates::begin(sql, delivery) }
}

/// A whole cluster sends one probe at a time.
fn is_being_probed(sql: &mut dyn Sql, Destination { processor, domain }: &Destination) -> Result<bool> {
    let query = "SELECT 1 FROM spool_recipient WHERE processor = ?1 AND domain = ?2 AND state || '' = 'sending'
                 AND id = (SELECT probe_id FROM spool_destination WHERE processor = ?1 AND domain = ?2) LIMIT 1";
    Ok(sql.value::<i64>(query, params![processor, domain])?.is_some())
}
