//! Messages and recipients, to and from their rows.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::bodies::{self, Body};
use crate::clock::Timestamp;
use crate::mail::{Address, Envelope, Message, Notify, QueueId, Recipient, Return};
use crate::queue::{Claim, DeadLetter, Hold, Progress, QueuedRecipient};
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, Value, params};
use crate::retry::{Destination, Kept, Name, Pair};

pub const MESSAGE: &str = "m.id, m.sender, m.eight_bit, m.smtputf8, m.ret, m.envid, m.client, m.login, \
    m.subject, m.message_id, m.author, m.send_as, m.size, m.recipients, m.received_at, m.chunks";
pub const QUEUED: &str = "r.ordinal, r.address, r.notify, r.orcpt, r.original, r.rules, r.priority, \
    r.token, r.node, r.claim, r.held_by, r.routed_to, \
    r.policy, r.processor, r.domain, r.attempts, r.started_at, r.failed_at, r.scheduled_at, r.due_at, r.gives_up_at, \
    r.expires_at, r.warn_at, r.is_warned, r.deferral, r.kept_for, r.kept_pair, r.kept_at, r.original_error, r.last_error";
pub const DEAD: &str = "x.ordinal, x.address, x.notify, x.orcpt, x.original, x.rules, \
    x.processor, x.source_processor, x.domain, x.cause, \
    x.attempts, x.failed_at, x.original_error, x.last_error";

/// In `held_by`. No processor's name has it.
const RULE_MARK: char = '#';

/// Names one recipient of one message.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub id: QueueId,
    pub ordinal: u32,
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.id, self.ordinal)
    }
}

/// A message, and those of its recipients that go to one destination together under one claim.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub message: Arc<Message>,
    pub body: Body,
    pub destination: Destination,
    pub claim: Claim,
    /// At this time none of the recipients was held, and the destination was not paused.
    pub checked_at: Instant,
    pub recipients: Vec<QueuedRecipient>,
}

impl Delivery {
    /// A transaction may begin this long after `checked_at`. After that, the repository is asked again.
    pub const CHECK_LASTS: Duration = Duration::from_millis(500);
}

pub fn key(row: &mut Fields<'_>) -> Result<Key> {
    Ok(Key { id: row.get()?, ordinal: row.get()? })
}

pub fn destination(row: &mut Fields<'_>) -> Result<Destination> {
    Ok(Destination { processor: row.get()?, domain: row.get()? })
}

pub fn insert_message(sql: &mut dyn Sql, message: &Message, body: &Body) -> Result<()> {
    let Message { id, envelope, subject, message_id, author, send_as, size, recipients, received_at } = message;
    let send_as = send_as.as_ref().map(Address::as_str);
    let Envelope { eight_bit, smtputf8, envid, user, .. } = envelope;
    let sender = envelope.sender_text();
    let ret = envelope.ret.map(Return::as_str);
    let client = envelope.client.map(|ip| ip.to_string());
    let chunks = body.chunks;
    #[rustfmt::skip]
    let values = params![
        id, sender, eight_bit, smtputf8, ret, envid, client, user,
        subject, message_id, author, size, recipients, received_at, chunks, send_as
    ];
    sql.run(
        "INSERT INTO spool_message (id, sender, eight_bit, smtputf8, ret, envid, client, login,
             subject, message_id, author, size, recipients, received_at, chunks, send_as)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16)",
        values,
    )
}

/// Reads the columns of `MESSAGE`.
pub fn message(row: &mut Fields<'_>) -> Result<(Message, Body)> {
    let message = Message {
        id: row.get()?,
        envelope: Envelope {
            sender: Some(row.get::<String>()?).filter(|text| !text.is_empty()).map(Address::stored),
            eight_bit: row.get()?,
            smtputf8: row.get()?,
            ret: row.get::<Option<String>>()?.and_then(|word| Return::parse(&word)),
            envid: row.get()?,
            client: row.get::<Option<String>>()?.and_then(|ip| ip.parse().ok()),
            user: row.get()?,
        },
        subject: row.get()?,
        message_id: row.get()?,
        author: row.get()?,
        send_as: row.get::<Option<String>>()?.map(Address::stored),
        size: row.get()?,
        recipients: row.get()?,
        received_at: row.get()?,
    };
    let body = Body { id: message.id.clone(), chunks: row.get()?, first_chunk: None };
    Ok((message, body))
}

pub fn read_message(sql: &mut dyn Sql, id: &QueueId) -> Result<Option<(Message, Body)>> {
    sql.first(&format!("SELECT {MESSAGE} FROM spool_message m WHERE id = ?1"), params![id], message)
}

