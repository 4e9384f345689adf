//! Finding the mail that is held because nobody is named to get it.

use super::recipients::lock_all;
use super::rows;
use crate::mail::{Address, QueueId, Recipient};
use crate::queue::QueuedRecipient;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::params;
use crate::repository::backend::transaction::Transaction;

const HELD: &str = "FROM spool_recipient INDEXED BY spool_local WHERE hold = 'local'";

impl Repository {
    /// The first address after `after` that has such mail.
    pub async fn next_local_address(&self, after: String) -> Result<Option<Address>> {
        let query = format!("SELECT address {HELD} AND address > ?1 ORDER BY address LIMIT 1");
        Ok(self.read(move |sql| sql.value(&query, params![after])).await?.map(Address::stored))
    }
}

impl Transaction<'_> {
    pub fn messages_held_for(&mut self, address: &Address, most: u32) -> Result<Vec<QueueId>> {
        let query = format!("SELECT id {HELD} AND address = ?1{} ORDER BY id LIMIT ?2", self.exclusion);
        self.sql.all(&query, params![address.as_str(), most], |row| row.get())
    }

    pub fn lock_local_rows(&mut self, id: &QueueId) -> Result<Vec<QueuedRecipient>> {
        let from = "spool_recipient r WHERE id = ?1 AND coalesce(hold, '') = 'local' ORDER BY ordinal";
        Ok(lock_all(self.sql, from, params![id])?.into_iter().map(|(_, row)| row).collect())
    }

    /// Everyone whom the message is or was for, each with an ordinal.
    pub fn all_recipients(&mut self, id: &QueueId) -> Result<Vec<(u32, Recipient)>> {
        let query = "SELECT ordinal, address, notify, orcpt, original, rules FROM spool_recipient WHERE id = ?1
             UNION ALL SELECT ordinal, address, notify, orcpt, original, rules FROM spool_dead WHERE id = ?1
             UNION ALL SELECT ordinal, recipient, NULL, NULL, NULL, NULL FROM spool_history WHERE id = ?1";
        self.sql.all(query, params![id], |row| Ok((row.get()?, rows::recipient(row)?)))
    }

    pub fn add_to_recipient_count(&mut self, id: &QueueId, added: i64) -> Result<()> {
        self.sql.run("UPDATE spool_message SET recipients = recipients + ?2 WHERE id = ?1", params![id, added])
    }
}
