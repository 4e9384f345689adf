//! `/metrics`. No label holds a domain or an address, so their number is fixed.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use prometheus_client::encoding::{prometheus_text, text};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Site;
use crate::admin::{Severity, Status};
use crate::clock::Timestamp;
use crate::retry::Fault;

/// Half of what Prometheus waits for a scrape.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn scrape(State(site): State<Arc<Site>>, headers: HeaderMap) -> impl IntoResponse {
    let metrics = &site.relay.journal.metrics;
    let mut registry = Registry::with_prefix("respool");
    registry.register("accepted", "Messages accepted from clients", metrics.accepted.clone());
    registry.register("recipients", "Recipients delivered, deferred or given up", metrics.by_outcome.clone());
    registry.register(
        "accept_duration_seconds",
        "Time from a client's final dot to our 250",
        metrics.accept_seconds.clone(),
    );
    registry.register("attempt_duration_seconds", "Time that one attempt took", metrics.attempt_seconds.clone());
    registry.register("delivery_delay_seconds", "Time from receipt to delivery", metrics.delivery_seconds.clone());
    registry.register("reports", "Those of the recipients that are of our own reports", metrics.reports.clone());
    let read = async {
        // So that a command that has just returned is counted.
        let _ = site.relay.journal.catch_up(&site.relay.repository).await;
        site.admin().status().await
    };
    // The counters matter most when the repository is in trouble, so they are served without it.
    let unread = || Status { health: Severity::Down, ..Status::default() };
    let status = tokio::time::timeout(READ_TIMEOUT, read).await.ok().and_then(Result::ok).unwrap_or_else(unread);
    add_status(&status, site.relay.repository.clock().now(), &mut registry);
    registry.register(
        "disk_low",
        "Whether new mail is refused for lack of space",
        gauge((!site.relay.intake.has_space()).into()),
    );

    // Writing to a string cannot fail.
    let mut body = String::new();
    let accept = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    if accept.is_some_and(|accept| accept.contains("openmetrics")) {
        let _ = text::encode(&mut body, &registry);
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], body)
    } else {
        // The older format names counters otherwise, and is the only one that promtool reads.
        let _ = prometheus_text::encode(&mut body, &registry).and(text::encode_eof(&mut body));
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], body)
    }
}

fn add_status(status: &Status, now: Timestamp, registry: &mut Registry) {
    let health = Family::<[(&str, &str); 1], Gauge>::default();
    for (word, severity) in Severity::WORDS {
        health.get_or_create(&[("state", word)]).set((status.health == severity).into());
    }
    registry.register("health", "1 for the state that `respool status` gives", health);
    let is_up = status.figures.is_some() && !status.is_unwritable;
    registry.register("repository_up", "Whether the repository works", gauge(is_up.into()));
    if let Some(at) = status.certificate_ends_at {
        let seconds = gauge(at.since(Timestamp::MIN).as_secs());
        registry.register("certificate_expiry_timestamp_seconds", "When the first of our certificates ends", seconds);
    }
    let Some(figures) = &status.figures else { return };
    let failing = Family::<[(&str, &str); 1], Gauge>::default();
    for (fault, count) in Fault::ALL.into_iter().zip(figures.failing) {
        failing.get_or_create(&[("fault", fault.as_str())]).set(gauge(count).get());
    }
    let age = figures.oldest_unheld_at.map_or(0, |oldest| now.since(oldest).as_secs());
    registry.register("queue_depth", "Recipients still owed mail", gauge(status.queued));
    registry.register("dead_letters", "Recipients given up on and kept", gauge(status.dead_letters));
    registry.register("oldest_message_age_seconds", "Age of the oldest queued message that is not held", gauge(age));
    registry.register("destinations_failing", "Destinations behind a failure timer", failing);
    registry.register("destinations_paused", "Destinations paused by the operator", gauge(figures.paused));
}

fn gauge(value: u64) -> Gauge {
    let gauge = Gauge::default();
    gauge.set(i64::try_from(value).unwrap_or(i64::MAX));
    gauge
}
