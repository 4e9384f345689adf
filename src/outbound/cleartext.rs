//! The hosts that offer TLS and get their mail in the clear, because the handshake fails.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config::Smtp;
use crate::repository::Downgrade;

/// How long one is told of, and so how often it is logged.
const MEMORY: Duration = Duration::from_hours(1);
const MAX_HOSTS: usize = 20;

#[derive(Default)]
pub struct Cleartext(Mutex<BTreeMap<SocketAddr, (Instant, Downgrade)>>);

impl Cleartext {
    pub fn note(&self, smtp: &Smtp, address: SocketAddr, error: &str) {
        let mut hosts = self.0.lock();
        if hosts.contains_key(&address) {
            return;
        }
        let processor = smtp.name().clone();
        tracing::warn!(processor = &*processor, error, "TLS failed, so mail to this host goes unencrypted");
        if hosts.len() < MAX_HOSTS {
            let downgrade = Downgrade { processor, is_gateway: !smtp.gateways.is_empty(), error: error.into() };
            hosts.insert(address, (Instant::now(), downgrade));
        }
    }

    /// It has been reached as the config asks.
    pub fn forget(&self, address: SocketAddr) {
        self.0.lock().remove(&address);
    }

    pub fn recent(&self) -> Vec<Downgrade> {
        let mut hosts = self.0.lock();
        hosts.retain(|_, (since, _)| since.elapsed() < MEMORY);
        hosts.values().map(|(_, downgrade)| downgrade.clone()).collect()
    }
}
