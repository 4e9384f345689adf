//! What the clients, the hops, the hook and the operator have seen. Nothing in it comes from the relay's records.
//!
//! Times run from the start of the scenario. They go on through restarts, and ignore jumps of the wall clock.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

#[derive(Default)]
pub struct Ledger {
    pub is_hook_down: bool,
    pub acknowledged: Vec<Acknowledged>,
    pub transactions: Vec<Transaction>,
    pub embargoes: Vec<Embargo>,
    /// When the relay was killed.
    pub crashes: Vec<Duration>,
    pub clock_jumps: Vec<Duration>,
    /// While all mail may wait, because the relay is down or the operator says so.
    pub standstills: Vec<Range<Duration>>,
    /// The subject and recipient of each `delivered` event that the hook has taken.
    pub delivered_events: BTreeSet<(String, String)>,
    /// Breaches that were seen as they happened.
    pub breaches: Vec<String>,
}

/// One recipient for whom a client was told that the relay has the mail.
pub struct Acknowledged {
    pub subject: String,
    pub sender: String,
    pub recipient: String,
    pub at: Duration,
    pub is_by_sendmail: bool,
}

/// From MAIL on, as a hop saw it.
#[derive(Debug, Default)]
pub struct Transaction {
    pub hop: usize,
    /// Each processor greets with its own name.
    pub processor: String,
    pub began_at: Duration,
    pub sender: String,
    pub named: Vec<String>,
    pub accepted: Vec<String>,
    /// The recipients that got a 5xx for their name or for the content.
    pub rejected: Vec<String>,
    /// It got a 5xx for a block, perhaps before it had named anyone.
    pub is_blocked: bool,
    pub subject: String,
    pub taken_at: Option<Duration>,
    /// The hop lost or muddled a reply that the relay needed to be sure of this one.
    pub is_in_doubt: bool,
}

/// Mail for which no transaction may begin.
#[derive(Debug)]
pub struct Embargo {
    pub target: Target,
    pub during: Range<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum Target {
    /// Held or deleted.
    Recipient(String),
    Processor(String),
    /// Under MX delivery.
    Domain(String),
}

/// The ledger, with the time as one run of the relay has it.
#[derive(Clone)]
pub struct Observer {
    ledger: Arc<Mutex<Ledger>>,
    run_began_at: Duration,
    run_began: Instant,
}

impl Observer {
    pub fn new(ledger: Arc<Mutex<Ledger>>, now: Duration) -> Self {
        Self { ledger, run_began_at: now, run_began: Instant::now() }
    }

    pub fn now(&self) -> Duration {
        self.run_began_at + self.run_began.elapsed()
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }
}

impl Ledger {
    pub fn lift_embargoes(&mut self, now: Duration, is_lifted: impl Fn(&Target) -> bool) {
        for embargo in self.embargoes.iter_mut().filter(|embargo| is_lifted(&embargo.target)) {
            embargo.during.end = embargo.during.end.min(now);
        }
    }

    pub fn end_standstills(&mut self, now: Duration) {
        for standstill in &mut self.standstills {
            standstill.end = standstill.end.min(now);
        }
    }
}
