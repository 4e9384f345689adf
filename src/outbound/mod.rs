//! Carrying mail to its next hop. A transport takes a delivery, and gives a verdict for each recipient.

mod cleartext;
mod content;
mod dkim;
mod dns;
pub mod oauth;
mod setup;
pub mod smtp;
mod transport;
mod trouble;

use std::sync::Arc;

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

pub use setup::Setup;
pub use smtp::{ProbeStep, probe};
pub use transport::{Attempt, Receipts, Transport};

use crate::repository::{Delivery, Downgrade, Repository};
use crate::retry::{Disposition, Evidence, Verdict};
use smtp::{Courier, Pool};

/// Gives each delivery to its processor's transport.
pub struct Outbound {
    /// The pool goes with the setup, so that no connection outlives the account it was made for.
    current: RwLock<(Arc<Setup>, Arc<Pool>)>,
    repository: Arc<Repository>,
    stopping: CancellationToken,
}

impl Outbound {
    /// Once `stopping` is cancelled, sends that have not reached their final dot give up.
    pub fn new(setup: Setup, repository: Arc<Repository>, stopping: CancellationToken) -> Self {
        Self { current: RwLock::new(with_pool(Arc::new(setup))), repository, stopping }
    }

    /// Gives the setup that was in force.
    pub fn reconfigure(&self, setup: Arc<Setup>) -> Arc<Setup> {
        let (old, old_pool) = std::mem::replace(&mut *self.current.write(), with_pool(setup));
        old_pool.close_idle(true);
        old
    }

    pub fn downgrades(&self) -> Vec<Downgrade> {
        self.current.read().0.cleartext.recent()
    }

    /// Closes connections that have been idle for a while, or with `all` every idle one.
    pub fn close_idle(&self, all: bool) {
        self.current.read().1.close_idle(all);
    }
}

fn with_pool(setup: Arc<Setup>) -> (Arc<Setup>, Arc<Pool>) {
    let pool = Pool::new(setup.config.threads);
    (setup, Arc::new(pool))
}

#[async_trait::async_trait]
impl Transport for Outbound {
    async fn send(&self, delivery: &Delivery, receipts: &dyn Receipts) -> Attempt {
        let (setup, pool) = self.current.read().clone();
        // After a reload, mail may come from a scheduler that has not heard of it yet.
        let Some(processor) = setup.processor_for(&delivery.destination) else {
            let untried = Verdict::new(Disposition::Untried, None);
            return Attempt::uniform(delivery.recipients.len(), untried, Evidence::Nothing);
        };
        let (repository, stopping) = (&self.repository, &self.stopping);
        Courier { setup: &setup, processor, pool: &pool, repository, stopping }.send(delivery, receipts).await
    }
}
