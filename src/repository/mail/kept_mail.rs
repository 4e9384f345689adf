//! Letting kept mail go for another offer. `retry::UnknownReply` says when, and how much.
//!
//! A kept recipient has `kept_for` set. Its `due_at` is `Timestamp::MAX` until it is let go.

use std::sync::Arc;

use super::rows::{self, Key};
use super::transitions::{Applied, Revision, Store, Terms, revise};
use crate::clock::Timestamp;
use crate::mail::QueueId;
use crate::queue::Input;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Sql, params};
use crate::repository::state::unknown_replies;
use crate::retry::{Name, Pair, Release, UnknownReply};

/// Recipients that are looked at to count the messages under way. Far more than a release lets go.
const MOST_COUNTED: u32 = 10_000;

impl Repository {
    /// Does what is due for each reply.
    pub async fn tend_kept_mail(&self, terms: &Terms) -> Result<Applied> {
        let now = self.clock.now();
        let query = "SELECT processor, signature FROM spool_unknown_reply WHERE wake_at <= ?1 ORDER BY 1, 2";
        let due: Vec<(Name, Name)> =
            self.read(move |sql| sql.all(query, params![now], |row| Ok((row.get()?, row.get()?)))).await?;
        let mut applied = Applied::default();
        for (processor, signature) in due {
            let terms = terms.clone();
            let clock = self.clock.clone();
            let exclusion = self.damage.exclusion();
            let tend = move |sql: &mut dyn Sql| {
                KeptMail { processor: &processor, signature: &signature, exclusion: &exclusion }.tend(
                    sql,
                    &terms,
                    clock.now(),
                )
            };
            applied.add(self.write(tend).await?);
        }
        Ok(applied)
    }
}

/// The mail that one gateway has refused with one reply.
struct KeptMail<'a> {
    processor: &'a Name,
    signature: &'a Name,
    exclusion: &'a str,
}