pub fn recipient(row: &mut Fields<'_>) -> Result<Recipient> {
    Ok(Recipient {
        address: Address::stored(row.get()?),
        notify: row.get::<Option<String>>()?.and_then(|words| Notify::parse(&words)),
        orcpt: row.get()?,
        original: row.get()?,
        rules: row.get()?,
    })
}

/// Reads the columns of `QUEUED`.
pub fn queued(row: &mut Fields<'_>) -> Result<QueuedRecipient> {
    let hold = |by: Name| match by.strip_prefix(RULE_MARK) {
        Some(rule) => Hold::Rule(rule.into()),
        None if by.is_empty() => Hold::Operator,
        None => Hold::Processor(by),
    };
    Ok(QueuedRecipient {
        ordinal: row.get()?,
        recipient: recipient(row)?,
        priority: row.get()?,
        version: row.get()?,
        claim: Option::zip(row.get()?, row.get()?).map(|(node, token)| Claim { node, token }),
        hold: row.get::<Option<Name>>()?.map(hold),
        progress: Progress {
            routed_to: row.get()?,
            policy: row.get()?,
            destination: destination(row)?,
            attempts: row.get()?,
            started_at: row.get()?,
            failed_at: row.get()?,
            scheduled_at: row.get()?,
            due_at: row.get()?,
            gives_up_at: row.get()?,
            expires_at: row.get()?,
            warn_at: row.get()?,
            is_warned: row.get()?,
            deferral: row.get()?,
            kept: kept(row)?,
            original_error: row.get()?,
            last_error: row.get()?,
        },
    })
}

fn kept(row: &mut Fields<'_>) -> Result<Option<Kept>> {
    let reply: Option<Name> = row.get()?;
    let pair: Option<i64> = row.get()?;
    let since: Option<Timestamp> = row.get()?;
    Ok(reply.map(|reply| Kept { reply, pair: Pair(pair.unwrap_or_default()), since: since.unwrap_or_default() }))
}

/// The rows `r` that `rest` selects, which begins after `FROM spool_recipient r`.
pub fn all_queued(sql: &mut dyn Sql, rest: &str, params: &[Value<'_>]) -> Result<Vec<(QueueId, QueuedRecipient)>> {
    let query = format!("SELECT r.id, {QUEUED} FROM spool_recipient r {rest}");
    sql.all(&query, params, |row| Ok((row.get()?, queued(row)?)))
}

pub fn insert_queued(sql: &mut dyn Sql, id: &QueueId, row: &QueuedRecipient) -> Result<()> {
    const INSERT: &str = "INSERT INTO spool_recipient (token, state, node, claim, held_by, routed_to, policy,
            processor, domain, attempts, started_at, failed_at, scheduled_at, due_at, gives_up_at, expires_at,
            warn_at, is_warned, deferral, original_error, last_error, alarm_at, kept_for, kept_pair, kept_at,
            id, ordinal, address, notify, orcpt, original, rules, priority)
        VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19, ?20, ?21, ?22,
            ?23, ?24, ?25, ?26, ?27, ?28, ?29, ?30, ?31, ?32, ?33)";
    let Recipient { address, notify, orcpt, original, rules } = &row.recipient;
    let notify = notify.map(|notify| notify.to_string());
    with_state(
        row,
        params![id, row.ordinal, address.as_str(), notify, orcpt, original, rules, row.priority],
        |values| sql.run(INSERT, values),
    )
}

/// Fails as `Overtaken` unless the stored row is still `old`.
pub fn update_queued(sql: &mut dyn Sql, id: &QueueId, old: &QueuedRecipient, new: &QueuedRecipient) -> Result<()> {
    const UPDATE: &str = "UPDATE spool_recipient SET token = ?1, state = ?2, node = ?3, claim = ?4, held_by = ?5,
            routed_to = ?6, policy = ?7, processor = ?8, domain = ?9, attempts = ?10, started_at = ?11,
            failed_at = ?12, scheduled_at = ?13, due_at = ?14, gives_up_at = ?15, expires_at = ?16, warn_at = ?17,
            is_warned = ?18, deferral = ?19, original_error = ?20, last_error = ?21, alarm_at = ?22,
            kept_for = ?23, kept_pair = ?24, kept_at = ?25
        WHERE id = ?26 AND ordinal = ?27 AND token = ?28 AND claim IS NOT DISTINCT FROM ?29";
    let claim = old.claim.map(|claim| claim.token);
    with_state(new, params![id, old.ordinal, old.version, claim], |values| sql.run_on_one(UPDATE, values))
}

