//! The limits on how many connections there may be.

use std::collections::HashMap;
use std::net::IpAddr;

use parking_lot::Mutex;

use super::client::owner_of;
use super::session::Settings;

/// For an address outside `allow`, unless the config gives a limit.
const CONNECTIONS_PER_STRANGER: usize = 200;

#[derive(Default)]
pub struct ConnectionLimits(Mutex<OpenConnections>);

#[derive(Default)]
struct OpenConnections {
    total: usize,
    by_owner: HashMap<IpAddr, usize>,
}

/// Frees its place when dropped, also by a panic.
pub struct ConnectionPermit<'a> {
    connection_limits: &'a ConnectionLimits,
    owner: IpAddr,
}

impl ConnectionLimits {
    /// Gives a seat, or the reply that refuses one.
    pub fn take(
        &self,
        Settings { limits, listener, .. }: &Settings,
        ip: IpAddr,
    ) -> Result<ConnectionPermit<'_>, &'static str> {
        let usual = if listener.allows(ip) { usize::MAX } else { CONNECTIONS_PER_STRANGER };
        let owner = owner_of(ip);
        let mut taken = self.0.lock();
        if taken.total >= limits.connections {
            return Err("421 4.3.2 Too many connections; try again later");
        }
        let by_owner = taken.by_owner.entry(owner).or_default();
        if *by_owner >= limits.connections_per_address.unwrap_or(usual) {
            return Err("421 4.7.0 Too many connections from your address; try again later");
        }
        *by_owner += 1;
        taken.total += 1;
        Ok(ConnectionPermit { connection_limits: self, owner })
    }
}

impl Drop for ConnectionPermit<'_> {
    fn drop(&mut self) {
        let mut taken = self.connection_limits.0.lock();
        taken.total -= 1;
        if let Some(count @ 2..) = taken.by_owner.remove(&self.owner) {
            taken.by_owner.insert(self.owner, count - 1);
        }
    }
}
