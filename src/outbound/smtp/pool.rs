//! Connections kept open between messages.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::connection::{Connection, HostKey};

const MAX_IDLE: Duration = Duration::from_secs(5);
/// After this, DNS is asked again and a preferred host that was down gets another chance.
const MAX_AGE: Duration = Duration::from_mins(2);

pub struct Pool {
    state: Mutex<State>,
}

struct State {
    hosts: HashMap<Arc<HostKey>, Host>,
    /// How many more idle connections may be kept.
    room: usize,
}

#[derive(Default)]
struct Host {
    idle: Vec<(Instant, Connection)>,
    failed_at: Option<Instant>,
}

/// Returns its connection to the pool when dropped.
pub struct Lease {
    pool: Arc<Pool>,
    connection: Mutex<Option<Connection>>,
}

impl Pool {
    pub fn new(room: usize) -> Self {
        Self { state: Mutex::new(State { hosts: HashMap::new(), room }) }
    }

    /// The most recently used idle connection.
    pub fn take(&self, key: &HostKey) -> Option<Connection> {
        let mut state = self.state.lock();
        let (_, connection) = state.hosts.get_mut(key)?.idle.pop()?;
        state.room += 1;
        Some(connection)
    }

    pub fn has_idle(&self, key: &HostKey) -> bool {
        self.state.lock().hosts.get(key).is_some_and(|host| !host.idle.is_empty())
    }

    pub fn lease(self: &Arc<Self>, connection: Connection) -> Lease {
        Lease { pool: self.clone(), connection: Mutex::new(Some(connection)) }
    }

    /// A new connection keeps the result, by which it is counted for as long as it lives.
    pub fn count_open(&self, key: &HostKey) -> Arc<HostKey> {
        let mut state = self.state.lock();
        let entry = state.hosts.entry(Arc::new(key.clone())).and_modify(|host| host.failed_at = None);
        let counted = entry.key().clone();
        entry.or_default();
        counted
    }

    pub fn open_to(&self, key: &HostKey) -> usize {
        self.state.lock().hosts.get_key_value(key).map_or(0, |(counted, _)| Arc::strong_count(counted) - 1)
    }

    pub fn note_down(&self, key: &HostKey) {
        self.state.lock().hosts.entry(Arc::new(key.clone())).or_default().failed_at = Some(Instant::now());
    }

    /// Whether no connection to it could be made a short while ago.
    pub fn is_down(&self, key: &HostKey) -> bool {
        self.state.lock().hosts.get(key).is_some_and(Host::is_down)
    }

    pub fn close_idle(&self, all: bool) {
        let State { hosts, room } = &mut *self.state.lock();
        hosts.retain(|key, host| {
            for (_, connection) in host.idle.extract_if(.., |(since, _)| all || since.elapsed() > MAX_IDLE) {
                *room += 1;
                connection.close();
            }
            Arc::strong_count(key) > 1 || host.is_down()
        });
    }
}

impl Host {
    fn is_down(&self) -> bool {
        self.failed_at.is_some_and(|at| at.elapsed() < MAX_AGE)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(connection) = self.connection.get_mut().take() else { return };
        let State { hosts, room } = &mut *self.pool.state.lock();
        match hosts.get_mut(&connection.key) {
            Some(host) if *room > 0 && connection.opened_at.elapsed() < MAX_AGE => {
                *room -= 1;
                host.idle.push((Instant::now(), connection));
            }
            _ => connection.close(),
        }
    }
}
