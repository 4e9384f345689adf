//! Each recipient's row of the `history` view, and the hooks' events that carry it.

use serde::Serialize;

use super::rows;
use crate::clock::Timestamp;
use crate::config::HookEvent;
use crate::mail::{Message, Recipient};
use crate::queue::{AttemptOutcome, AttemptRecord, Command, Context, Event, Handling, Row};
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Sql, params};
use crate::repository::state::outbox;
use crate::retry::Name;
use crate::string_enum::string_enum;

string_enum! {
    /// The `outcome` of a row of history.
    pub enum HistoryOutcome {
        Queued = "queued",
        Held = "held",
        Delivered = "delivered",
        Failed = "failed",
        Dropped = "dropped",
        Deleted = "deleted",
    }
}

impl HistoryOutcome {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Held)
    }
}

/// With the columns of the view.
#[derive(Serialize)]
pub struct Entry<'a> {
    id: &'a str,
    sender: &'a str,
    recipient: &'a str,
    subject: Option<&'a str>,
    message_id: Option<&'a str>,
    size: u64,
    username: Option<&'a str>,
    client: Option<String>,
    received_at: Timestamp,
    outcome: HistoryOutcome,
    finished_at: Option<Timestamp>,
    attempts: u64,
    remote: Option<&'a str>,
    tls: Option<&'a str>,
    reply: Option<&'a str>,
    original_recipient: Option<&'a str>,
    rule: Option<&'a str>,
}

impl<'a> Entry<'a> {
    pub fn accepted(message: &'a Message, recipient: &'a Recipient, is_held: bool) -> Self {
        Self {
            id: message.id.as_str(),
            sender: message.envelope.sender_text(),
            recipient: recipient.address.as_str(),
            subject: message.subject.as_deref(),
            message_id: message.message_id.as_deref(),
            size: message.size,
            username: message.envelope.user.as_deref(),
            client: message.envelope.client.map(|ip| ip.to_string()),
            received_at: message.received_at,
            outcome: if is_held { HistoryOutcome::Held } else { HistoryOutcome::Queued },
            finished_at: None,
            attempts: 0,
            remote: None,
            tls: None,
            reply: None,
            original_recipient: recipient.original.as_deref(),
            rule: recipient.rules.as_deref(),
        }
    }

    pub fn discarded(message: &'a Message, recipient: &'a Recipient) -> Self {
        Self {
            outcome: HistoryOutcome::Dropped,
            finished_at: Some(message.received_at),
            ..Self::accepted(message, recipient, false)
        }
    }

    /// Puts the event into the outbox of each of `hooks`.
    pub fn announce<'h>(
        &self,
        sql: &mut dyn Sql,
        event: HookEvent,
        hooks: impl IntoIterator<Item = &'h Name>,
        message: &Message,
        now: Timestamp,
    ) -> Result<()> {
        for hook in hooks.into_iter().filter(|_| !message.envelope.is_bounce()) {
            let reply = self.reply.map(|reply| format!(": {reply}")).unwrap_or_default();
            let sender = if self.sender.is_empty() { "nobody" } else { self.sender };
            let text = format!("Mail {} from {sender} to {} {}{reply}", self.id, self.recipient, event.as_str());
            outbox::add(sql, hook, &message.id, &outbox::body(event, &text, self, now), now)?;
        }
        Ok(())
    }

    pub fn store(&self, sql: &mut dyn Sql, ordinal: u32) -> Result<()> {
        let outcome = self.outcome.as_str();
        #[rustfmt::skip]
        let values = params![
            self.id, ordinal, self.sender, self.recipient, self.subject, self.message_id, self.size, self.username,
            self.client, self.received_at, outcome, self.finished_at, self.attempts, self.remote,
            self.tls, self.reply, self.original_recipient, self.rule
        ];
        sql.run(
            "INSERT INTO spool_history (id, ordinal, sender, recipient, subject, message_id, size, username, client,
                received_at, outcome, finished_at, attempts, remote, tls, reply, original_recipient, rule)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18)
             ON CONFLICT DO NOTHING",
            values,
        )
    }
}

