//! Applying the queue's transitions. A row, its history and the reports that follow from it are
//! stored together, and only over the row that they were computed from.

use std::sync::Arc;

use super::bodies::Body;
use super::history;
use super::keeping;
use super::new_mail::NewMail;
use super::notices::{self, Reporter, Told};
use super::outcomes;
use super::rows::{self, Delivery, Key};
use crate::clock::{Timestamp, earliest};
use crate::config::Config;
use crate::mail::{Address, Message, QueueId};
use crate::queue::{Command, Context, Event, Input, Notice, QueuedRecipient, Row, Transition, transition};
use crate::repository::Repository;
use crate::repository::backend::error::{Error, Result};
use crate::repository::backend::sql::{Sql, params};
use crate::repository::backend::writer::Urgency;
use crate::repository::state::changes;
use crate::repository::state::destinations;
use crate::repository::state::processors::{self, ProcessorChange};
use crate::repository::state::rates::{self, RateUse};
use crate::retry::{Health, Name, UnknownReplies, VerdictKind};

/// What transitions go by.
#[derive(Clone)]
pub struct Terms {
    pub config: Arc<Config>,
    /// Writes the reports that give a sender these notices.
    pub reports: fn(&Config, &Original<'_>, &[Notice], Timestamp) -> Vec<NewMail>,
}

/// The message that a report is about.
pub struct Original<'a> {
    pub message: &'a Message,
    /// All of it if it has at most `MAX_WHOLE` bytes, and otherwise at least its header.
    pub start: &'a [u8],
}

impl Original<'_> {
    pub const MAX_WHOLE: u64 = 256 * 1024;
}

/// What became of claimed recipients.
#[derive(Clone, Debug)]
pub struct Results {
    pub delivery: Delivery,
    /// One for each of its recipients.
    pub inputs: Vec<Input>,
    pub at: Timestamp,
    /// Of its destination, if the attempt changed that.
    pub health: Option<Health>,
    /// Of its processor, if the attempt changed that.
    pub processor_state: Option<ProcessorChange>,
    /// For a processor with a rate, once the claim is over.
    pub rate_use: Option<RateUse>,
    /// When the attempt began, if its results bear on the gateway's unknown replies.
    pub offered_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Queue,
    DeadLetters,
}

/// One input for any number of recipients, whatever state they turn out to be in.
#[derive(Clone)]
pub struct Revision {
    pub store: Store,
    /// In order.
    pub keys: Vec<Key>,
    pub input: Arc<dyn Fn(&Row) -> Input + Send + Sync>,
    /// The caller logs the events. If not, a relay is left to.
    pub is_logged: bool,
}

/// What was stored.
#[derive(Debug, Default)]
pub struct Applied {
    pub events: Vec<RecipientEvent>,
    /// The changed and new rows that now wait.
    pub waiting: Vec<QueuedRecipient>,
    /// Each with the id of the message that it is about.
    pub reports: Vec<(QueueId, Arc<Message>, Address)>,
    /// When a report that waits for more to tell must be sent, or kept mail be looked at.
    pub alarm_at: Option<Timestamp>,
    /// Those of each processor whose unknown replies were looked at.
    pub unknown_replies: Vec<(Name, UnknownReplies)>,
    pub changed: Vec<Key>,
    /// Of those changed, how many were being sent.
    pub in_flight: u64,
}

#[derive(Debug)]
pub struct RecipientEvent {
    pub key: Key,
    pub recipient: Address,
    pub is_bounce: bool,
    pub event: Event,
}

impl Repository {
    /// Storing the same results twice does no harm: the second time they are void.
    pub async fn record(&self, results: Arc<[Results]>, terms: &Terms) -> Result<Applied> {
        match self.record_all(results.clone(), terms).await {
            Err(Error::Damaged(_)) => self.record_what_is_sound(&results, terms).await,
            recorded => recorded,
        }
    }

    /// A message whose rows cannot be changed is set aside, with a note of who has it already.
    async fn record_what_is_sound(&self, results: &[Results], terms: &Terms) -> Result<Applied> {
        let is_delivery =
            |input: &Input| matches!(input, Input::Result(result) if result.verdict.kind == VerdictKind::Delivered);
        let mut applied = Applied::default();
        for one in results {
            match self.record_all([one.clone()].into(), terms).await {
                Err(Error::Damaged(_)) => {
                    let rows = one.delivery.recipients.iter().zip(&one.inputs);
                    let delivered = rows.filter(|(_, input)| is_delivery(input)).map(|(row, _)| row.ordinal);
                    self.damage.set_aside(&one.delivery.message.id, &delivered.collect::<Vec<_>>()).await?;
                }
                recorded => applied.add(recorded?),
            }
        }
        Ok(applied)
    }

