//! When the mail behind a gateway's rate gets its turn. The views read `next_attempt_at` from these marks.

use crate::clock::Timestamp;
use crate::mail::QueueId;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::params;
use crate::retry::{Name, Rate};

/// How far into a backlog turns are worked out. Mail beyond it shows the last turn that is known.
const MOST_READ: u32 = 200_000;
/// A new mark is made when the wait has grown by this part, which bounds the marks to about a thousand.
const PRECISION: u32 = 100;

impl Repository {
    /// Works out the turns of a gateway's due mail. `opens_at` is when its `rates` next allow a send.
    pub async fn mark_turns(&self, processor: Name, rates: Vec<Rate>, opens_at: Timestamp) -> Result<()> {
        let name = processor.clone();
        let query = "SELECT due_at, id FROM spool_recipient INDEXED BY spool_by_due
            WHERE state = 'waiting' AND processor = ?1 AND domain = '' AND due_at <= ?2 ORDER BY due_at, id LIMIT ?3";
        let marks = self.search(move |sql| {
            let mut marks: Vec<(Timestamp, QueueId, Timestamp)> = Vec::new();
            let mut last_id = None;
            let mut messages = 0;
            let mut recipients = 0;
            sql.each(query, params![name, opens_at, MOST_READ], &mut |row| {
                let due_at = row.get()?;
                let id: QueueId = row.get()?;
                if last_id.as_ref() != Some(&id) {
                    let wait = Rate::wait_behind(&rates, messages, recipients);
                    let marked = marks.last().map(|(_, _, turn_at)| turn_at.since(opens_at)).unwrap_or_default();
                    if wait > marked + marked / PRECISION {
                        marks.push((due_at, id.clone(), opens_at + wait));
                    }
                    messages += 1;
                    last_id = Some(id);
                }
                recipients += 1;
                Ok(())
            })?;
            Ok(marks)
        });
        let marks = marks.await?;
        self.write(move |sql| {
            sql.run("DELETE FROM spool_turn WHERE processor = ?1", params![processor])?;
            let insert = "INSERT INTO spool_turn (processor, due_at, id, turn_at) VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING";
            marks.iter().try_for_each(|(due_at, id, turn_at)| sql.run(insert, params![processor, due_at, id, turn_at]))
        })
        .await
    }

    /// How many recipients wait at a gateway, from the counters.
    pub async fn count_waiting(&self, processor: Name) -> Result<u64> {
        let query = "SELECT CAST(sum(recipients) AS BIGINT) FROM spool_tally WHERE processor = ?1 AND domain = '' AND class NOT IN ('held', 'local')";
        Ok(self.read(move |sql| sql.value(query, params![processor])).await?.unwrap_or(0))
    }
}
