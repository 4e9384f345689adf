//! What the scheduler needs to know of the config.

use crate::config::Config;
use crate::retry::Destination;

/// What the config says of a destination.
#[derive(Clone, Copy, Debug, Default)]
pub struct DestinationSettings {
    pub connections: usize,
    /// Near a rate's limit no mail is claimed ahead, since it would keep a share from mail that could go.
    pub has_rate: bool,
    /// Whether another processor makes this destination's retries.
    pub diverts: bool,
}

impl DestinationSettings {
    pub fn of(config: &Config, destination: &Destination) -> Self {
        let smtp = config.smtp_or_outbound(&destination.processor);
        Self {
            connections: smtp.connections.min(config.threads - threads_kept_for_others(config)).max(1),
            has_rate: !smtp.rates.is_empty(),
            diverts: smtp.policy.retry_processor != *smtp.name(),
        }
    }
}

/// Where there can be several destinations, slow ones must leave threads for the rest.
pub fn threads_kept_for_others(config: &Config) -> usize {
    let has_rivals = config.smtp.len() > 1 || config.outbound.gateways.is_empty();
    if has_rivals { (config.threads / 4).max(1) } else { 0 }
}
