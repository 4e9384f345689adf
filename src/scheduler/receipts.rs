//! The scheduler's side of an attempt that is under way: early results, and recalls by the operator.
//!
//! No transaction begins after a hold, a delete or a pause has returned. Two rules give that. A
//! transaction begins only within `Delivery::CHECK_LASTS` of a look at the repository, and those
//! commands wait longer than that before they return.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::Scheduler;
use super::recording::results_of;
use crate::clock::Timestamp;
use crate::config::Config;
use crate::outbound::Receipts;
use crate::repository::Delivery;
use crate::retry::{BlameDecision, Deferral, Destination, Verdict};

/// Wakes the attempts that wait for a host, when their destination has changed in the repository.
#[derive(Default)]
pub struct ChangeSignals(Mutex<HashMap<Destination, watch::Sender<()>>>);

impl ChangeSignals {
    fn subscribe(&self, destination: &Destination) -> watch::Receiver<()> {
        self.0.lock().entry(destination.clone()).or_default().subscribe()
    }

    pub fn signal(&self, has_changed: impl Fn(&Destination) -> bool) {
        for (destination, signal) in self.0.lock().iter() {
            if has_changed(destination) {
                signal.send_replace(());
            }
        }
    }

    pub fn forget_unused(&self) {
        self.0.lock().retain(|_, signal| signal.receiver_count() > 0);
    }
}

pub struct AttemptReceipts<'a> {
    scheduler: &'a Arc<Scheduler>,
    config: &'a Arc<Config>,
    delivery: &'a Delivery,
    began_at: Timestamp,
    /// The indexes of the recipients that are done with.
    recorded: Mutex<Vec<usize>>,
    checked_at: Mutex<Instant>,
}

impl<'a> AttemptReceipts<'a> {
    pub fn new(
        scheduler: &'a Arc<Scheduler>,
        config: &'a Arc<Config>,
        delivery: &'a Delivery,
        began_at: Timestamp,
    ) -> Self {
        Self {
            scheduler,
            config,
            delivery,
            began_at,
            recorded: Mutex::default(),
            checked_at: Mutex::new(delivery.checked_at),
        }
    }

    pub fn into_recorded(self) -> Vec<usize> {
        self.recorded.into_inner()
    }

    /// False if the repository cannot tell, so that the mail then goes back to the queue.
    async fn may_still_be_sent(&self) -> bool {
        let asked_at = Instant::now();
        let unsent = self.delivery.recipients.len() - self.recorded.lock().len();
        let sendable = self.scheduler.repository.count_sendable(self.delivery).await;
        if !sendable.is_ok_and(|count| count == unsent as u64) {
            return false;
        }
        *self.checked_at.lock() = asked_at;
        true
    }

    fn check_ends_at(&self) -> Instant {
        *self.checked_at.lock() + Delivery::CHECK_LASTS
    }
}

#[async_trait::async_trait]
impl Receipts for AttemptReceipts<'_> {
    async fn delivered(&self, verdicts: Vec<(usize, Verdict)>) {
        self.recorded.lock().extend(verdicts.iter().map(|(index, _)| index));
        let now = self.scheduler.clock.now();
        let results = results_of(self.delivery, verdicts.into_iter(), BlameDecision::blaming(Deferral::Own), 0.0, now);
        self.scheduler.record_offer(self.config, results, self.began_at).await;
    }

    fn piece_sent(&self) {
        self.scheduler.watch.lock().note_piece_sent(self.delivery, self.scheduler.clock.now());
    }

    async fn is_recalled(&self) -> bool {
        Instant::now() >= self.check_ends_at() && !self.may_still_be_sent().await
    }

    async fn recalled(&self) {
        // Most waits are over before this.
        sleep_until(self.check_ends_at()).await;
        let mut signal = self.scheduler.change_signals.subscribe(&self.delivery.destination);
        while self.may_still_be_sent().await {
            // The sender lives as long as this receiver.
            let _ = signal.changed().await;
        }
    }
}
