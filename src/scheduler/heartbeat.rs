//! In a cluster: keeping our lease, and burying the relays that have lost theirs.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Scheduler;
use crate::repository::{self, Repository};

/// Several beats may be lost before the lease ends.
const HEARTBEAT: Duration = Duration::from_secs(2);
/// After an outage of the database every relay looks dead, until each has had time to reconnect.
const SETTLE: Duration = Duration::from_secs(8);

impl Scheduler {
    /// Never returns. It must outlast `stop`, or the others would take the mail that is still in flight.
    pub async fn keep_lease(self: Arc<Self>) {
        let mut steady_since = Some(Instant::now());
        loop {
            let started = Instant::now();
            let may_bury = steady_since.is_some_and(|since| since.elapsed() > SETTLE);
            match (self.beat(may_bury).await, steady_since) {
                (Ok(()), None) => {
                    tracing::info!("the repository is back");
                    steady_since = Some(Instant::now());
                }
                (Err(error), Some(_)) => {
                    tracing::error!(%error, "lost the repository; clients get 451 until it is back");
                    steady_since = None;
                }
                (Ok(()), Some(_)) | (Err(_), None) => {}
            }
            sleep(if steady_since.is_some() { HEARTBEAT } else { Repository::WATCH }).await;
            if started.elapsed() > SETTLE {
                steady_since = steady_since.map(|_| Instant::now());
            }
        }
    }

    async fn beat(self: &Arc<Self>, may_bury: bool) -> repository::Result<()> {
        // Stops short of the time at which the others may take over.
        let lease_end = Instant::now() + Repository::LEASE - 2 * HEARTBEAT;
        self.repository.set_clock().await?;
        self.repository.beat(may_bury.then(|| self.clock.now() - Repository::LEASE)).await?;
        self.update(|dispatcher, now| dispatcher.renew_lease(lease_end, now));
        Ok(())
    }
}