/// As `update_queued`, where the rows differ only by `new`'s claim. It leaves more indexes alone.
pub fn update_claimed(sql: &mut dyn Sql, id: &QueueId, old: &QueuedRecipient, new: &QueuedRecipient) -> Result<()> {
    let (node, claim) = new.claim.map(|claim| (claim.node, claim.token)).unzip();
    sql.run_on_one(
        "UPDATE spool_recipient SET token = ?1, state = 'sending', node = ?2, claim = ?3
         WHERE id = ?4 AND ordinal = ?5 AND token = ?6 AND claim IS NULL",
        params![new.version, node, claim, id, old.ordinal, old.version],
    )
}

/// Fails as `Overtaken` unless the stored row is still `old`.
pub fn delete_queued(sql: &mut dyn Sql, id: &QueueId, old: &QueuedRecipient) -> Result<()> {
    sql.run_on_one(
        "DELETE FROM spool_recipient WHERE id = ?1 AND ordinal = ?2 AND token = ?3 AND claim IS NOT DISTINCT FROM ?4",
        params![id, old.ordinal, old.version, old.claim.map(|claim| claim.token)],
    )
}

/// Gives `run` the 25 values of a row that can change, and then `rest`.
fn with_state(row: &QueuedRecipient, rest: &[Value<'_>], run: impl FnOnce(&[Value<'_>]) -> Result<()>) -> Result<()> {
    let state = match (&row.claim, &row.hold) {
        (Some(_), _) => "sending",
        (None, Some(_)) => "held",
        (None, None) => "waiting",
    };
    let held_by = row.hold.as_ref().map(|hold| match hold {
        Hold::Operator => String::new(),
        Hold::Processor(name) => name.to_string(),
        Hold::Rule(name) => format!("{RULE_MARK}{name}"),
    });
    let (node, claim) = row.claim.map(|claim| (claim.node, claim.token)).unzip();
    let p = &row.progress;
    let alarm_at = p.alarm_at();
    let kept_for = p.kept.as_ref().map(|kept| &kept.reply);
    let kept_pair = p.kept.as_ref().map(|kept| kept.pair.0);
    let kept_at = p.kept.as_ref().map(|kept| kept.since);
    #[rustfmt::skip]
    let values: &[Value<'_>] = params![
        row.version, state, node, claim, held_by, p.routed_to, p.policy, p.destination.processor, p.destination.domain,
        p.attempts, p.started_at, p.failed_at, p.scheduled_at, p.due_at, p.gives_up_at, p.expires_at, p.warn_at,
        p.is_warned, p.deferral, p.original_error, p.last_error, alarm_at, kept_for, kept_pair, kept_at
    ];
    run(&[values, rest].concat())
}

/// Reads the columns of `DEAD`.
pub fn dead(row: &mut Fields<'_>) -> Result<DeadLetter> {
    Ok(DeadLetter {
        ordinal: row.get()?,
        recipient: recipient(row)?,
        processor: row.get()?,
        source: destination(row)?,
        cause: row.get()?,
        attempts: row.get()?,
        failed_at: row.get()?,
        original_error: row.get()?,
        last_error: row.get()?,
    })
}

pub fn insert_dead(sql: &mut dyn Sql, id: &QueueId, letter: &DeadLetter) -> Result<()> {
    let DeadLetter { ordinal, recipient, processor, source, cause, attempts, failed_at, .. } = letter;
    let address = recipient.address.as_str();
    let notify = recipient.notify.map(|notify| notify.to_string());
    #[rustfmt::skip]
    let values = params![
        id, ordinal, address, notify, recipient.orcpt, processor, source.processor, source.domain,
        cause, attempts, failed_at, letter.original_error, letter.last_error, recipient.original, recipient.rules
    ];
    sql.run(
        "INSERT INTO spool_dead (id, ordinal, address, notify, orcpt, processor, source_processor, domain,
             cause, attempts, failed_at, original_error, last_error, original, rules)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15)",
        values,
    )
}

pub fn delete_dead(sql: &mut dyn Sql, id: &QueueId, ordinal: u32) -> Result<()> {
    sql.run_on_one("DELETE FROM spool_dead WHERE id = ?1 AND ordinal = ?2", params![id, ordinal])
}

/// Two relays that each end one of a message's last two recipients must not both think that the
/// other's is left.
pub fn lock_message(sql: &mut dyn Sql, id: &QueueId) -> Result<()> {
    sql.run("SELECT 1 FROM spool_message WHERE id = ?1 /*pg FOR UPDATE */", params![id])
}

pub fn delete_message_if_finished(sql: &mut dyn Sql, id: &QueueId) -> Result<()> {
    sql.run(
        "DELETE FROM spool_message WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM spool_recipient WHERE id = ?1)
         AND NOT EXISTS (SELECT 1 FROM spool_dead WHERE id = ?1)
         AND NOT EXISTS (SELECT 1 FROM spool_notice WHERE id = ?1)",
        params![id],
    )?;
    bodies::delete_if_unused(sql, id)
}