impl KeptMail<'_> {
    fn tend(&self, sql: &mut dyn Sql, terms: &Terms, now: Timestamp) -> Result<Applied> {
        let mut replies = unknown_replies::lock_and_read(sql, self.processor)?;
        let Some(reply) = replies.0.get_mut(self.signature) else { return Ok(Applied::default()) };
        let mut applied = Applied::default();
        if self.has_any(sql)? {
            let keys = self.next_to_go(sql, reply, terms, now)?;
            let revision =
                Revision { store: Store::Queue, keys, input: Arc::new(|_| Input::OfferAgain), is_logged: true };
            applied = revise(sql, &revision, terms, now)?;
        } else {
            reply.note_none_kept();
        }
        if reply.is_forgotten(now) {
            unknown_replies::delete(sql, self.processor, self.signature)?;
            replies.0.remove(self.signature);
        } else {
            unknown_replies::write(sql, self.processor, self.signature, reply, reply.wake_at())?;
        }
        applied.unknown_replies.push((self.processor.clone(), replies));
        Ok(applied)
    }

    fn next_to_go(
        &self,
        sql: &mut dyn Sql,
        reply: &mut UnknownReply,
        terms: &Terms,
        now: Timestamp,
    ) -> Result<Vec<Key>> {
        let under_way = self.count_under_way(sql)?;
        while let Some(release) = reply.next_release(under_way, terms.config.policy(self.processor), now) {
            let keys = self.find(sql, &release, &mut reply.last_turn)?;
            if !keys.is_empty() || under_way > 0 {
                return Ok(keys);
            }
            reply.finish_release(&release);
        }
        Ok(Vec::new())
    }

    fn has_any(&self, sql: &mut dyn Sql) -> Result<bool> {
        let query =
            "SELECT 1 FROM spool_recipient INDEXED BY spool_kept WHERE processor = ?1 AND kept_for = ?2 LIMIT 1";
        Ok(sql.value::<i64>(query, params![self.processor, self.signature])?.is_some())
    }

    fn count_under_way(&self, sql: &mut dyn Sql) -> Result<usize> {
        let query = format!(
            "SELECT count(DISTINCT id) FROM (SELECT id FROM spool_recipient INDEXED BY spool_kept
                WHERE processor = ?1 AND kept_for = ?2 AND state IN ('sending', 'waiting') AND due_at < ?3{}
                LIMIT ?4) AS let_go",
            self.exclusion
        );
        let count = sql.value::<u32>(&query, params![self.processor, self.signature, Timestamp::MAX, MOST_COUNTED])?;
        Ok(count.unwrap_or(0) as usize)
    }

    /// In order. A message's kept recipients go together.
    fn find(&self, sql: &mut dyn Sql, release: &Release, last_turn: &mut Option<Pair>) -> Result<Vec<Key>> {
        let pairs = match release.pair {
            Some(proven) => vec![proven],
            None => self.next_pairs(sql, release.messages, last_turn)?,
        };
        let mut keys = Vec::new();
        for pair in &pairs {
            keys.extend(self.oldest(sql, release, Some(*pair), release.messages / pairs.len())?);
        }
        if keys.is_empty() && release.pair.is_none() {
            keys = self.oldest(sql, release, None, release.messages)?;
        }
        keys.sort();
        keys.dedup();
        Ok(keys)
    }

    /// Up to `most` pairs that have kept mail, going round from the one whose turn was last.
    fn next_pairs(&self, sql: &mut dyn Sql, most: usize, last_turn: &mut Option<Pair>) -> Result<Vec<Pair>> {
        let query = "SELECT kept_pair FROM spool_recipient INDEXED BY spool_kept_by_pair
            WHERE processor = ?1 AND kept_for = ?2 AND kept_pair > ?3 ORDER BY kept_pair LIMIT 1";
        let mut first_after = |after: i64| sql.value::<i64>(query, params![self.processor, self.signature, after]);
        let mut pairs = Vec::new();
        while pairs.len() < most {
            let next = match first_after(last_turn.map_or(i64::MIN, |pair| pair.0))? {
                Some(next) => Some(Pair(next)),
                None => first_after(i64::MIN)?.map(Pair),
            };
            match next {
                Some(pair) if !pairs.contains(&pair) => pairs.push(pair),
                Some(_) | None => break,
            }
            *last_turn = next;
        }
        Ok(pairs)
    }

    /// The recipients of the `messages` that were refused longest ago.
    fn oldest(&self, sql: &mut dyn Sql, release: &Release, pair: Option<Pair>, messages: usize) -> Result<Vec<Key>> {
        let (index, of_pair) = match pair {
            Some(_) => ("spool_kept_by_pair", "kept_pair = ?6"),
            None => ("spool_kept", "CAST(?6 AS BIGINT) IS NULL"),
        };
        let pair = pair.map(|pair| pair.0);
        let waits = format!(
            "processor = ?1 AND kept_for = ?2 AND state = 'waiting' AND due_at = ?3 AND failed_at <= ?4{}",
            self.exclusion
        );
        let oldest = format!(
            "SELECT id FROM spool_recipient INDEXED BY {index} WHERE {waits} AND {of_pair} ORDER BY failed_at LIMIT ?5"
        );
        let messages = messages as u64;
        let values = params![self.processor, self.signature, Timestamp::MAX, release.refused_by, messages, pair];
        let ids: Vec<QueueId> = sql.all(&oldest, values, |row| row.get())?;
        // Within CASE, the condition cannot lead the query off the primary key.
        let of_message = format!(
            "SELECT id, ordinal FROM spool_recipient
             WHERE id = ?5 AND CASE WHEN {waits} AND kept_pair = coalesce(?6, kept_pair) THEN true END"
        );
        let proven = release.pair.map(|pair| pair.0);
        let mut keys = Vec::new();
        for id in ids {
            let values = params![self.processor, self.signature, Timestamp::MAX, release.refused_by, id, proven];
            keys.extend(sql.all(&of_message, values, rows::key)?);
        }
        Ok(keys)
    }
}
