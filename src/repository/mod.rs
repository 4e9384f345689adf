//! All SQL. Each operation is one whole transaction on plain data, written once for SQLite and
//! PostgreSQL.

mod bodies;
#[cfg(test)]
mod contract;
mod destinations;
mod error;
mod history;
mod intake;
mod nodes;
mod oauth;
mod postgres;
mod pruning;
mod rates;
mod readers;
mod rows;
mod selection;
mod sql;
mod sqlite;
mod take;
mod transfer;
mod transitions;
mod upgrade;
mod views;
mod witnesses;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

#[cfg(test)]
pub use bodies::Body;
pub use bodies::{Content, Upload};
pub use destinations::{DestinationChange, DestinationState, ProcessorFacts, Survey};
pub use error::{Error, Result};
pub use history::{Activity, CommandRecord};
pub use intake::NewMail;
pub use oauth::{Grant, Tokens};
pub use postgres::name_of_url;
pub use rates::RateUse;
pub use rows::{Delivery, Key};
pub use selection::{DestinationPattern, Selection, View};
pub use sql::Disk;
pub use take::{Pick, Taken, Wanted};
pub use transitions::{Applied, Original, RecipientEvent, Results, Revision, Store, Terms};
pub use upgrade::LOG_TARGET as UPGRADE_LOG_TARGET;
pub use views::{Cell, StuckGroup, ViewRow};
pub use witnesses::Position;

use crate::clock::Clock;
use crate::config::Location;
use crate::queue::{Claim, NodeId, Token};
use error::blocking;
use readers::Readers;
use sql::{Backend, Sql};
use writer::{Urgency, Writer};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Creates the repository if need be, and keeps other relays off a SQLite file.
    Relay,
    /// Creates the repository if need be, and may work beside a relay.
    Installer,
    /// Needs the repository to exist.
    Operator,
}

pub struct Repository {
    backend: Arc<dyn Backend>,
    writer: Writer,
    readers: Readers,
    clock: Clock,
    node: NodeId,
    /// The backend reports only other processes' changes; this reports an operator's in our own.
    changed_here: AtomicBool,
}

impl Repository {
    /// How often a relay asks whether something `has_changed`.
    pub const WATCH: Duration = Duration::from_millis(250);

    pub async fn open(location: &Location, role: Role, clock: Clock) -> Result<Self> {
        let location = location.clone();
        let (backend, connection) = blocking(move || {
            let backend: Arc<dyn Backend> = match location {
                Location::Sqlite(path) => Arc::new(sqlite::Sqlite::open(&path, role)?),
                Location::Postgres(url) => Arc::new(postgres::Postgres::open(&url, role)?),
            };
            Ok((backend.clone(), backend.connect(sql::Purpose::Writing)?))
        })
        .await?;
        let repository = Self {
            writer: Writer::start(backend.clone(), connection, clock.clone())?,
            readers: Readers::new(backend.clone()),
            backend,
            clock,
            node: NodeId(fastrand::i64(1..)),
            changed_here: AtomicBool::new(false),
        };
        repository.set_clock().await?;
        Ok(repository)
    }

    /// Where it is, with no password.
    pub fn name(&self) -> String {
        self.backend.name()
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Whether several relays may use it at once.
    pub fn is_shared(&self) -> bool {
        self.backend.is_shared()
    }

    /// A claim for this process that has not been used yet.
    pub fn new_claim(&self) -> Claim {
        Claim { node: self.node, token: Token::fresh() }
    }

    /// Whether an operator or another relay has changed something since the last call.
    pub async fn has_changed(&self) -> Result<bool> {
        let elsewhere = self.writer.alone(|connection| connection.has_changed()).await?;
        Ok(self.changed_here.swap(false, Ordering::Relaxed) || elsewhere)
    }

    /// Makes `has_changed` say yes once.
    pub fn note_change(&self) {
        self.changed_here.store(true, Ordering::Relaxed);
    }

    /// Whether a write could begin now. It answers sooner than a client would be refused.
    pub async fn ping(&self) -> Result<()> {
        let answer = tokio::time::timeout(Duration::from_secs(2), self.write(|_| Ok(()))).await;
        answer.unwrap_or_else(|_| Err(Error::Unavailable("a write got no answer in 2 seconds".into())))
    }

    pub async fn close(&self) -> Result<()> {
        self.writer.alone(|connection| connection.finish()).await
    }

    async fn write<T: Send + 'static>(
        &self,
        work: impl FnMut(&mut dyn Sql) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.writer.grouped(Urgency::Now, work).await
    }

    /// A write that running relays must notice.
    async fn write_and_announce<T: Send + 'static>(
        &self,
        mut work: impl FnMut(&mut dyn Sql) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let result = self.write(move |sql| sql.announce().and_then(|()| work(sql))).await;
        self.note_change();
        result
    }

    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Sql) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.readers.run(|connection| work(connection)).await
    }
}
