//! Finding the mail that is kept for one reply of one gateway.
//!
//! A kept recipient has `kept_for` set. Its `due_at` is `Timestamp::MAX` until it is let go.

use super::rows::{self, Key};
use crate::clock::Timestamp;
use crate::mail::QueueId;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::params;
use crate::repository::backend::transaction::Transaction;
use crate::retry::{Name, Pair, Release};

/// Recipients that are looked at to count the messages under way. This is far more than a release lets go.
const MOST_COUNTED: u32 = 10_000;

/// Names one reply of one gateway.
#[derive(Clone, Debug)]
pub struct KeptFor {
    pub processor: Name,
    pub signature: Name,
}

impl Transaction<'_> {
    pub fn has_kept_mail(&mut self, reply: &KeptFor) -> Result<bool> {
        let query =
            "SELECT 1 FROM spool_recipient INDEXED BY spool_kept WHERE processor = ?1 AND kept_for = ?2 LIMIT 1";
        Ok(self.sql.value::<i64>(query, params![reply.processor, reply.signature])?.is_some())
    }

    /// How many kept messages have been let go, and are due or being sent.
    pub fn count_kept_under_way(&mut self, reply: &KeptFor) -> Result<usize> {
        let query = format!(
            "SELECT count(DISTINCT id) FROM (SELECT id FROM spool_recipient INDEXED BY spool_kept
                WHERE processor = ?1 AND kept_for = ?2 AND state IN ('sending', 'waiting') AND due_at < ?3{}
                LIMIT ?4) AS let_go",
            self.exclusion
        );
        let values = params![reply.processor, reply.signature, Timestamp::MAX, MOST_COUNTED];
        Ok(self.sql.value::<u32>(&query, values)?.unwrap_or(0) as usize)
    }

    /// The first pair of sender and domain after `after` that has kept mail.
    pub fn next_kept_pair(&mut self, reply: &KeptFor, after: Option<Pair>) -> Result<Option<Pair>> {
        let query = "SELECT kept_pair FROM spool_recipient INDEXED BY spool_kept_by_pair
            WHERE processor = ?1 AND kept_for = ?2 AND kept_pair > ?3 ORDER BY kept_pair LIMIT 1";
        let after = after.map_or(i64::MIN, |pair| pair.0);
        Ok(self.sql.value(query, params![reply.processor, reply.signature, after])?.map(Pair))
    }

    /// Finds the `messages` of `pair`, or of any pair, that were refused longest ago.
    /// Gives each one's recipients that `release` applies to.
    pub fn oldest_kept(
        &mut self,
        reply: &KeptFor,
        release: &Release,
        pair: Option<Pair>,
        messages: usize,
    ) -> Result<Vec<Key>> {
        let KeptFor { processor, signature } = reply;
        let (index, of_pair) = match pair {
            Some(_) => ("spool_kept_by_pair", "kept_pair = ?6"),
            None => ("spool_kept", "CAST(?6 AS BIGINT) IS NULL"),
        };
        let waits = format!(
            "processor = ?1 AND kept_for = ?2 AND state = 'waiting' AND due_at = ?3 AND failed_at <= ?4{}",
            self.exclusion
        );
        let oldest = format!(
            "SELECT id FROM spool_recipient INDEXED BY {index} WHERE {waits} AND {of_pair} ORDER BY failed_at LIMIT ?5"
        );
        let pair = pair.map(|pair| pair.0);
        let messages = messages as u64;
        let values = params![processor, signature, Timestamp::MAX, release.refused_by, messages, pair];
        let ids: Vec<QueueId> = self.sql.all(&oldest, values, |row| row.get())?;
        // CASE hides the condition from the planner, which would leave the primary key for a long index.
        let of_message = format!(
            "SELECT id, ordinal FROM spool_recipient
             WHERE id = ?5 AND CASE WHEN {waits} AND kept_pair = coalesce(?6, kept_pair) THEN true END"
        );
        let proven = release.pair.map(|pair| pair.0);
        let mut keys = Vec::new();
        for id in ids {
            let values = params![processor, signature, Timestamp::MAX, release.refused_by, id, proven];
            keys.extend(self.sql.all(&of_message, values, rows::key)?);
        }
        Ok(keys)
    }
}
