//! Counting sends against a processor's rates. A send counts from when it ends, so that no window
//! at the hop holds too many, however long each took to get there.

use std::time::Duration;

use super::error::Result;
use super::rows::Delivery;
use super::sql::{Sql, params};
use crate::clock::Timestamp;
use crate::queue::Token;
use crate::retry::{Name, Rate, RateUnit};

/// A send in flight may give its share of a rate back, so the rate is asked again this soon.
const ASK_AGAIN: Duration = Duration::from_millis(250);

/// How much of its share a send turned out to use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RateUse {
    /// It never reached the hop.
    Nothing,
    /// One message, and this many recipients that the hop took or refused.
    Message { recipients: u32 },
}

/// What the rates allow right now.
pub struct Allowance {
    pub messages: u32,
    recipients: u32,
}

impl Allowance {
    pub fn read(sql: &mut dyn Sql, processor: &Name, rates: &[Rate], now: Timestamp) -> Result<Self> {
        let mut allowance = Self { messages: u32::MAX, recipients: u32::MAX };
        if let Some(longest) = rates.iter().map(|rate| rate.window).max() {
            sql.run("SELECT 1 FROM spool_processor WHERE name = ?1 /*pg FOR UPDATE */", params![processor])?;
            sql.run("DELETE FROM spool_send WHERE processor = ?1 AND sent_at < ?2", params![processor, now - longest])?;
        }
        for rate in rates {
            let left =
                if rate.unit == RateUnit::Messages { &mut allowance.messages } else { &mut allowance.recipients };
            *left = rate.limit.saturating_sub(used(sql, processor, rate, now)?.0).min(*left);
        }
        Ok(allowance)
    }

    pub fn is_spent(&self) -> bool {
        self.messages == 0 || self.recipients == 0
    }

    /// Leaves in `delivery` only the recipients that fit.
    pub fn spend(&mut self, delivery: &mut Delivery) {
        delivery.recipients.truncate(self.recipients as usize);
        self.recipients -= delivery.recipients.len() as u32;
        self.messages = self.messages.saturating_sub(1);
    }

    /// If nothing is left, finds when the rates next allow a send, and notes that for the views.
    pub fn note_wait(
        &self,
        sql: &mut dyn Sql,
        processor: &Name,
        rates: &[Rate],
        now: Timestamp,
    ) -> Result<Option<Timestamp>> {
        if !self.is_spent() {
            // A share that was given back ends a noted wait early.
            let clear = "UPDATE spool_processor SET rate_until = NULL WHERE name = ?1 AND rate_until > ?2";
            return if rates.is_empty() { Ok(None) } else { sql.run(clear, params![processor, now]).map(|()| None) };
        }
        let mut until = None;
        for rate in rates {
            let (used, oldest) = used(sql, processor, rate, now)?;
            let free_at = Some(oldest + rate.window + Duration::from_millis(1));
            if used >= rate.limit && free_at > until {
                until = free_at;
                sql.run(
                    "UPDATE spool_processor SET rate = ?2, rate_until = ?3 WHERE name = ?1",
                    params![processor, rate.to_string(), until],
                )?;
            }
        }
        let in_flight = "SELECT 1 FROM spool_send WHERE processor = ?1 AND sent_at = ?2 LIMIT 1";
        let is_sending = until.is_some() && sql.value::<i64>(in_flight, params![processor, Timestamp::MAX])?.is_some();
        Ok(if is_sending { until.min(Some(now + ASK_AGAIN)) } else { until })
    }
}

/// How much of a rate is in use, and when the oldest send in its window ended.
fn used(sql: &mut dyn Sql, processor: &Name, rate: &Rate, now: Timestamp) -> Result<(u32, Timestamp)> {
    let query = "SELECT count(*), CAST(sum(recipients) AS BIGINT), min(sent_at) FROM spool_send
                 WHERE processor = ?1 AND sent_at >= ?2";
    let row =
        sql.first(query, params![processor, now - rate.window], |row| Ok((row.get()?, row.get()?, row.get()?)))?;
    let (messages, recipients, oldest): (Option<u32>, Option<u32>, Option<Timestamp>) = row.unwrap_or_default();
    let used = if rate.unit == RateUnit::Messages { messages } else { recipients };
    Ok((used.unwrap_or(0), oldest.map_or(now, |oldest| oldest.min(now))))
}

/// A send in flight is dated in the far future.
pub fn begin(sql: &mut dyn Sql, delivery: &Delivery) -> Result<()> {
    let Delivery { message, destination, claim, recipients, .. } = delivery;
    sql.run(
        "INSERT INTO spool_send (id, token, processor, sent_at, recipients) VALUES (?1, ?2, ?3, ?4, ?5)",
        params![message.id, claim.token, destination.processor, Timestamp::MAX, recipients.len() as u64],
    )
}

pub fn settle(sql: &mut dyn Sql, delivery: &Delivery, used: RateUse, now: Timestamp) -> Result<()> {
    let (id, token) = (&delivery.message.id, delivery.claim.token);
    match used {
        RateUse::Message { recipients } => sql.run(
            "UPDATE spool_send SET sent_at = ?3, recipients = ?4 WHERE id = ?1 AND token = ?2",
            params![id, token, now, recipients],
        ),
        RateUse::Nothing => sql.run("DELETE FROM spool_send WHERE id = ?1 AND token = ?2", params![id, token]),
    }
}

/// Gives back the shares of a claim under which nothing was sent.
pub fn cancel(sql: &mut dyn Sql, token: Token) -> Result<()> {
    sql.run("DELETE FROM spool_send WHERE token = ?1", params![token])
}

/// A send that was cut off may have reached the hop, so it counts.
pub fn settle_orphans(sql: &mut dyn Sql, now: Timestamp) -> Result<()> {
    sql.run(
        "UPDATE spool_send SET sent_at = ?1 WHERE processor IN (SELECT name FROM spool_processor) AND sent_at = ?2
         AND NOT EXISTS (SELECT 1 FROM spool_recipient r WHERE r.id = spool_send.id AND r.claim = spool_send.token)",
        params![now, Timestamp::MAX],
    )
}
