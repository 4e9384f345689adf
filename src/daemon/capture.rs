//! Keeping a relay that runs with `--capture` away from real mail.

use super::SERVED;
use crate::config::{Config, ConfigError, Loader};
use crate::format::counted;
use crate::repository::Repository;

/// A capturing relay would take queued mail for its own, and record it as delivered.
pub async fn refuse_to_mix(config: &Config, repository: &Repository) -> anyhow::Result<()> {
    let name = repository.name();
    if repository.is_shared() && repository.relays().await? > 0 {
        let other: Option<Loader> = repository.setting(SERVED).await?.and_then(|text| serde_json::from_str(&text).ok());
        if other.is_some_and(|other| other.overrides.capture != config.is_capturing_all) {
            let problem = format!("relays with and without --capture cannot share {name}; stop the other relay first");
            return Err(ConfigError::new(problem).into());
        }
    }
    if !config.is_capturing_all {
        return Ok(());
    }
    match repository.queue_counts().await?.queued() {
        0 => Ok(()),
        queued => Err(ConfigError::new(format!(
            "{name} has queued mail for {}, which --capture would never send; name another with --repository",
            counted(queued, "recipient")
        ))
        .into()),
    }
}