    async fn record_all(&self, results: Arc<[Results]>, terms: &Terms) -> Result<Applied> {
        // The rows are nearly always as they were claimed, so they are read only if they prove not to be.
        match self.record_once(results.clone(), terms, Rows::AsClaimed).await {
            Err(Error::Overtaken) => self.record_once(results, terms, Rows::ReadAgain).await,
            recorded => recorded,
        }
    }

    async fn record_once(&self, results: Arc<[Results]>, terms: &Terms, source: Rows) -> Result<Applied> {
        let terms = terms.clone();
        let clock = self.clock.clone();
        self.write_as(Urgency::Riding, move |sql| {
            let mut applied = Applied::default();
            for results in results.iter() {
                record(sql, results, &terms, source, clock.now(), &mut applied)?;
            }
            Ok(applied)
        })
        .await
    }

    pub async fn revise(&self, revision: Revision, terms: &Terms) -> Result<Applied> {
        let revision = Arc::new(revision);
        let mut tries_left = 3;
        loop {
            let revision = revision.clone();
            let terms = terms.clone();
            let clock = self.clock.clone();
            match self.write(move |sql| revise(sql, &revision, &terms, clock.now())).await {
                // PostgreSQL broke a deadlock at our cost.
                Err(Error::Overtaken) if tries_left > 0 => tries_left -= 1,
                Ok(applied) if applied.has_commands() => {
                    self.note_change();
                    return Ok(applied);
                }
                revised => return revised,
            }
        }
    }

    /// The same, but a message whose rows cannot be changed is set aside.
    pub async fn revise_what_is_sound(&self, revision: Revision, terms: &Terms) -> Result<Applied> {
        match self.revise(revision.clone(), terms).await {
            Err(Error::Damaged(_)) => {}
            revised => return revised,
        }
        let mut applied = Applied::default();
        for keys in revision.keys.chunk_by(|a, b| a.id == b.id) {
            match self.revise(Revision { keys: keys.to_vec(), ..revision.clone() }, terms).await {
                Err(Error::Damaged(_)) => self.damage.set_aside(&keys[0].id, &[]).await?,
                revised => applied.add(revised?),
            }
        }
        Ok(applied)
    }

    /// Counts what `revise` would change.
    pub async fn preview(&self, revision: Revision, config: Arc<Config>) -> Result<Applied> {
        let now = self.clock.now();
        self.search(move |sql| {
            let mut applied = Applied::default();
            for keys in revision.keys.chunk_by(|a, b| a.id == b.id) {
                let Some((message, _, rows)) = read_rows(sql, revision.store, keys, "")? else { continue };
                let context = Context { config: &config, message: &message, now };
                for row in &rows {
                    applied.count(&message.id, row, &transition(row, &(revision.input)(row), context));
                }
            }
            Ok(applied)
        })
        .await
    }
}

impl Applied {
    pub(in crate::repository) fn add(&mut self, more: Self) {
        self.events.extend(more.events);
        self.waiting.extend(more.waiting);
        self.reports.extend(more.reports);
        self.alarm_at = earliest(self.alarm_at, more.alarm_at);
        self.unknown_replies.extend(more.unknown_replies);
        self.changed.extend(more.changed);
        self.in_flight += more.in_flight;
    }

    fn count(&mut self, id: &QueueId, old: &Row, transition: &Transition) {
        if transition.row.is_some() {
            self.changed.extend(old.recipient().map(|(ordinal, _)| Key { id: id.clone(), ordinal }));
            self.in_flight += u64::from(matches!(old, Row::Queued(QueuedRecipient { claim: Some(_), .. })));
        }
    }

