//! Storing what is known of each gateway's unknown replies, so that it outlasts a restart and a cluster shares it.
//!
//! Whoever changes a processor's replies first locks that processor's row.

use std::collections::HashMap;

use crate::clock::Timestamp;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Fields, Sql, params};
use crate::repository::backend::transaction::Transaction;
use crate::repository::mail::kept::KeptFor;
use crate::retry::{Name, UnknownReplies, UnknownReply};

/// By processor.
pub type AllUnknownReplies = HashMap<Name, UnknownReplies>;

impl Repository {
    /// The replies whose kept mail is due a look.
    pub async fn unknown_replies_due(&self) -> Result<Vec<KeptFor>> {
        let now = self.clock.now();
        let query = "SELECT processor, signature FROM spool_unknown_reply WHERE wake_at <= ?1 ORDER BY 1, 2";
        let read = |row: &mut Fields<'_>| Ok(KeptFor { processor: row.get()?, signature: row.get()? });
        self.read(move |sql| sql.all(query, params![now], read)).await
    }
}

impl Transaction<'_> {
    pub fn lock_unknown_replies(&mut self, processor: &Name) -> Result<UnknownReplies> {
        lock_and_read(self.sql, processor)
    }

    /// A relay looks at the reply's kept mail at `wake_at`.
    pub fn store_unknown_reply(
        &mut self,
        name: &KeptFor,
        reply: &UnknownReply,
        wake_at: Option<Timestamp>,
    ) -> Result<()> {
        write(self.sql, &name.processor, &name.signature, reply, wake_at)
    }

    pub fn delete_unknown_reply(&mut self, name: &KeptFor) -> Result<()> {
        let delete = "DELETE FROM spool_unknown_reply WHERE processor = ?1 AND signature = ?2";
        self.sql.run(delete, params![name.processor, name.signature])
    }
}

/// What cannot be read starts afresh.
fn reply(row: &mut Fields<'_>) -> Result<(Name, UnknownReply)> {
    Ok((row.get()?, serde_json::from_str(&row.get::<String>()?).unwrap_or_default()))
}

pub fn read_all(sql: &mut dyn Sql) -> Result<AllUnknownReplies> {
    let mut all = AllUnknownReplies::new();
    sql.each("SELECT processor, signature, state FROM spool_unknown_reply", &[], &mut |row| {
        all.entry(row.get()?).or_default().0.extend([reply(row)?]);
        Ok(())
    })?;
    Ok(all)
}

fn lock_and_read(sql: &mut dyn Sql, processor: &Name) -> Result<UnknownReplies> {
    sql.lock("spool_processor WHERE name = ?1", params![processor])?;
    let query = "SELECT signature, state FROM spool_unknown_reply WHERE processor = ?1";
    Ok(UnknownReplies(sql.all(query, params![processor], reply)?.into_iter().collect()))
}

fn write(
    sql: &mut dyn Sql,
    processor: &Name,
    signature: &Name,
    reply: &UnknownReply,
    wake_at: Option<Timestamp>,
) -> Result<()> {
    sql.run(
        "INSERT INTO spool_unknown_reply (processor, signature, state, next_probe_at, wake_at) VALUES (?1, ?2, ?3, ?4, ?5)
         ON CONFLICT (processor, signature) DO UPDATE SET state = ?3, next_probe_at = ?4, wake_at = ?5",
        params![processor, signature, serde_json::to_string(reply).ok(), reply.next_probe_at(), wake_at],
    )?;
    sql.announce()
}

pub fn next_wake(sql: &mut dyn Sql) -> Result<Option<Timestamp>> {
    sql.value("SELECT min(wake_at) FROM spool_unknown_reply", &[])
}

/// Has all of a processor's kept mail offered again. False if it has none.
pub fn follow(sql: &mut dyn Sql, processor: &Name, now: Timestamp) -> Result<bool> {
    let mut replies = lock_and_read(sql, processor)?.0;
    replies.retain(|_, reply| reply.next_probe_at().is_some());
    for (signature, reply) in &mut replies {
        reply.follow(now);
        write(sql, processor, signature, reply, Some(now))?;
    }
    // A reply keeps its time for a probe for a while after its last mail has expired or been deleted.
    let any =
        "SELECT 1 FROM spool_recipient INDEXED BY spool_kept WHERE processor = ?1 AND kept_for IS NOT NULL LIMIT 1";
    Ok(sql.value::<i64>(any, params![processor])?.is_some())
}

pub fn rewind(sql: &mut dyn Sql, now: Timestamp) -> Result<()> {
    for processor in read_all(sql)?.keys() {
        for (signature, mut reply) in lock_and_read(sql, processor)?.0 {
            reply.rewind(now);
            write(sql, processor, &signature, &reply, Some(now))?;
        }
    }
    Ok(())
}
