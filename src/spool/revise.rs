//! Changing recipients without an attempt: the operator's commands, expiry, and a changed config.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::applied::{Applied, RecipientEvent};
use super::message_change::MessageChange;
use crate::clock::Timestamp;
use crate::config::Config;
use crate::queue::{AttemptOutcome, Command, Context, Event, Input, QueuedRecipient, Row, transition};
use crate::repository::{CommandRecord, Error, Key, Repository, Result, Store, Transaction, Urgency};
use crate::retry::Name;

/// PostgreSQL may break a deadlock at our cost. It seldom does so twice in a row.
const RETRIES_AFTER_DEADLOCK: u32 = 3;

/// One input for any number of recipients, whatever state they turn out to be in.
#[derive(Clone)]
pub struct Revision {
    pub store: Store,
    /// In order.
    pub keys: Vec<Key>,
    pub input: Arc<dyn Fn(&Row) -> Input + Send + Sync>,
    /// Whether the caller logs the events. If not, a relay is left to.
    pub is_logged: bool,
}

impl Revision {
    fn keys_by_message(&self) -> impl Iterator<Item = &[Key]> {
        self.keys.chunk_by(|a, b| a.id == b.id)
    }
}

pub async fn revise(repository: &Repository, config: &Arc<Config>, revision: Revision) -> Result<Applied> {
    let revision = Arc::new(revision);
    let mut retries_left = RETRIES_AFTER_DEADLOCK;
    loop {
        let revision = revision.clone();
        let config = config.clone();
        let clock = repository.clock().clone();
        let write = move |transaction: &mut Transaction<'_>| apply(transaction, &revision, &config, clock.now());
        match repository.transact(Urgency::Now, write).await {
            Err(Error::Overtaken) if retries_left > 0 => retries_left -= 1,
            Ok(applied) if applied.has_commands() => {
                repository.note_change();
                return Ok(applied);
            }
            revised => return revised,
        }
    }
}

/// As `revise`, but a message whose rows cannot be changed is set aside.
pub async fn revise_what_is_sound(
    repository: &Repository,
    config: &Arc<Config>,
    revision: Revision,
) -> Result<Applied> {
    match revise(repository, config, revision.clone()).await {
        Err(Error::Damaged(_)) => {}
        revised => return revised,
    }
    let mut applied = Applied::default();
    for keys in revision.keys_by_message() {
        match revise(repository, config, Revision { keys: keys.to_vec(), ..revision.clone() }).await {
            Err(Error::Damaged(_)) => repository.set_aside(&keys[0].id, &[]).await?,
            revised => applied.add(revised?),
        }
    }
    Ok(applied)
}

/// Counts what `revise` would change.
pub async fn preview(repository: &Repository, config: Arc<Config>, revision: Revision) -> Result<Applied> {
    let now = repository.clock().now();
    let count = move |transaction: &mut Transaction<'_>| {
        let mut applied = Applied::default();
        for keys in revision.keys_by_message() {
            let Some((message, _)) = transaction.message(&keys[0].id)? else { continue };
            let context = Context { config: &config, message: &message, now };
            for row in &transaction.rows(revision.store, keys)? {
                let Some((ordinal, _)) = row.recipient() else { continue };
                let key = Key { id: message.id.clone(), ordinal };
                applied.count(&key, row, &transition(row, &(revision.input)(row), context));
            }
        }
        Ok(applied)
    };
    repository.inspect(count).await
}

pub fn apply(
    transaction: &mut Transaction<'_>,
    revision: &Revision,
    config: &Config,
    now: Timestamp,
) -> Result<Applied> {
    let mut applied = Applied::default();
    // The destinations at which a relay must look again, if these are the operator's changes.
    let mut touched = Vec::new();
    for keys in revision.keys_by_message() {
        let rows = transaction.lock_rows(revision.store, keys)?;
        let Some((message, body)) = transaction.message(&keys[0].id)? else { continue };
        let mut change = MessageChange::new(Context { config, message: &message, now }, &body);
        for row in &rows {
            let Some(recipient) = row.recipient() else { continue };
            if let Row::Queued(QueuedRecipient { claim: Some(_), progress, .. }) = row {
                touched.push(progress.destination.clone());
            }
            change.apply(transaction, recipient, row, &(revision.input)(row), &mut applied)?;
        }
        change.finish(transaction, &mut applied)?;
    }
    if applied.has_commands() {
        store_commands(transaction, &applied, revision.is_logged, now)?;
        touched.extend(applied.waiting.iter().map(|row| row.progress.destination.clone()));
        transaction.mark_changed(&touched, now)?;
        if applied.events.iter().any(|about| about.event == Event::Commanded(Command::Release)) {
            let processors: BTreeSet<&Name> = touched.iter().map(|at| &at.processor).collect();
            processors.into_iter().try_for_each(|processor| transaction.excuse_processor(processor, now))?;
        }
    }
    Ok(applied)
}

/// Stores the operator's commands, and counts what they led to. No relay need be running for that.
fn store_commands(transaction: &mut Transaction<'_>, applied: &Applied, is_logged: bool, now: Timestamp) -> Result<()> {
    for events in applied.events.chunk_by(|a, b| a.key == b.key) {
        let [RecipientEvent { key, recipient, event: Event::Commanded(command), .. }, ..] = events else { continue };
        let is_failure = events.iter().any(|about| about.event.counts_as() == Some(AttemptOutcome::Failed));
        let record =
            CommandRecord { key: key.clone(), recipient: recipient.to_string(), command: *command, is_failure };
        transaction.insert_command(&record, is_logged, now)?;
    }
    transaction.add_activity(applied.activity(), now)
}
