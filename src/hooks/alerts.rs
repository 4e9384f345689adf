//! Raising the alarm. Alerts do not go through the outbox, which the trouble may keep from being written.
//!
//! A hook gets an alert for each trouble that has lasted for its `after`. A trouble is one stuck processor, or
//! one cause such as untold mail. The hook gets the all-clear only on evidence: each processor that was stuck must
//! since have delivered mail, or have been tried without mail.

use std::collections::{BTreeMap, BTreeSet};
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
use crate::repository::{self, ProcessorState, Repository, event_body};
use crate::retry::Fault;

/// How often the status is read, so that a short `after` is kept to.
const EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
    /// The names of the troubles that are not known to be over. They get no second alert.
    troubles: BTreeSet<String>,
}

pub struct Reading {
    status: Status,
    read_at: Timestamp,
    config: Arc<Config>,
    /// When each trouble began, by its name.
    troubles: BTreeMap<String, Instant>,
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

fn trouble_of(problem: &Problem) -> String {
    match &problem.processor {
        Some(processor) if !problem.is_urgent || problem.severity >= Severity::Stuck => name_of_stuck(processor),
        _ => problem.cause.to_string(),
    }
}

fn name_of_stuck(processor: &str) -> String {
    format!("processor {processor}")
}

/// When each trouble in `status` began. `known` has those of the reading before.
fn troubles_in(status: &Status, known: &BTreeMap<String, Instant>, now: Instant) -> BTreeMap<String, Instant> {
    let mut troubles = BTreeMap::new();
    for problem in &status.problems {
        let name = trouble_of(problem);
        let since = known.get(&name).copied();
        // On a short schedule, a gateway that goes on failing is stuck only while it has mail.
        let goes_on = since.is_some() && Fault::named(&problem.cause).is_some() && problem.recipients == 0;
        if level_of(problem) > Level::Calm || goes_on {
            troubles.insert(name, since.unwrap_or(now));
        }
    }
    troubles
}

impl Reading {
    fn level(&self) -> Level {
        self.status.problems.iter().map(level_of).max().unwrap_or_default()
    }

    /// The problems that call for an alert and have lasted for `time`, the worst first.
    fn lasting(&self, time: Duration) -> impl Iterator<Item = &Problem> {
        let has_lasted = move |problem: &&Problem| {
            self.troubles.get(&trouble_of(problem)).is_some_and(|since| since.elapsed() >= time)
        };
        self.problems_at(Level::Stuck).chain(self.problems_at(Level::Urgent)).filter(has_lasted)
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
    let mut troubles = BTreeMap::new();
    let mut is_leader = false;
    let wants_alerts = |config: &Arc<Config>| config.hooks_for(HookEvent::Alert).next().is_some();
    while let Ok(config) = config.wait_for(wants_alerts).await.map(|config| config.clone()) {
        let started = Instant::now();
        let read_at = repository.clock().now();
        let admin = Admin { repository: repository.clone(), config: config.clone(), journal: Some(journal.clone()) };
        if let Ok(status) = admin.status().await {
            troubles = troubles_in(&status, &troubles, started);
            // While the database is away, whoever led before still does.
            is_leader = repository.is_leader().await.unwrap_or(is_leader);
            readings.send_replace(Some(Arc::new(Reading {
                status,
                read_at,
                config,
                troubles: troubles.clone(),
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
        if let Ok(true) = forget_ended_troubles(repository, &mut told, &reading).await {
            is_saved = false;
        }
        if let Some((text, alert)) = news(&endpoint, &told, &reading).await {
            send_until_accepted(&endpoint, &text, &reading.status).await;
            told = alert;
            is_saved = false;
        } else if hook.events == [HookEvent::Alert] && reading.level() == Level::Calm && told.level == Level::Calm {
            // The hook is owed nothing, so an old failure would never be seen to end.
            endpoint.note(None).await;
        }
        if !is_saved {
            let stored = if told.level == Level::Calm { None } else { serde_json::to_string(&told).ok() };
            is_saved = repository.note_alert(&hook.key, stored).await.is_ok();
        }
    }
}

/// Has a trouble that is over get a new alert if it comes back, even before any all-clear. True if `told` has changed.
async fn forget_ended_troubles(
    repository: &Repository,
    told: &mut Alert,
    reading: &Reading,
) -> repository::Result<bool> {
    if told.troubles.iter().all(|name| reading.troubles.contains_key(name)) {
        return Ok(false);
    }
    let unproven: Vec<String> =
        unproven_processors(repository, told, reading).await?.into_iter().map(name_of_stuck).collect();
    let before = told.troubles.len();
    told.troubles.retain(|name| reading.troubles.contains_key(name) || unproven.contains(name));
    Ok(told.troubles.len() < before)
}

/// What the hook is to be told now, and what it will then know.
async fn news(endpoint: &Endpoint, told: &Alert, reading: &Reading) -> Option<(String, Alert)> {
    let after = endpoint.hook.after;
    if let Some(worst) = reading.lasting(after).find(|problem| !told.troubles.contains(&trouble_of(problem))) {
        let text = format!("respool: {} {} {}", reading.status.summary, worst.text, worst.advice);
        let mut alert = told.clone();
        if told.level == Level::Calm {
            let began = reading.lasting(after).filter_map(|problem| problem.since).min();
            alert = Alert { trouble_since: began.unwrap_or(reading.read_at - after), ..Alert::default() };
        }
        alert.level = alert.level.max(level_of(worst));
        if level_of(worst) == Level::Stuck {
            let unproven = unproven_processors(&endpoint.repository, told, reading).await;
            alert.stuck_processors = unproven.into_iter().flatten().map(str::to_owned).collect();
            alert
                .stuck_processors
                .extend(reading.problems_at(Level::Stuck).filter_map(|problem| problem.processor.clone()));
            alert.sent_at = reading.read_at;
        }
        // The body of an alert has every problem.
        alert.troubles.extend(reading.lasting(after).map(trouble_of));
        return Some((text, alert));
    }
    let present = reading.level();
    if present >= told.level || !unproven_processors(&endpoint.repository, told, reading).await.ok()?.is_empty() {
        return None;
    }
    let text = all_clear(&endpoint.repository, told, reading).await.ok()?;
    // The all-clear names an urgent problem that is left.
    let troubles = reading.problems_at(Level::Urgent).map(trouble_of).collect();
    Some((text, Alert { level: present, stuck_processors: BTreeSet::new(), troubles, ..told.clone() }))
}

/// The processors that were stuck, and have not been seen to work since.
async fn unproven_processors<'a>(
    repository: &Repository,
    told: &'a Alert,
    reading: &Reading,
) -> repository::Result<Vec<&'a str>> {
    let states = repository.processor_states().await?;
    let has_worked = |state: &ProcessorState| state.last_success_at() >= told.sent_at;
    let mut unproven = Vec::new();
    for name in told.stuck_processors.iter().map(String::as_str) {
        let is_proven = match states.get(name) {
            Some(state) if reading.config.smtp.contains_key(name) => has_worked(state),
            // It has left the config, and its mail has gone to another processor.
            _ => reading.status.queued == 0 || states.values().any(has_worked),
        };
        if !is_proven {
            unproven.push(name);
        }
    }
    Ok(unproven)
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
