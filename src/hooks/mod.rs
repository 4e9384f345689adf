//! Telling other programs what has happened: the events in the outbox, and alerts.

mod alerts;
mod endpoint;
mod events;

use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::config::{Config, HookEvent};
use crate::journal::Journal;
use crate::repository::Repository;
use endpoint::Endpoint;

/// Never returns. With no hook it only waits for a config that has one.
pub async fn run(mut config: watch::Receiver<Arc<Config>>, repository: Arc<Repository>, journal: Arc<Journal>) {
    let readings = watch::Sender::new(None);
    let monitor = alerts::monitor(config.clone(), repository.clone(), journal, &readings);
    let serve = async {
        loop {
            let hooks = config.borrow_and_update().hooks.clone();
            let mut tasks = JoinSet::new();
            for hook in &hooks {
                let endpoint = Arc::new(Endpoint::new(hook.clone(), repository.clone()));
                if hook.events.contains(&HookEvent::Alert) {
                    tasks.spawn(alerts::raise(endpoint.clone(), readings.subscribe()));
                }
                if hook.events.iter().any(|event| *event != HookEvent::Alert) {
                    tasks.spawn(events::keep_bounded(endpoint.clone()));
                    tasks.spawn(events::send(endpoint));
                }
            }
            if config.wait_for(|config| config.hooks != hooks).await.is_err() {
                return;
            }
        }
    };
    tokio::join!(monitor, serve);
}