/// Keeps the history in step with one event of the recipient whose row was `old`.
pub fn note(sql: &mut dyn Sql, context: Context<'_>, ordinal: u32, old: &Row, event: &Event) -> Result<()> {
    let Context { config, message, now } = context;
    match event {
        Event::Commanded(Command::Replay) => {
            return sql.run("DELETE FROM spool_history WHERE id = ?1 AND ordinal = ?2", params![message.id, ordinal]);
        }
        Event::Void { attempt } if attempt.outcome == AttemptOutcome::Delivered => {
            return arrived_anyway(sql, context, ordinal, attempt);
        }
        _ => {}
    }
    let Row::Queued(row) = old else { return Ok(()) };
    let waiting = if row.hold.is_some() { HistoryOutcome::Held } else { HistoryOutcome::Queued };
    let (outcome, attempts, last_error) = match event {
        Event::Delivered { .. } => (HistoryOutcome::Delivered, row.progress.attempts + 1, &None),
        Event::Deferred { attempts, .. } | Event::Kept { attempts, .. } => (waiting, *attempts, &None),
        Event::GivenUp { handling, attempts, last_error, .. } => match handling {
            Handling::Fallback => (waiting, *attempts, last_error),
            Handling::Held => (HistoryOutcome::Held, *attempts, last_error),
            Handling::DeadLetter => (HistoryOutcome::Failed, *attempts, last_error),
            Handling::Dropped => (HistoryOutcome::Dropped, *attempts, last_error),
        },
        Event::Commanded(Command::Delete) => (HistoryOutcome::Deleted, row.progress.attempts, &row.progress.last_error),
        _ => return Ok(()),
    };
    let attempt = event.attempt();
    let entry = Entry {
        outcome,
        finished_at: outcome.is_final().then_some(now),
        attempts,
        remote: attempt.and_then(|attempt| attempt.remote.as_deref()),
        tls: attempt.and_then(|attempt| attempt.tls),
        reply: attempt.map(|attempt| attempt.reply.as_str()).or(last_error.as_deref()),
        ..Entry::accepted(message, &row.recipient, false)
    };
    if outcome.is_final() {
        entry.store(sql, ordinal)?;
    }
    let event = match event.counts_as() {
        Some(AttemptOutcome::Delivered) => HookEvent::Delivered,
        Some(AttemptOutcome::Deferred) => HookEvent::Deferred,
        Some(AttemptOutcome::Failed) => HookEvent::Failed,
        None => return Ok(()),
    };
    entry.announce(sql, event, config.hooks_for(event), message, now)
}

/// It was deleted while it was being sent.
fn arrived_anyway(sql: &mut dyn Sql, context: Context<'_>, ordinal: u32, attempt: &AttemptRecord) -> Result<()> {
    let Context { config, message, now } = context;
    let updated = sql.first(
        "UPDATE spool_history SET outcome = 'delivered', finished_at = ?3, attempts = attempts + 1, remote = ?4, tls = ?5,
                                  reply = ?6
         WHERE id = ?1 AND ordinal = ?2 AND outcome = 'deleted'
         RETURNING recipient, CAST(NULL AS TEXT), CAST(NULL AS TEXT), original_recipient, rule, attempts",
        params![message.id, ordinal, attempt.at, attempt.remote, attempt.tls, attempt.reply],
        |row| Ok((rows::recipient(row)?, row.get()?)),
    )?;
    let Some((recipient, attempts)) = updated else { return Ok(()) };
    let entry = Entry {
        outcome: HistoryOutcome::Delivered,
        finished_at: Some(attempt.at),
        attempts,
        remote: attempt.remote.as_deref(),
        tls: attempt.tls,
        reply: Some(&attempt.reply),
        ..Entry::accepted(message, &recipient, false)
    };
    entry.announce(sql, HookEvent::Delivered, config.hooks_for(HookEvent::Delivered), message, now)
}
