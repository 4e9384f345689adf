//! Loading the config with every file it names, at start and on SIGHUP.

use std::sync::Arc;

use sd_notify::NotifyState;

use super::{Daemon, notify};
use crate::config::{Config, ConfigError, Loader, Secrets};
use crate::inbound::LoadedListener;
use crate::outbound::Setup;

/// Everything that can be wrong with a config has been found by the time this exists.
pub struct Prepared {
    pub config: Arc<Config>,
    pub listeners: Vec<LoadedListener>,
    pub setup: Setup,
}

impl Prepared {
    /// Reads files, so it blocks.
    pub fn load(loader: &Loader) -> Result<Self, ConfigError> {
        Self::of(loader.load(Secrets::Read)?)
    }

    fn of(config: Config) -> Result<Self, ConfigError> {
        let config = Arc::new(config);
        Ok(Self { listeners: LoadedListener::load_all(&config)?, setup: Setup::load(&config)?, config })
    }
}

impl Daemon {
    pub(super) async fn reload(&self) {
        notify(&[NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect::<Vec<_>>());
        match self.try_reload().await {
            Ok(()) => tracing::info!("reloaded the config"),
            Err(error) => tracing::error!(error = error.to_string(), "reload failed; the old config stays in force"),
        }
        notify(&[NotifyState::Ready]);
    }

    async fn try_reload(&self) -> anyhow::Result<()> {
        let (loader, old) = (self.loader.clone(), self.config());
        let load = move || Prepared::of(keep_fixed_keys(loader.load(Secrets::Read)?, &old));
        let Prepared { config, listeners, setup } = tokio::task::spawn_blocking(load).await??;
        // The new hosts must be in place before the failure timers are ended.
        let previous = self.outbound.reconfigure(Arc::new(setup));
        if let Err(error) = self.scheduler.reconfigure(config.clone()).await {
            self.outbound.reconfigure(previous);
            return Err(error.into());
        }
        self.inbound.reconfigure(listeners);
        self.logging.set_level(config.log.level);
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.config.send_replace(config);
        Ok(())
    }
}

/// Puts back what only a restart can change, and says so.
fn keep_fixed_keys(mut new: Config, old: &Config) -> Config {
    let mut fixed = Vec::new();
    if new.repository != old.repository {
        new.repository = old.repository.clone();
        fixed.push("repository");
    }
    if new.log.is_json != old.log.is_json {
        new.log.is_json = old.log.is_json;
        fixed.push("the log's format");
    }
    // With the address goes its token, which the new address may not have needed.
    if new.http.as_ref().map(|http| http.address) != old.http.as_ref().map(|http| http.address) {
        new.http = old.http.clone();
        fixed.push("the address of [http], and with it any to its token or hosts,");
    }
    let (mut written, mut is_any_gone) = (std::mem::take(&mut new.listeners), false);
    for open in &old.listeners {
        let same = written.iter().position(|listener| listener.address == open.address);
        is_any_gone |= same.is_none();
        new.listeners.push(same.map_or_else(|| open.clone(), |index| written.remove(index)));
    }
    if is_any_gone || !written.is_empty() {
        fixed.push("a listener's address, and with it any to that listener's other keys,");
    }
    new.warnings
        .extend(fixed.iter().map(|key| format!("the change to {key} needs a restart; the old value stays until then")));
    new
}
