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
use crate::repository::{self, Selection, View};
use crate::retry::Fault;

/// Half of what Prometheus waits for a scrape.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn scrape(State(site): State<Arc<Site>>, headers: HeaderMap) -> impl IntoResponse {
    let (metrics, mut registry) = (&site.relay.journal.metrics, Registry::with_prefix("respool"));
    registry.register("accepted", "Messages accepted from clients", metrics.accepted.clone());
    registry.register("recipients", "Recipients delivered, deferred or given up", metrics.by_outcome.clone());
    registry.register(
        "accept_duration_seconds",
        "Time from a client's final dot to our 250",
        metrics.accept_seconds.clone(),
    );
    registry.register("attempt_duration_seconds", "Time that one attempt took", metrics.attempt_seconds.clone());
    registry.register("delivery_delay_seconds", "Time from receipt to delivery", metrics.delivery_seconds.clone());
    // The counters matter most when the repository is in trouble, so they are served without it.
    let (read, is_writable) =
        tokio::join!(tokio::time::timeout(READ_TIMEOUT, add_queue(&site, &mut registry)), site.is_writable());
    let is_up = is_writable && matches!(read, Ok(Ok(())));
    registry.register("repository_up", "Whether the repository works", gauge(is_up.into()));
    registry.register(
        "disk_low",
        "Whether new mail is refused for lack of space",
        gauge((!site.relay.spool.has_space()).into()),
    );

    // Writing to a string cannot fail.
    let (mut body, accept) = (String::new(), headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()));
    if accept.is_some_and(|accept| accept.contains("openmetrics")) {
        let _ = text::encode(&mut body, &registry);
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], body)
    } else {
        // The older format names counters otherwise, and is the only one that promtool reads.
        let _ = prometheus_text::encode(&mut body, &registry).and(text::encode_eof(&mut body));
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], body)
    }
}

async fn add_queue(site: &Site, registry: &mut Registry) -> repository::Result<()> {
    let (repository, all) = (&site.relay.repository, Selection::default());
    // So that a command that has just returned is counted.
    site.relay.journal.catch_up(repository).await?;
    let count = async {
        Ok::<_, repository::Error>((
            repository.count(View::Queue, &all).await?,
            repository.count(View::Dead, &all).await?,
        ))
    };
    let (queued, dead) = site.depths.get(count).await?;
    let age = repository.oldest().await?.map_or(0, |oldest| repository.clock().now().since(oldest).as_secs());
    let troubles = repository.troubles().await?;
    let with = |fault: Option<Fault>| troubles.iter().find(|(kind, _)| *kind == fault).map_or(0, |(_, count)| *count);
    let failing = Family::<[(&str, &str); 1], Gauge>::default();
    for fault in Fault::ALL {
        failing.get_or_create(&[("fault", fault.as_str())]).set(gauge(with(Some(fault))).get());
    }
    registry.register("queue_depth", "Recipients still owed mail", gauge(queued));
    registry.register("dead_letters", "Recipients given up on and kept", gauge(dead));
    registry.register("oldest_message_age_seconds", "Age of the oldest queued message", gauge(age));
    registry.register("destinations_failing", "Destinations behind a failure timer", failing);
    registry.register("destinations_paused", "Destinations paused by the operator", gauge(with(None)));
    Ok(())
}

fn gauge(value: u64) -> Gauge {
    let gauge = Gauge::default();
    gauge.set(i64::try_from(value).unwrap_or(i64::MAX));
    gauge
}
