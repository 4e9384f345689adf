//! The counts of rules with `over`, which outlast a restart and are shared by a cluster.

use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, params};
use crate::rules::Slot;

impl Repository {
    /// The most recent, as many as a relay could hold.
    pub async fn counts(&self) -> Result<Vec<Slot>> {
        let query = "SELECT counter, expires_at, amount FROM spool_count WHERE expires_at > ?1 ORDER BY expires_at DESC LIMIT 100000";
        let now = self.clock.now();
        self.read(move |sql| sql.all(query, params![now], slot)).await
    }

    /// In a cluster, gives all that is now stored for these counters.
    pub async fn add_counts(&self, slots: Vec<Slot>) -> Result<Vec<Slot>> {
        let is_shared = self.is_shared();
        self.write(move |sql| {
            for Slot { counter, expires_at, amount } in &slots {
                sql.run(
                    "INSERT INTO spool_count AS c (counter, expires_at, amount) VALUES (?1, ?2, ?3)
                     ON CONFLICT (counter, expires_at) DO UPDATE SET amount = c.amount + ?3",
                    params![counter, expires_at, amount],
                )?;
            }
            let mut stored = Vec::new();
            let of_other_nodes_too = if is_shared { &slots[..] } else { &[] };
            for Slot { counter, .. } in of_other_nodes_too {
                stored.extend(sql.all(
                    "SELECT counter, expires_at, amount FROM spool_count WHERE counter = ?1",
                    params![counter],
                    slot,
                )?);
            }
            Ok(stored)
        })
        .await
    }
}

fn slot(row: &mut Fields<'_>) -> Result<Slot> {
    Ok(Slot { counter: row.get()?, expires_at: row.get()?, amount: row.get()? })
}
