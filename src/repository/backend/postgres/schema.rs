//! Creating the tables, and upgrading those of an older format.

use std::time::Duration;

use super::PostgresSession;
use crate::clock::Timestamp;
use crate::repository::backend::error::{Error, Result};
use crate::repository::backend::sql::{Connection, Sql, params};
use crate::repository::backend::upgrade;
use crate::repository::{Repository, Role};

const MIGRATIONS: [&str; 3] = [
    include_str!("../../../../migrations/postgres/0001_spool.sql"),
    include_str!("../../../../migrations/postgres/0002_queue_core.sql"),
    include_str!("../../../../migrations/postgres/0003_refusals_and_storage.sql"),
];

/// For an upgrade, and for waiting behind another node's.
const PATIENCE: Duration = Duration::from_hours(6);

pub(super) fn prepare(session: &mut PostgresSession, role: Role) -> Result<()> {
    session.patience = PATIENCE;
    session.begin()?;
    // Nodes that start together take turns here.
    session.run("SELECT pg_advisory_xact_lock(hashtext('respool'))", &[])?;
    if role != Role::Operator {
        session.change("CREATE TABLE IF NOT EXISTS spool_migration (version BIGINT PRIMARY KEY)", &[])?;
    }
    refuse_narrow_encoding(session)?;
    let format = format_of(session)?;
    match format {
        0 if role == Role::Operator => {
            return Err(Error::Failed("it is empty; run `respool serve` on it first".into()));
        }
        _ if format > MIGRATIONS.len() => {
            return Err(Error::Failed(format!(
                "a newer version of respool wrote it (format {format}); upgrade respool"
            )));
        }
        _ if format == MIGRATIONS.len() => return session.commit(),
        0 => {}
        _ => wait_for_older_relays(session)?,
    }
    upgrade::with_progress(format, MIGRATIONS.len(), || {
        for (version, migration) in (1_u32..).zip(MIGRATIONS).skip(format) {
            session.wait(session.client.batch_execute(migration))?;
            session.change("INSERT INTO spool_migration (version) VALUES (?1)", params![version])?;
        }
        session.commit()
    })
}

/// Any other would refuse, for ever, a message whose subject it cannot spell.
fn refuse_narrow_encoding(sql: &mut dyn Sql) -> Result<()> {
    let encoding = sql.value::<String>("SELECT current_setting('server_encoding')", &[])?.unwrap_or_default();
    if ["UTF8", "SQL_ASCII"].contains(&encoding.as_str()) {
        return Ok(());
    }
    Err(Error::Failed(format!("its encoding is {encoding}; create the database with ENCODING 'UTF8'")))
}

fn format_of(sql: &mut dyn Sql) -> Result<usize> {
    if sql.value::<String>("SELECT CAST(to_regclass('spool_migration') AS TEXT)", &[])?.is_none() {
        return Ok(0);
    }
    Ok(sql.value::<u32>("SELECT max(version) FROM spool_migration", &[])?.unwrap_or(0) as usize)
}

/// An older relay could no longer record what it sends. One that was killed looks alive until its
/// lease ends, so that is waited for; one that signs in meanwhile is alive for sure.
fn wait_for_older_relays(session: &mut PostgresSession) -> Result<()> {
    let last_seen = |sql: &mut dyn Sql| sql.value::<Timestamp>("SELECT max(seen_at) FROM spool_node", &[]);
    let Some(first_seen) = last_seen(session)? else { return Ok(()) };
    let mut has_told = false;
    while session.server_time()?.is_some_and(|now| now.since(first_seen) < Repository::LEASE) {
        match last_seen(session)? {
            None => break,
            Some(seen) if seen > first_seen => {
                let problem = "it has an older format, and a relay of an older version is running on it; \
                               stop every such relay, and then start this one, which upgrades it";
                return Err(Error::Failed(problem.into()));
            }
            Some(_) if !has_told => upgrade::note_wait_for_older_relay(),
            Some(_) => {}
        }
        has_told = true;
        std::thread::sleep(Duration::from_millis(250));
    }
    Ok(())
}
