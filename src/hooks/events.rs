//! Emptying one hook's outbox.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::endpoint::{BACKOFF, Endpoint};
use crate::config::Target;
use crate::repository::{self, OwedEvent, Repository};

const BATCH: u32 = 128;
/// Requests at a time. One message's events share a lane, which keeps them in order.
const LANES: usize = 8;

pub async fn send(endpoint: Arc<Endpoint>) {
    let mut fruitless_rounds = 0;
    loop {
        let pause = match round(&endpoint).await {
            Ok(Round::Sent) => {
                fruitless_rounds = 0;
                continue;
            }
            Ok(Round::AllFailed) => {
                fruitless_rounds += 1;
                BACKOFF.at(fruitless_rounds)
            }
            Ok(Round::NothingDue) => Repository::WATCH,
            // The relay logs the repository's trouble. What was sent and not noted goes again.
            Err(_) => Duration::from_secs(5),
        };
        sleep(pause).await;
    }
}

/// Apart from sending, which a silent endpoint holds up.
pub async fn keep_bounded(endpoint: Arc<Endpoint>) {
    let mut was_full = false;
    loop {
        sleep(Duration::from_secs(1)).await;
        let is_full = endpoint.repository.trim_outbox(&endpoint.hook.key).await.is_ok_and(|dropped| dropped > 0);
        if is_full && !was_full {
            tracing::error!(hook = endpoint.hook.name(), "a hook's outbox is full, so its oldest events are dropped");
        }
        was_full = is_full;
    }
}

enum Round {
    NothingDue,
    Sent,
    AllFailed,
}

async fn round(endpoint: &Endpoint) -> repository::Result<Round> {
    let (repository, key) = (&endpoint.repository, &endpoint.hook.key);
    let due = repository.due_events(key, BATCH).await?;
    if due.is_empty() || !repository.is_leader().await? {
        return Ok(Round::NothingDue);
    }
    // A script is not expected to cope with running beside itself.
    let width = if matches!(endpoint.hook.target, Target::Url(_)) { LANES } else { 1 };
    let mut lanes: BTreeMap<usize, Vec<OwedEvent>> = BTreeMap::new();
    for event in due {
        let lane = event.id.as_str().bytes().map(usize::from).sum::<usize>() % width;
        lanes.entry(lane).or_default().push(event);
    }
    let tried: Vec<(OwedEvent, Option<String>)> =
        join_all(lanes.into_values().map(|events| send_lane(endpoint, events))).await.concat();
    let has_sent = tried.iter().any(|(_, error)| error.is_none());
    endpoint.note(tried.iter().find_map(|(_, error)| error.clone())).await;
    let with_wait = |(event, error): (OwedEvent, Option<String>)| {
        let wait = error.map(|_| BACKOFF.at(event.failures + 1));
        (event, wait)
    };
    repository.settle_events(key, tried.into_iter().map(with_wait).collect()).await?;
    Ok(if has_sent { Round::Sent } else { Round::AllFailed })
}

/// Stops at the first failure. That event then waits, so one that is always refused does not hold up the rest.
async fn send_lane(endpoint: &Endpoint, events: Vec<OwedEvent>) -> Vec<(OwedEvent, Option<String>)> {
    let mut tried = Vec::new();
    for event in events {
        let error = endpoint.send(event.seq, &event.body).await.err();
        let has_failed = error.is_some();
        tried.push((event, error));
        if has_failed {
            break;
        }
    }
    tried
}
