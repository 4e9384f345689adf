//! Raising the alarm. Alerts do not go through the outbox, which the trouble may keep from being written.
//!
//! A hook gets an alert when trouble has lasted for its `after`, and another if the trouble gets
//! worse. It gets the all-clear only on evidence: each processor that was stuck must since have
//! delivered mail, or have been tried without mail.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::endpoint::{BACKOFF, Endpoint};
use crate::admin::{Admin, Problem, Severity, Status};
use crate::clock::{Timestamp, as_millis};
use crate::config::{Config, HookEvent};
use crate::format::counted;
use crate::journal::Journal;
use crate::queue::Token;
use crate::repository::{self, Repository, event_body};

/// How often the status is read, so that a short `after` is kept to.
const EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    #[default]
    Calm,
    /// Mail flows, but some of it has died untold, or will expire behind a rate.
    Urgent,
    Stuck,
}

/// The trouble that a hook has been told of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Alert {
    level: Level,
    #[serde(with = "as_millis")]
    trouble_since: Timestamp,
    #[serde(with = "as_millis")]
    sent_at: Timestamp,
    stuck_processors: BTreeSet<String>,
}

pub struct Reading {
    status: Status,
    read_at: Timestamp,
    config: Arc<Config>,
    /// Since when there has been a problem of each level.
    urgent_since: Option<Instant>,
    stuck_since: Option<Instant>,
    is_leader: bool,
}

pub type Readings = Option<Arc<Reading>>;

fn level_of(problem: &Problem) -> Level {
    match problem.severity {
        Severity::Stuck | Severity::Down => Level::Stuck,
        _ if problem.is_urgent => Level::Urgent,
        _ => Level::Calm,
    }
}

impl Reading {
    /// The worst level that has lasted for `time`.
    fn level_for(&self, time: Duration) -> Level {
        let has_lasted = |since: Option<Instant>| since.is_some_and(|since| since.elapsed() >= time);
        if has_lasted(self.stuck_since) {
            Level::Stuck
        } else if has_lasted(self.urgent_since) {
            Level::Urgent
        } else {
            Level::Calm
        }
    }

    fn problems_at(&self, level: Level) -> impl Iterator<Item = &Problem> {
        self.status.problems.iter().filter(move |problem| level_of(problem) == level)
    }
}

/// Reads the status while any hook wants alerts.
pub async fn monitor(
    mut config: watch::Receiver<Arc<Config>>,
    repository: Arc<Repository>,
    journal: Arc<Journal>,
    readings: &watch::Sender<Readings>,
) {
    let mut urgent_since = None;
    let mut stuck_since = None;
    let mut is_leader = false;
    let wants_alerts = |config: &Arc<Config>| config.hooks_for(HookEvent::Alert).next().is_some();
    while let Ok(config) = config.wait_for(wants_alerts).await.map(|config| config.clone()) {
        let started = Instant::now();
        let read_at = repository.clock().now();
        let admin = Admin { repository: repository.clone(), config: config.clone(), journal: Some(journal.clone()) };
        if let Ok(status) = admin.status().await {
            let has = |level: Level| status.problems.iter().any(|problem| level_of(problem) == level);
            urgent_since = has(Level::Urgent).then(|| urgent_since.unwrap_or(started));
            stuck_since = has(Level::Stuck).then(|| stuck_since.unwrap_or(started));
            // While the database is away, whoever led before still does.
            is_leader = repository.is_leader().await.unwrap_or(is_leader);
            readings.send_replace(Some(Arc::new(Reading {
                status,
                read_at,
                config,
                urgent_since,
                stuck_since,
                is_leader,
            })));
        }
        // With very many destinations, this keeps looking at a few hundredths of a core.
        sleep((started.elapsed() * 40).clamp(EVERY, 4 * EVERY)).await;
    }
}