    fn has_commands(&self) -> bool {
        self.events.iter().any(|about| matches!(about.event, Event::Commanded(_)))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Rows {
    AsClaimed,
    ReadAgain,
}

const LOCK: &str = "/*pg FOR UPDATE */";

fn record(
    sql: &mut dyn Sql,
    results: &Results,
    terms: &Terms,
    source: Rows,
    now: Timestamp,
    applied: &mut Applied,
) -> Result<()> {
    let Delivery { message, body, destination, recipients, .. } = &results.delivery;
    if let Some(health) = &results.health {
        destinations::write_health(sql, destination, health, now)?;
    }
    if let Some(change) = &results.processor_state {
        processors::write(sql, &destination.processor, change, results.at)?;
    }
    if let Some(rate_use) = results.rate_use {
        rates::settle(sql, &results.delivery, rate_use, now)?;
    }
    let mut judged = None;
    if let Some(began_at) = results.offered_at {
        let offer = keeping::judge(sql, &results.delivery, &results.inputs, began_at, &terms.config, results.at)?;
        applied.alarm_at = earliest(applied.alarm_at, offer.wake_at);
        applied.unknown_replies.push((destination.processor.clone(), offer.replies));
        judged = Some(offer.inputs);
    }
    let mut change = MessageChange::new(message, body, terms, results.at);
    for (claimed, input) in recipients.iter().zip(judged.as_ref().unwrap_or(&results.inputs)) {
        let row = match source {
            Rows::AsClaimed => Some(claimed.clone()),
            Rows::ReadAgain => {
                let rest = format!("WHERE id = ?1 AND ordinal = ?2 {LOCK}");
                rows::all_queued(sql, &rest, params![message.id, claimed.ordinal])?.pop().map(|(_, row)| row)
            }
        };
        let row = row.map_or(Row::Gone, Row::Queued);
        change.apply(sql, (claimed.ordinal, &claimed.recipient.address), &row, input, applied)?;
    }
    change.finish(sql, applied)
}

pub fn revise(sql: &mut dyn Sql, revision: &Revision, terms: &Terms, now: Timestamp) -> Result<Applied> {
    let mut applied = Applied::default();
    let mut claimed_at = Vec::new();
    for keys in revision.keys.chunk_by(|a, b| a.id == b.id) {
        let Some((message, body, rows)) = read_rows(sql, revision.store, keys, LOCK)? else { continue };
        let mut change = MessageChange::new(&message, &body, terms, now);
        for row in &rows {
            let Some(recipient) = row.recipient() else { continue };
            if let Row::Queued(QueuedRecipient { claim: Some(_), progress, .. }) = row {
                claimed_at.push(progress.destination.clone());
            }
            change.apply(sql, recipient, row, &(revision.input)(row), &mut applied)?;
        }
        change.finish(sql, &mut applied)?;
    }
    if applied.has_commands() {
        history::log_commands(sql, &applied.events, revision.is_logged, now)?;
        let waiting_at = applied.waiting.iter().map(|row| &row.progress.destination);
        changes::mark_changed(sql, waiting_at.chain(&claimed_at), now)?;
    }
    Ok(applied)
}

/// One message, with those of its rows that `keys` name.
fn read_rows(sql: &mut dyn Sql, store: Store, keys: &[Key], lock: &str) -> Result<Option<(Message, Body, Vec<Row>)>> {
    let (Some(first), Some(last)) = (keys.first(), keys.last()) else { return Ok(None) };
    let rest = format!("WHERE id = ?1 AND ordinal BETWEEN ?2 AND ?3 ORDER BY ordinal {lock}");
    let range = params![first.id, first.ordinal, last.ordinal];
    let mut found: Vec<Row> = match store {
        Store::Queue => rows::all_queued(sql, &rest, range)?.into_iter().map(|(_, row)| Row::Queued(row)).collect(),
        Store::DeadLetters => {
            let query = format!("SELECT {} FROM spool_dead x {rest}", rows::DEAD);
            sql.all(&query, range, |row| rows::dead(row).map(Row::Dead))?
        }
    };
    let is_named = |ordinal: u32| keys.binary_search_by_key(&ordinal, |key| key.ordinal).is_ok();
    found.retain(|row| row.recipient().is_some_and(|(ordinal, _)| is_named(ordinal)));
    Ok(rows::read_message(sql, &first.id)?.map(|(message, body)| (message, body, found)))
}

/// The transitions of one message's recipients within one transaction.
struct MessageChange<'a> {
    context: Context<'a>,
    body: &'a Body,
    terms: &'a Terms,
    notices: Vec<Told>,
    /// Reports that a replay has made untrue.
    retracted: Vec<QueueId>,
    /// How many recipients got an input that was not the operator's.
    handled: u32,
    removed: u32,
}

impl<'a> MessageChange<'a> {
    fn new(message: &'a Message, body: &'a Body, terms: &'a Terms, now: Timestamp) -> Self {
        let context = Context { config: &terms.config, message, now };
        Self { context, body, terms, notices: Vec::new(), retracted: Vec::new(), handled: 0, removed: 0 }
    }

