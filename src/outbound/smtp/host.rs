//! One next hop, and the turns at its connections, which all the domains that it serves share.
//!
//! A turn is a permit to make or use one connection, and a host has `connections` turns. When the host refuses a
//! further connection, the excess turns are withheld for `CROWDED`. After a failure to connect, the host counts as down
//! for `DOWN`, or until a connection succeeds.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::failure::SmtpError;
use super::overlap::Overlap;
use crate::config::Gateway;
use crate::retry::Name;

/// How long a failed host counts as down, so that mail prefers idle connections to other hosts.
const DOWN: Duration = Duration::from_mins(2);
/// How long turns are withheld before more connections are tried, since the host's limit may have changed.
const CROWDED: Duration = Duration::from_secs(30);

/// An MX host is keyed by address, because the host may have a different name for each domain.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum HostKey {
    Gateway(Name, Gateway),
    Exchanger(Name, SocketAddr),
}

pub struct Host {
    /// A connection that is being made or used holds a turn. The holder of a turn takes an idle
    /// connection before making another, so the turns also bound the idle connections.
    turns: Arc<Semaphore>,
    connections: usize,
    /// Each working connection holds a clone, so the reference count gives the number of connections.
    working: Arc<()>,
    state: Mutex<HostState>,
    pub overlap: Mutex<Overlap>,
}

#[derive(Default)]
struct HostState {
    failure: Option<(Instant, SmtpError)>,
    /// Turns that are kept back, since the host takes fewer connections.
    withheld: Vec<(Instant, OwnedSemaphorePermit)>,
}

impl Host {
    pub fn new(connections: usize) -> Self {
        Self {
            turns: Arc::new(Semaphore::new(connections)),
            connections,
            working: Arc::new(()),
            state: Mutex::default(),
            overlap: Mutex::default(),
        }
    }

    /// First come, first served.
    pub async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        self.turns.clone().acquire_owned().await.ok()
    }

    pub fn open_connections(&self) -> usize {
        Arc::strong_count(&self.working) - 1
    }

    /// Clears the failure. The new connection counts as open for as long as it keeps the returned value.
    pub fn note_connected(&self) -> Arc<()> {
        self.state.lock().failure = None;
        self.working.clone()
    }

    pub fn note_down(&self, failure: &SmtpError) {
        self.state.lock().failure = Some((Instant::now(), failure.clone()));
    }

    /// Withholds the turns beyond the number of connections that the host has accepted.
    pub fn note_crowded(&self, turn: OwnedSemaphorePermit) {
        let withheld = &mut self.state.lock().withheld;
        let excess = self.connections.saturating_sub(self.open_connections().max(1) + withheld.len());
        let free = std::iter::from_fn(|| self.turns.clone().try_acquire_owned().ok());
        withheld.extend([turn].into_iter().chain(free).take(excess).map(|turn| (Instant::now(), turn)));
    }

    /// The last failure to connect, if that came after `since` and no connection to the host works.
    pub fn failure_since(&self, since: Instant) -> Option<SmtpError> {
        let state = self.state.lock();
        let failure = state.failure.as_ref().filter(|(at, _)| *at > since && self.open_connections() == 0);
        failure.map(|(_, failure)| failure.clone())
    }

    pub fn is_down(&self) -> bool {
        self.state.lock().failure.as_ref().is_some_and(|(at, _)| at.elapsed() < DOWN)
    }

    pub fn release_withheld(&self) {
        self.state.lock().withheld.retain(|(since, _)| since.elapsed() < CROWDED);
    }
}
