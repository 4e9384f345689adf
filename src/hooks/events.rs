//! Emptying one hook's outbox.
//!
//! Each event gets its first try at once, whatever became of the others. Only retries are slowed
//! down, the more the longer nothing gets through.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until};

use super::endpoint::{BACKOFF, Endpoint, HookError};
use crate::clock::Timestamp;
use crate::config::Target;
use crate::repository::{self, DueEvents, OwedEvent, Repository};

/// Bounds how many events one round reads and settles.
const BATCH: u32 = 128;
/// Requests at a time. One message's events share a lane, which keeps them in order.
const LANES: usize = 8;
/// An event is dated before its commit, by at most this.
const SLOW_COMMIT: Duration = Duration::from_secs(20);

/// Beyond this many, a working hook's oldest events are dropped. The bound is high because such a hook only has a
/// burst to catch up with.
const MAX_EVENTS_WHILE_WORKING: u32 = 1_000_000;
/// Beyond this many, a failing hook's oldest events are dropped, so that its outbox cannot fill the repository.
const MAX_EVENTS_WHILE_FAILING: u32 = 50_000;
/// A hook counts as failing once it has accepted no event for this long.
const FAILING_AFTER: Duration = Duration::from_mins(1);

pub async fn send(endpoint: Arc<Endpoint>) {
    let mut sender = Sender { endpoint, retry_pauses: 0, retries_at: Instant::now(), untried_from: Timestamp::MIN };
    loop {
        match sender.round().await {
            Ok(true) => {}
            Ok(false) => sleep(Repository::WATCH).await,
            // The relay logs the repository's trouble. What was sent and not noted goes again.
            Err(_) => sleep(Duration::from_secs(5)).await,
        }
        if sender.endpoint.not_before() > Instant::now() {
            sleep_until(sender.endpoint.not_before()).await;
        }
    }
}

/// Trims the outbox. This is a task of its own, because a silent endpoint holds up sending.
pub async fn keep_bounded(endpoint: Arc<Endpoint>) {
    let mut was_full = false;
    loop {
        let is_working = endpoint.has_worked_within(FAILING_AFTER);
        let most = if is_working { MAX_EVENTS_WHILE_WORKING } else { MAX_EVENTS_WHILE_FAILING };
        let repository = &endpoint.repository;
        // In a cluster, only the relay that sends the events knows whether the hook works.
        let is_full = repository.is_leader().await.unwrap_or(false)
            && repository.trim_outbox(&endpoint.hook.key, most).await.is_ok_and(|dropped| dropped > 0);
        if is_full && !was_full {
            tracing::error!(hook = endpoint.hook.name(), "a hook's outbox is full, so its oldest events are dropped");
        }
        was_full = is_full;
        // Counting many events takes long.
        sleep(Duration::from_secs(if is_working { 10 } else { 1 })).await;
    }
}

struct Sender {
    endpoint: Arc<Endpoint>,
    /// How often retries have been put off since an event last got through, and until when.
    retry_pauses: u64,
    retries_at: Instant,
    /// No untried event is older than this time, which saves reading past all the events that have failed.
    untried_from: Timestamp,
}

impl Sender {
    /// Tries one batch. True if any of it got through.
    async fn round(&mut self) -> repository::Result<bool> {
        let may_retry = self.retries_at <= Instant::now();
        let due = self.due_events(may_retry).await?;
        let endpoint = &*self.endpoint;
        if due.is_empty() || !endpoint.repository.is_leader().await? {
            return Ok(false);
        }
        let tried = send_batch(endpoint, due).await;
        let has_sent = tried.iter().any(|(_, failure)| failure.is_none());
        endpoint.note(tried.iter().find_map(|(_, failure)| Some(failure.as_ref()?.text.clone()))).await;
        if has_sent {
            self.retry_pauses = 0;
            self.retries_at = Instant::now();
        } else if may_retry {
            self.retry_pauses += 1;
            self.retries_at = Instant::now() + BACKOFF.at(self.retry_pauses);
        }
        let with_wait = |(event, failure): (OwedEvent, Option<HookError>)| {
            let wait = failure.map(|_| BACKOFF.at(event.failures + 1));
            (event, wait)
        };
        endpoint.repository.settle_events(&endpoint.hook.key, tried.into_iter().map(with_wait).collect()).await?;
        Ok(has_sent)
    }

    async fn due_events(&mut self, may_retry: bool) -> repository::Result<Vec<OwedEvent>> {
        let Endpoint { repository, hook, .. } = &*self.endpoint;
        if may_retry {
            return repository.due_events(&hook.key, DueEvents::All, BATCH).await;
        }
        let lately = repository.clock().now() - SLOW_COMMIT;
        let which = DueEvents::UntriedFrom(self.untried_from.min(lately));
        let due = repository.due_events(&hook.key, which, BATCH).await?;
        self.untried_from = due.first().map_or(lately, |oldest| oldest.due_at);
        Ok(due)
    }
}

async fn send_batch(endpoint: &Endpoint, events: Vec<OwedEvent>) -> Vec<(OwedEvent, Option<HookError>)> {
    // A script is not expected to cope with running beside itself.
    let width = if matches!(endpoint.hook.target, Target::Url(_)) { LANES } else { 1 };
    let mut lanes: BTreeMap<usize, Vec<OwedEvent>> = BTreeMap::new();
    for event in events {
        let lane = event.id.as_str().bytes().map(usize::from).sum::<usize>() % width;
        lanes.entry(lane).or_default().push(event);
    }
    join_all(lanes.into_values().map(|events| send_lane(endpoint, events))).await.concat()
}

/// Goes on past an event that is refused, but stops when the endpoint itself fails.
async fn send_lane(endpoint: &Endpoint, events: Vec<OwedEvent>) -> Vec<(OwedEvent, Option<HookError>)> {
    let mut tried = Vec::new();
    for event in events {
        if endpoint.not_before() > Instant::now() {
            break;
        }
        let failure = endpoint.send(event.seq, &event.body).await.err();
        let is_endpoint_failing = failure.as_ref().is_some_and(|failure| !failure.is_refusal);
        tried.push((event, failure));
        if is_endpoint_failing {
            break;
        }
    }
    tried
}
