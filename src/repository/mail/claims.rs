//! Finding the mail that is due, and claiming it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::bodies;
use super::passing::{self, Position};
use super::rows::{self, Delivery, Key};
use crate::clock::Timestamp;
use crate::mail::{Priority, QueueId};
use crate::queue::Claim;
use crate::repository::Repository;
use crate::repository::backend::error::{Error, Result};
use crate::repository::backend::sql::{Sql, ToValue, Value, params};
use crate::repository::state::destinations::{is_paused, read_state};
use crate::repository::state::rates::{self, Allowance, RateRoom};
use crate::retry::{Destination, Health, Name, Rate, RateUnit};

/// How many recipients `find` starts from.
const BATCH: u32 = 200;
/// Whatever has been due for this long gets one place in so many, so that no priority starves it.
const OVERDUE: Duration = Duration::from_secs(30);
const OVERDUE_SHARE: u32 = 10;

#[derive(Clone)]
pub struct Wanted {
    pub destination: Destination,
    /// As the caller knows it; the repository may know better.
    pub health: Health,
    pub deliveries: u32,
    pub recipients_each: usize,
    pub rates: Vec<Rate>,
    /// Rules set priorities.
    pub is_ranked: bool,
    pub claim: Claim,
    pub asked_at: Instant,
    /// Where to look for mail that the destination's pause does not hold.
    pub search_from: Option<Position>,
}

