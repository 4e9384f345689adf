//! Filling two kinds of index late and in batches, which saves each message several pages of writing.
//!
//! On SQLite, a history row or a claimed recipient whose id is above the mark `spool_indexed_to` is
//! stored with `is_indexed = 0`. That keeps it out of the indexes of history and of claims. A query
//! finds such rows by scanning the short range of ids above the mark. PostgreSQL indexes every row at once.

use crate::mail::QueueId;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::Sql;
use crate::repository::state::settings;

const MARK: &str = "indexed_to";
const LAST_ID_ABOVE_MARK: &str = "SELECT max(id) FROM
    (SELECT (SELECT max(id) FROM spool_history) AS id UNION ALL SELECT (SELECT max(id) FROM spool_recipient)) AS last
    WHERE id > (SELECT id FROM spool_indexed_to)";
const INDEX_HISTORY: &str =
    "UPDATE spool_history SET is_indexed = 1 WHERE id > (SELECT id FROM spool_indexed_to) AND is_indexed = 0";
const INDEX_CLAIMS: &str = "UPDATE spool_recipient SET is_indexed = 1
    WHERE id > (SELECT id FROM spool_indexed_to) AND is_indexed = 0 AND state = 'sending'";

impl Repository {
    /// Indexes the rows that were stored since the last call, and moves the mark past them.
    pub async fn index_new_rows(&self) -> Result<()> {
        if self.is_shared() || self.read(last_id_above_mark).await?.is_none() {
            return Ok(());
        }
        self.write(|sql| {
            let Some(last) = last_id_above_mark(sql)? else { return Ok(()) };
            sql.run(INDEX_HISTORY, &[])?;
            sql.run(INDEX_CLAIMS, &[])?;
            settings::set(sql, MARK, last.as_str())
        })
        .await
    }
}

fn last_id_above_mark(sql: &mut dyn Sql) -> Result<Option<QueueId>> {
    sql.value(LAST_ID_ABOVE_MARK, &[])
}
