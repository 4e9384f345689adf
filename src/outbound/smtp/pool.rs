//! Connections kept open between messages.
//!
//! A connection belongs to a delivery, to a `Lease` or to the idle list. Dropping a lease makes its connection idle,
//! unless the connection is older than `MAX_AGE` or has a successor (see `overlap`). An idle connection holds no turn
//! at its host. A host is remembered while it is in use, down, or distrusted for overlap.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::connection::Connection;
use super::host::{Host, HostKey};

/// Long enough to reuse a connection within a burst of mail, without tying up the hop afterwards.
const MAX_IDLE: Duration = Duration::from_secs(5);
/// An older connection is closed, so that DNS is asked again and a preferred host that was down gets another chance.
const MAX_AGE: Duration = Duration::from_mins(2);
/// Bounds memory. With this many hosts, the pool forgets which unused hosts mishandle overlap.
const MAX_REMEMBERED_HOSTS: usize = 20_000;

pub struct Pool {
    hosts: Mutex<HashMap<HostKey, Arc<Host>>>,
    /// The longest idle first.
    idle: Mutex<Vec<(Instant, Connection)>>,
    max_idle: usize,
}

/// Returns its connection to the pool when dropped.
pub struct Lease {
    pool: Arc<Pool>,
    connection: Mutex<Option<Connection>>,
}

impl Pool {
    pub fn new(max_idle: usize) -> Self {
        Self { hosts: Mutex::default(), idle: Mutex::default(), max_idle }
    }

    pub fn host(&self, key: HostKey, connections: usize) -> Arc<Host> {
        self.hosts.lock().entry(key).or_insert_with(|| Arc::new(Host::new(connections))).clone()
    }

    /// Takes the most recently used idle connection that suits. If all are still waiting behind a message, takes the
    /// connection that has waited longest.
    pub fn take(&self, suits: impl Fn(&Connection) -> bool) -> Option<Connection> {
        let mut idle = self.idle.lock();
        idle.retain_mut(|(_, connection)| !connection.wire.is_orphaned());
        let free = idle.iter_mut().rposition(|(_, connection)| suits(connection) && !connection.wire.is_behind());
        let index = free.or_else(|| idle.iter().position(|(_, connection)| suits(connection)))?;
        Some(idle.remove(index).1)
    }

    pub fn has_idle(&self, suits: impl Fn(&Connection) -> bool) -> bool {
        self.idle.lock().iter().any(|(_, connection)| suits(connection))
    }

    /// Lets the next message begin on a connection whose final dot is not answered yet.
    pub fn offer_successor(self: &Arc<Self>, connection: &mut Connection) {
        if connection.opened_at.elapsed() < MAX_AGE {
            drop(self.lease(connection.successor()));
        }
    }

    pub fn lease(self: &Arc<Self>, connection: Connection) -> Lease {
        Lease { pool: self.clone(), connection: Mutex::new(Some(connection)) }
    }

    pub fn close_idle(&self, all: bool) {
        let is_stale = |(since, connection): &mut (Instant, Connection)| {
            since.elapsed() > MAX_IDLE && !connection.wire.is_behind()
        };
        for (_, connection) in self.idle.lock().extract_if(.., |idle| all || is_stale(idle)) {
            connection.close();
        }
        let mut hosts = self.hosts.lock();
        let has_room = hosts.len() < MAX_REMEMBERED_HOSTS;
        hosts.retain(|_, host| {
            host.release_withheld();
            Arc::strong_count(host) > 1 || host.is_down() || (has_room && host.overlap.lock().is_distrusted())
        });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.get_mut().take() else { return };
        if connection.wire.has_successor() {
            return connection.wire.pass_on();
        }
        if connection.opened_at.elapsed() >= MAX_AGE {
            return connection.close();
        }
        // Release the turn only after the connection is in the idle list, where the turn's next holder will look.
        let _turn = connection.turn.take();
        let mut idle = self.pool.idle.lock();
        idle.push((Instant::now(), connection));
        if idle.len() > self.pool.max_idle {
            idle.remove(0).1.close();
        }
    }
}