#[derive(Debug, Default)]
pub struct Taken {
    pub deliveries: Vec<Delivery>,
    /// When the first of the mail left behind is due.
    pub next_due: Option<Timestamp>,
    /// Asking again before this would be in vain.
    pub not_before: Option<Timestamp>,
    pub rate_room: RateRoom,
    /// Where to look for such mail next time.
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
        let wanted = Arc::new(wanted);
        let mut taken = self.take_from(&wanted, Source::AllMail).await;
        if taken.as_ref().is_err_and(Error::is_damage) {
            taken = self.take_past_damage(&wanted).await;
        }
        if taken.as_ref().is_err_and(Error::is_damage) {
            self.damage.cripple().await;
        }
        taken
    }

    async fn take_from(&self, wanted: &Arc<Wanted>, source: Source) -> Result<Taken> {
        let wanted = wanted.clone();
        let clock = self.clock.clone();
        let exclusion = self.damage.exclusion();
        let is_shared = self.is_shared();
        self.write(move |sql| {
            let taken = take(sql, &wanted, &source, &exclusion, clock.now())?;
            // A relay on its own knows of its probe.
            if let Some(probe) = taken.deliveries.first()
                && is_shared
                && taken.health.sends_one_at_a_time(clock.now())
            {
                note_probe(sql, probe)?;
            }
            Ok(taken)
        })
        .await
    }

    /// Tries the first message alone, and sets it aside if the damage is there.
    async fn take_past_damage(&self, wanted: &Arc<Wanted>) -> Result<Taken> {
        // If even this fails, no message is to blame.
        let nothing = self.take_from(wanted, Source::Nothing).await?;
        let at = wanted.destination.clone();
        let exclusion = self.damage.exclusion();
        let Some((id, _)) = self.read(move |sql| first_due(sql, &at, &exclusion)).await? else { return Ok(nothing) };
        match self.take_from(wanted, Source::Only(id.clone())).await {
            Err(Error::Damaged(_)) => {
                self.damage.set_aside(&id, &[]).await?;
                Ok(Taken { not_before: None, ..nothing })
            }
            taken => taken,
        }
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
                AND CASE WHEN claim = ?2 AND processor = ?3 AND domain = ?4 THEN held_by IS NULL END";
            Ok(sql.value(query, params![id, token, at.processor, at.domain])?.unwrap_or(0))
        })
        .await
    }

    /// One batch, in order. It has all the picked recipients of each of its messages, so that they share a report.
    pub async fn find(&self, pick: Pick) -> Result<Vec<Key>> {
        let now = self.clock.now();
        let exclusion = self.damage.exclusion();
        let keys = |sql: &mut dyn Sql, condition: &str, params: &[Value<'_>]| {
            let query = format!("SELECT id, ordinal FROM spool_recipient r WHERE {condition} ORDER BY id, ordinal");
            sql.all(&query, params, rows::key)
        };
        self.read(move |sql| match &pick {
            Pick::Alarms => {
                keys(sql, &first_waiting(BY_ALARM, &format!("alarm_at <= ?2{exclusion}"), ""), params![BATCH, now])
            }
            Pick::GivenUp { destination: at, policy, before } => {
                let condition =
                    &format!("processor = ?2 AND domain = ?3 AND policy = ?4 AND gives_up_at < ?5{exclusion}");
                let values = params![BATCH, at.processor, at.domain, policy, before];
                keys(sql, &first_waiting(BY_GIVE_UP, condition, ""), values)
            }
            Pick::Due(at) => {
                let condition = &format!("processor = ?2 AND domain = ?3 AND policy = ?2 AND due_at <= ?4{exclusion}");
                keys(sql, &first_waiting(BY_DUE, condition, ""), params![BATCH, at.processor, at.domain, now])
            }
            Pick::After(id) => {
                let condition =
                    "id IN /*list*/ (SELECT id FROM spool_recipient WHERE id > ?2 ORDER BY id LIMIT ?1) /*pg ) */";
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
const BY_PRIORITY: Index = Index { name: "spool_by_priority", order: "due_at, id" };
const BY_ALARM: Index = Index { name: "spool_by_alarm", order: "alarm_at" };
const BY_GIVE_UP: Index = Index { name: "spool_by_give_up", order: "gives_up_at" };

/// Selects the first `?1` waiting recipients in an index, each with its message's others that match too.
fn first_waiting(Index { name, order }: Index, condition: &str, lock: &str) -> String {
    // Within CASE, a condition cannot lead the outer query off the primary key and onto a long index.
    format!(
        "r.id IN /*list*/ (SELECT id FROM spool_recipient INDEXED BY {name} WHERE state = 'waiting' AND {condition}
                  ORDER BY {order} LIMIT ?1 {lock}) /*pg ) */
         AND CASE WHEN state = 'waiting' AND {condition} THEN true END"
    )
}

/// What a claim may choose from.
enum Source {
    AllMail,
    Only(QueueId),
    Nothing,
}

fn first_due(sql: &mut dyn Sql, at: &Destination, exclusion: &str) -> Result<Option<(QueueId, Timestamp)>> {
    let query = format!(
        "SELECT id, due_at FROM spool_recipient INDEXED BY spool_by_due
         WHERE state = 'waiting' AND processor = ?1 AND domain = ?2{exclusion} ORDER BY due_at, id LIMIT 1"
    );
    sql.first(&query, params![at.processor, at.domain], |row| Ok((row.get()?, row.get()?)))
}

fn take(sql: &mut dyn Sql, wanted: &Wanted, source: &Source, exclusion: &str, now: Timestamp) -> Result<Taken> {
    let at = &wanted.destination;
    let stored = read_state(sql, &wanted.destination)?;
    let health = if stored.health.version > wanted.health.version { stored.health } else { wanted.health.clone() };
    let is_probe = health.sends_one_at_a_time(now);
    let search_from = wanted.search_from.clone().filter(|_| matches!(source, Source::AllMail));
    let mut taken = Taken { search_from: search_from.clone(), ..Taken::default() };
    let is_in_pause = health.paused_until(now).is_some();
    let search = health.refused_mail().zip(search_from.as_ref()).filter(|_| is_in_pause);
    if is_paused(sql, at)? || (is_probe && is_being_probed(sql, &wanted.destination)?) {
        taken.not_before = Some(now + Duration::from_millis(if search.is_some() { 100 } else { 500 }));
    } else if !is_in_pause || search.is_some() {
        let mut allowance = Allowance::read(sql, &at.processor, &wanted.rates, now)?;
        let mut room = if is_probe { 1 } else { wanted.deliveries }.min(allowance.left(RateUnit::Messages));
        let choices = match (source, search) {
            _ if allowance.is_spent() => Vec::new(),
            (Source::Nothing, _) => Vec::new(),
            (Source::Only(id), _) => vec![Choice::Message(id.clone())],
            (Source::AllMail, Some((refused, from))) => {
                let search = passing::find_passing(sql, at, refused, from, exclusion, now)?;
                taken.search_from = search.resume_at;
                search.found.into_iter().take(room as usize).map(Choice::Message).collect()
            }
            (Source::AllMail, None) if wanted.is_ranked && health.refused_mail().is_none() => {
                by_priority(sql, at, exclusion, room, now)?
            }
            (Source::AllMail, None) if is_probe => {
                passing::find_probe(sql, at, exclusion, now)?.map(Choice::Message).into_iter().collect()
            }
            (Source::AllMail, None) => vec![Choice::LongestDue(room)],
        };
        for choice in choices {
            if room == 0 {
                break;
            }
            let mut deliveries = due_deliveries(sql, wanted, &choice, room, exclusion, now)?;
            // One claim sends a message once. Its other recipients wait for the next claim.
            deliveries.retain(|new| taken.deliveries.iter().all(|claimed| claimed.message.id != new.message.id));
            deliveries.sort_by_key(|delivery| delivery.recipients.first().map(|row| row.progress.due_at));
            for mut delivery in deliveries {
                delivery.recipients.truncate(wanted.recipients_each);
                allowance.spend(&mut delivery);
                if !delivery.recipients.is_empty() {
                    claim(sql, &mut delivery, wanted)?;
                    taken.deliveries.push(delivery);
                    room = room.saturating_sub(1);
                }
            }
        }
        taken.rate_room = allowance.room(sql, now)?;
    }
    taken.next_due = first_due(sql, at, exclusion)?.map(|(_, due)| due);
    let is_waiting_for_rate = matches!(taken.rate_room, RateRoom::NoneUntil(_));
    if taken.deliveries.is_empty()
        && !is_waiting_for_rate
        && !is_in_pause
        && taken.next_due.is_some_and(|due| due <= now)
    {
        // If nothing else explains it, another relay is claiming that mail right now.
        taken.not_before = taken.not_before.or(Some(now + Duration::from_millis(50)));
    }
    Ok(Taken { health, ..taken })
}

enum Choice {
    LongestDue(u32),
    Ranked(Priority),
    Message(QueueId),
}

/// The last choice is for low mail, and for mail that is older than the rules.
fn by_priority(sql: &mut dyn Sql, at: &Destination, exclusion: &str, room: u32, now: Timestamp) -> Result<Vec<Choice>> {
    let share = room.saturating_add(fastrand::u32(..OVERDUE_SHARE)) / OVERDUE_SHARE;
    let is_overdue = share > 0 && first_due(sql, at, exclusion)?.is_some_and(|(_, due)| now.since(due) > OVERDUE);
    let ranked = [Choice::Ranked(Priority::High), Choice::Ranked(Priority::Normal), Choice::LongestDue(room)];
    Ok(is_overdue.then_some(Choice::LongestDue(share)).into_iter().chain(ranked).collect())
}

/// Their rows are locked, and not yet claimed.
fn due_deliveries(
    sql: &mut dyn Sql,
    wanted: &Wanted,
    choice: &Choice,
    room: u32,
    exclusion: &str,
    now: Timestamp,
) -> Result<Vec<Delivery>> {
    const LOCK: &str = "/*pg FOR UPDATE SKIP LOCKED */";
    // A small body comes along, which saves a read.
    const SMALL_BODY: &str = "CASE WHEN m.size <= 32768 AND m.recipients <= 4
        THEN (SELECT data FROM spool_chunk c WHERE c.id = m.id AND seq = 0) END";
    let due = &format!("processor = ?2 AND domain = ?3 AND due_at <= ?4{exclusion}");
    let (condition, chosen) = match choice {
        Choice::LongestDue(limit) => (first_waiting(BY_DUE, due, LOCK), limit.min(&room).to_value()),
        Choice::Ranked(priority) => (
            first_waiting(BY_PRIORITY, &format!("priority = '{}' AND {due}", priority.as_str()), LOCK),
            room.to_value(),
        ),
        Choice::Message(id) => {
            (format!("r.id = ?1 AND CASE WHEN state = 'waiting' AND {due} THEN true END"), id.to_value())
        }
    };
    let query = format!(
        "SELECT {}, {}, {SMALL_BODY} FROM spool_recipient r JOIN spool_message m USING (id)
         WHERE {condition} ORDER BY r.id, r.ordinal /*pg FOR UPDATE OF r SKIP LOCKED */",
        rows::QUEUED,
        rows::MESSAGE,
    );
    let destination = &wanted.destination;
    let mut deliveries = Vec::<Delivery>::new();
    sql.each(&query, params![chosen, destination.processor, destination.domain, now], &mut |fields| {
        let row = rows::queued(fields)?;
        let (message, mut body) = rows::message(fields)?;
        if let Some(last) = deliveries.last_mut().filter(|last| last.message.id == message.id) {
            last.recipients.push(row);
            return Ok(());
        }
        // A damaged body must fail its own delivery, not this whole batch.
        body.first_chunk = fields.get().ok().filter(bodies::is_whole);
        let message = Arc::new(message);
        let destination = destination.clone();
        deliveries.push(Delivery {
            message,
            body,
            destination,
            claim: wanted.claim,
            checked_at: wanted.asked_at,
            recipients: vec![row],
        });
        Ok(())
    })?;
    Ok(deliveries)
}

fn claim(sql: &mut dyn Sql, delivery: &mut Delivery, wanted: &Wanted) -> Result<()> {
    let id = &delivery.message.id;
    for row in std::mem::take(&mut delivery.recipients) {
        if let Some(claimed) = row.claimed(wanted.claim) {
            rows::update_claimed(sql, id, &row, &claimed)?;
            delivery.recipients.push(claimed);
        }
    }
    if wanted.rates.is_empty() {
        return Ok(());
    }
    rates::begin(sql, id, wanted.claim.token, &wanted.destination, delivery.recipients.len())
}

fn note_probe(sql: &mut dyn Sql, Delivery { message, destination: at, .. }: &Delivery) -> Result<()> {
    let update = "UPDATE spool_destination SET probe_id = ?3 WHERE processor = ?1 AND domain = ?2";
    sql.run(update, params![at.processor, at.domain, message.id])
}

/// A whole cluster sends one probe at a time.
fn is_being_probed(sql: &mut dyn Sql, Destination { processor, domain }: &Destination) -> Result<bool> {
    let query =
        "SELECT 1 FROM spool_recipient WHERE CASE WHEN processor = ?1 AND domain = ?2 THEN state = 'sending' END
                 AND id = (SELECT probe_id FROM spool_destination WHERE processor = ?1 AND domain = ?2) LIMIT 1";
    Ok(sql.value::<i64>(query, params![processor, domain])?.is_some())
}