    fn apply(
        &mut self,
        sql: &mut dyn Sql,
        (ordinal, recipient): (u32, &Address),
        old: &Row,
        input: &Input,
        applied: &mut Applied,
    ) -> Result<()> {
        let Context { message, now, .. } = self.context;
        let transition = transition(old, input, self.context);
        applied.count(&message.id, old, &transition);
        self.handled += u32::from(!matches!(input, Input::Operator { .. }));
        if transition.events.contains(&Event::Commanded(Command::Replay)) {
            self.retracted.extend(notices::retract(sql, &message.id, ordinal)?);
        }
        if let Some(new) = &transition.row {
            replace(sql, &message.id, old, new)?;
        }
        let key = Key { id: message.id.clone(), ordinal };
        for event in transition.events {
            if let Some(attempt) = event.attempt() {
                history::log_attempt(sql, message, ordinal, recipient, attempt)?;
            }
            outcomes::note(sql, self.context, ordinal, old, &event)?;
            // "Now" would mean nothing behind a running failure timer.
            if let (Event::Commanded(Command::Retry), Row::Queued(row)) = (&event, old) {
                destinations::end_pause(sql, &row.progress.destination, now)?;
            }
            match event {
                Event::Notice(notice) => self.notices.push((ordinal, notice)),
                event => {
                    let is_bounce = message.envelope.is_bounce();
                    applied.events.push(RecipientEvent {
                        key: key.clone(),
                        recipient: recipient.clone(),
                        is_bounce,
                        event,
                    });
                }
            }
        }
        match transition.row {
            Some(Row::Queued(row)) if row.is_waiting() => applied.waiting.push(row),
            Some(Row::Gone) => self.removed += 1,
            _ => {}
        }
        Ok(())
    }

    fn finish(self, sql: &mut dyn Sql, applied: &mut Applied) -> Result<()> {
        let Context { message, now, .. } = self.context;
        let reporter = Reporter { message, body: self.body, terms: self.terms, now };
        let may_have_more_to_tell = (1..message.recipients).contains(&self.handled);
        if may_have_more_to_tell {
            reporter.send_or_wait(sql, self.notices, applied)?;
        } else {
            reporter.send(sql, &self.notices, applied)?;
        }
        for report in &self.retracted {
            withdraw(sql, report, self.terms, now, applied)?;
        }
        if (1..message.recipients).contains(&self.removed) {
            rows::lock_message(sql, &message.id)?;
        }
        if self.removed > 0 {
            rows::delete_message_if_finished(sql, &message.id)?;
        }
        Ok(())
    }
}

/// Deletes a report that is still queued, or is a dead letter itself.
fn withdraw(sql: &mut dyn Sql, id: &QueueId, terms: &Terms, now: Timestamp, applied: &mut Applied) -> Result<()> {
    let delete = Input::Operator { command: Command::Delete, processor: None };
    let mut deleted = Applied::default();
    for store in [Store::Queue, Store::DeadLetters] {
        let keys = [Key { id: id.clone(), ordinal: 0 }];
        let Some((message, body, rows)) = read_rows(sql, store, &keys, LOCK)? else { break };
        let mut change = MessageChange::new(&message, &body, terms, now);
        if let [row] = &rows[..]
            && let Some(recipient) = row.recipient()
        {
            change.apply(sql, recipient, row, &delete, &mut deleted)?;
        }
        change.finish(sql, &mut deleted)?;
    }
    applied.events.extend(deleted.events);
    Ok(())
}

fn replace(sql: &mut dyn Sql, id: &QueueId, old: &Row, new: &Row) -> Result<()> {
    match old {
        Row::Queued(old) => match new {
            Row::Queued(new) => return rows::update_queued(sql, id, old, new),
            Row::Dead(_) | Row::Gone => rows::delete_queued(sql, id, old)?,
        },
        Row::Dead(letter) => rows::delete_dead(sql, id, letter.ordinal)?,
        Row::Gone => {}
    }
    match new {
        Row::Queued(row) => rows::insert_queued(sql, id, row),
        Row::Dead(letter) => rows::insert_dead(sql, id, letter),
        Row::Gone => Ok(()),
    }
}
