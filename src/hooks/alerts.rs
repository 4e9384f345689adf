//! Raising the alarm. Alerts do not go through the outbox, which the trouble may keep from being written.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::endpoint::{BACKOFF, Endpoint};
use crate::admin::{Admin, Severity, Status};
use crate::config::{Config, HookEvent};
use crate::journal::Journal;
use crate::queue::Token;
use crate::repository::{Repository, event_body};

/// The shortest wait between two readings of the status.
const EVERY: Duration = Duration::from_millis(500);

pub struct Reading {
    status: Status,
    /// Since when mail has been stuck, or the relay down.
    bad_since: Option<Instant>,
    is_leader: bool,
}

pub type Readings = Option<Arc<Reading>>;

/// Reads the status while any hook wants alerts.
pub async fn monitor(
    mut config: watch::Receiver<Arc<Config>>,
    repository: Arc<Repository>,
    journal: Arc<Journal>,
    readings: &watch::Sender<Readings>,
) {
    let mut bad_since = None;
    let mut is_leader = false;
    let wants_alerts = |config: &Arc<Config>| config.hooks_for(HookEvent::Alert).next().is_some();
    while let Ok(config) = config.wait_for(wants_alerts).await.map(|config| config.clone()) {
        let started = Instant::now();
        let admin = Admin { repository: repository.clone(), config, journal: Some(journal.clone()) };
        if let Ok(status) = admin.status().await {
            bad_since = (status.health >= Severity::Stuck).then(|| bad_since.unwrap_or(started));
            // While the database is unreachable, the relay that led before still leads.
            is_leader = repository.is_leader().await.unwrap_or(is_leader);
            readings.send_replace(Some(Arc::new(Reading { status, bad_since, is_leader })));
        }
        // A reading is slow with very many destinations. Waiting 40 times as long keeps the cost to a few hundredths
        // of a core.
        sleep((started.elapsed() * 40).clamp(EVERY, 4 * EVERY)).await;
    }
}

/// Tells one hook once when trouble has lasted, and once when it is over.
pub async fn raise(endpoint: Arc<Endpoint>, mut readings: watch::Receiver<Readings>) {
    let repository = &endpoint.repository;
    let hook = &endpoint.hook;
    // Set while the repository has not yet stored whether the hook was last told of trouble.
    let mut unsaved = None;
    let mut was_alerted = false;
    while readings.changed().await.is_ok() {
        let Some(reading) = readings.borrow_and_update().clone() else { continue };
        if unsaved.is_none()
            && let Ok(states) = repository.hook_states().await
        {
            was_alerted = states.iter().any(|state| state.key == hook.key && state.is_alerted);
        }
        let is_alert = reading.bad_since.is_some_and(|since| was_alerted || since.elapsed() >= hook.after);
        if reading.is_leader && is_alert != was_alerted {
            send_until_accepted(&endpoint, &reading.status).await;
            was_alerted = is_alert;
            unsaved = Some(is_alert);
        }
        if unsaved.is_some() && repository.note_alerted(&hook.key, was_alerted).await.is_ok() {
            unsaved = None;
        }
    }
}

async fn send_until_accepted(endpoint: &Endpoint, status: &Status) {
    let text = match status.problems.first() {
        Some(worst) if status.health >= Severity::Stuck => {
            format!("respool: {} {} {}", status.summary, worst.text, worst.advice)
        }
        _ => format!("respool: The trouble is over. {}", status.summary),
    };
    let id = Token::fresh();
    let body = event_body(HookEvent::Alert, &text, status, endpoint.repository.clock().now());
    for failures in 1.. {
        let error = endpoint.send(id, &body).await.err().map(|failure| failure.text);
        let is_sent = error.is_none();
        endpoint.note(error).await;
        if is_sent {
            return tracing::info!(hook = endpoint.hook.name(), health = status.health.as_str(), "alert sent");
        }
        sleep(BACKOFF.at(failures)).await;
    }
}