/// Sends one hook its alerts and all-clears.
pub async fn raise(endpoint: Arc<Endpoint>, mut readings: watch::Receiver<Readings>) {
    let Endpoint { repository, hook, .. } = &*endpoint;
    let mut told = Alert::default();
    let mut is_saved = true;
    while readings.changed().await.is_ok() {
        let Some(reading) = readings.borrow_and_update().clone() else { continue };
        // Another relay of the cluster may have sent the last one.
        if is_saved && let Ok(states) = repository.hook_states().await {
            let stored = states.into_iter().find(|state| state.key == hook.key).and_then(|state| state.alert);
            told = stored.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
        }
        if !reading.is_leader {
            continue;
        }
        if let Some((text, alert)) = news(&endpoint, &told, &reading).await {
            send_until_accepted(&endpoint, &text, &reading.status).await;
            told = alert;
            is_saved = false;
        } else if hook.events == [HookEvent::Alert]
            && reading.level_for(Duration::ZERO) == Level::Calm
            && told.level == Level::Calm
        {
            // The hook is owed nothing, so an old failure would never be seen to end.
            endpoint.note(None).await;
        }
        if !is_saved {
            let stored = if told.level == Level::Calm { None } else { serde_json::to_string(&told).ok() };
            is_saved = repository.note_alert(&hook.key, stored).await.is_ok();
        }
    }
}

/// What the hook is to be told now, and what it will then know.
async fn news(endpoint: &Endpoint, told: &Alert, reading: &Reading) -> Option<(String, Alert)> {
    let lasting = reading.level_for(endpoint.hook.after);
    if lasting > told.level {
        let worst = reading.problems_at(lasting).next()?;
        let text = format!("respool: {} {} {}", reading.status.summary, worst.text, worst.advice);
        let began = reading.problems_at(lasting).filter_map(|problem| problem.since).min();
        let alert = Alert {
            level: lasting,
            trouble_since: began.unwrap_or(reading.read_at - endpoint.hook.after),
            sent_at: reading.read_at,
            stuck_processors: reading
                .problems_at(Level::Stuck)
                .filter_map(|problem| problem.processor.clone())
                .collect(),
        };
        return Some((text, alert));
    }
    let present = reading.level_for(Duration::ZERO);
    if present >= told.level || !has_evidence(&endpoint.repository, told, &reading.config).await.ok()? {
        return None;
    }
    let text = all_clear(&endpoint.repository, told, reading).await.ok()?;
    Some((text, Alert { level: present, stuck_processors: BTreeSet::new(), ..told.clone() }))
}

/// Whether each processor that was stuck has worked since, or has been taken out of the config.
async fn has_evidence(repository: &Repository, told: &Alert, config: &Config) -> repository::Result<bool> {
    let states = repository.processor_states().await?;
    let mut in_force = told.stuck_processors.iter().map(String::as_str).filter(|name| config.smtp.contains_key(*name));
    Ok(in_force.all(|name| states.get(name).is_none_or(|state| state.last_success_at() >= told.sent_at)))
}

async fn all_clear(repository: &Repository, told: &Alert, reading: &Reading) -> repository::Result<String> {
    let mut text = format!("respool: The trouble is over. {}", reading.status.summary);
    let dead = repository.count_dead_since(told.trouble_since).await?;
    if dead > 0 {
        let selector = match Vec::from_iter(&told.stuck_processors)[..] {
            [processor] => format!("--destination {processor}"),
            _ => "--all".into(),
        };
        text += &format!(
            " It left {}. `respool dead list` shows them, and `respool dead replay {selector}` sends them again.",
            counted(dead, "dead letter")
        );
    }
    if let Some(left) = reading.problems_at(Level::Urgent).next() {
        text += &format!(" {}", left.text);
    }
    Ok(text)
}

async fn send_until_accepted(endpoint: &Endpoint, text: &str, status: &Status) {
    let id = Token::fresh();
    let body = event_body(HookEvent::Alert, text, status, endpoint.repository.clock().now());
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
