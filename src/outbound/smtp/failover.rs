//! Going through a destination's hosts in order, until one is ready for MAIL.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::connection::{Connection, HostKey};
use super::dialer::Dialer;
use super::failure::{Failure, Step};
use super::fault_table::{Circumstances, Ruling, judge};
use super::pool::Pool;
use crate::config::Gateway;
use crate::outbound::trouble::Trouble;
use crate::retry::{Destination, Evidence, Fault};

/// Keeps one attempt short against a domain that lists scores of dead addresses. One host gets
/// fewer of them while others are waiting.
const MAX_MX_ADDRESSES: usize = 5;
const MAX_PER_HOST: usize = 3;

pub struct Failover<'a> {
    dialer: Dialer<'a>,
    pool: &'a Pool,
    destination: &'a Destination,
    /// Those not yet tried. `None` until they have been looked up.
    hosts: Option<VecDeque<Gateway>>,
    addresses_left: usize,
    /// The next connection must be a new one.
    distrusts_pool: bool,
    /// Of the failures so far, the one that tells the operator most.
    worst: Option<(Rank, Failure)>,
}

/// A fault that needs the operator outranks one that passes, and a host that exists one that does not.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Rank {
    fault: Fault,
    is_past_dns: bool,
}

impl<'a> Failover<'a> {
    pub fn new(dialer: Dialer<'a>, pool: &'a Pool, destination: &'a Destination) -> Self {
        // The operator's own list of gateways is always tried to its end.
        let addresses_left = if dialer.processor.smtp.gateways.is_empty() { MAX_MX_ADDRESSES } else { usize::MAX };
        Self { dialer, pool, destination, hosts: None, addresses_left, distrusts_pool: false, worst: None }
    }

    pub fn has_more_hosts(&self) -> bool {
        self.addresses_left > 0 && self.hosts.as_ref().is_none_or(|hosts| !hosts.is_empty())
    }

    /// Puts a host back, for a new connection to it.
    pub fn try_again(&mut self, connection: &Connection) {
        self.hosts.get_or_insert_default().push_front(connection.host.clone());
        self.addresses_left = self.addresses_left.max(1);
        self.distrusts_pool = true;
    }

    /// A connection to the next host that answers, from the pool if it has one.
    pub async fn connect(&mut self) -> Result<(Connection, Circumstances), Ruling> {
        self.try_connect().await.map_err(|(failure, around)| self.judge(&failure, around))
    }

    fn judge(&self, failure: &Failure, around: Circumstances) -> Ruling {
        judge(failure, &self.dialer.processor.smtp.vocabulary, around)
    }

    pub async fn try_connect(&mut self) -> Result<(Connection, Circumstances), (Failure, Circumstances)> {
        let usual = Circumstances::default();
        if self.hosts.is_none() {
            let hosts = self.dialer.hosts(&self.destination.domain).await;
            self.hosts = Some(hosts.map_err(|failure| (self.dialer.noted(failure), usual))?.into());
        }
        while let Some(host) = self.hosts.as_mut().and_then(VecDeque::pop_front) {
            let key = HostKey::new(self.destination, &host);
            if !self.distrusts_pool
                && let Some(connection) = self.pool.take(&key)
            {
                let around = Circumstances { is_reused: true, has_carried_mail: connection.has_carried_mail, ..usual };
                return Ok((connection, around));
            }
            self.distrusts_pool = false;
            if self.addresses_left == 0 {
                break;
            }
            if self.pool.is_down(&key) && self.has_idle_further_on() {
                continue;
            }
            // Boxed, so that the usual delivery, which does not dial, needs little memory.
            if let Some(connected) = Box::pin(self.dial(&host, &key, usual)).await? {
                return Ok(connected);
            }
            self.pool.note_down(&key);
        }
        let no_host = || Failure::new(Step::Dns, Trouble::Broken, "no other host to try");
        Err((self.worst.take().map_or_else(no_host, |(_, failure)| failure), usual))
    }

    fn has_idle_further_on(&self) -> bool {
        self.hosts.iter().flatten().any(|host| self.pool.has_idle(&HostKey::new(self.destination, host)))
    }

    /// Tries each address. `None` if none works, and another host might.
    async fn dial(
        &mut self,
        host: &Gateway,
        key: &HostKey,
        usual: Circumstances,
    ) -> Result<Option<(Connection, Circumstances)>, (Failure, Circumstances)> {
        let addresses = match self.dialer.addresses(&host.host).await {
            Ok(addresses) => addresses,
            Err(failure) => return self.weigh(failure, usual).map(|()| None),
        };
        let share = if self.has_more_hosts() && !self.destination.is_gateway() { MAX_PER_HOST } else { usize::MAX };
        for address in addresses.into_iter().take(share.min(self.addresses_left)) {
            self.addresses_left -= 1;
            let opened = self.dialer.open(host, SocketAddr::new(address, host.port)).await;
            let around = Circumstances { others_open: self.pool.open_to(key), ..usual };
            match opened {
                Ok((wire, features)) => {
                    let connection = Connection::new(wire, features, host.clone(), self.pool.count_open(key));
                    return Ok(Some((connection, around)));
                }
                Err(failure) => self.weigh(failure, around)?,
            }
        }
        Ok(None)
    }

    /// Keeps a failure that is the host's fault. Any other ends the search.
    fn weigh(&mut self, failure: Failure, around: Circumstances) -> Result<(), (Failure, Circumstances)> {
        let failure = self.dialer.noted(failure);
        let Evidence::Fault(symptom) = self.judge(&failure, around).evidence else { return Err((failure, around)) };
        let rank = Rank { fault: symptom.fault(), is_past_dns: failure.step != Step::Dns };
        if self.worst.as_ref().is_none_or(|(worst, _)| rank > *worst) {
            self.worst = Some((rank, failure));
        }
        Ok(())
    }
}
