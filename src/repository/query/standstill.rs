//! Finding mail that is due and has not left, whatever the scheduler thinks of it.

use crate::clock::{Timestamp, earliest};
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::params;
use crate::retry::{Destination, Name};

/// In both queries, `d` is the state of the recipient's destination.
const IS_OPEN: &str = "coalesce(d.paused, 0) = 0 AND coalesce(d.next_probe_at, 0) <= ?2";

impl Repository {
    /// When some mail of the processor became due that was due by `time`. Mail is left out if it is held or
    /// paused, or if its destination's timer still ran at that time.
    pub async fn due_by(&self, processor: &Name, time: Timestamp) -> Result<Option<Timestamp>> {
        let processor = processor.clone();
        let waiting = format!(
            "SELECT due_at FROM (
                 SELECT (SELECT min(due_at) FROM spool_recipient r INDEXED BY spool_by_due
                         WHERE state = 'waiting' AND r.processor = t.processor AND r.domain = t.domain) AS due_at
                 FROM spool_tally t LEFT JOIN spool_destination d ON d.processor = t.processor AND d.domain = t.domain
                 WHERE t.processor = ?1 AND t.recipients > 0 AND {IS_OPEN}) AS fronts
             WHERE due_at <= ?2 LIMIT 1"
        );
        let claimed = format!(
            "SELECT min(r.due_at) FROM spool_claimed_rows r
             LEFT JOIN spool_destination d ON d.processor = r.processor AND d.domain = r.domain
             WHERE r.processor = ?1 AND r.due_at <= ?2 AND r.hold IS NULL AND {IS_OPEN}"
        );
        self.read(move |sql| {
            let values = params![processor, time];
            Ok(earliest(sql.value(&waiting, values)?, sql.value(&claimed, values)?))
        })
        .await
    }

    /// When the first of a destination's waiting mail is due.
    pub async fn next_due(&self, at: &Destination) -> Result<Option<Timestamp>> {
        let at = at.clone();
        let query = "SELECT min(due_at) FROM spool_recipient INDEXED BY spool_by_due
            WHERE state = 'waiting' AND processor = ?1 AND domain = ?2";
        self.read(move |sql| sql.value(query, params![at.processor, at.domain])).await
    }
}
