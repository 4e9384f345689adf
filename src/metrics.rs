//! What this process has done since it started.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

#[derive(Debug)]
pub struct Metrics {
    pub accepted: Counter,
    /// Recipients by outcome. `delivered`, `deferred` and `failed` are members of this family.
    pub by_outcome: Family<[(&'static str, &'static str); 1], Counter>,
    pub delivered: Counter,
    pub deferred: Counter,
    pub failed: Counter,
    /// Like `by_outcome`, for our own delivery status notifications alone.
    pub reports: Family<[(&'static str, &'static str); 1], Counter>,
    /// From the final dot to the 250.
    pub accept_seconds: Histogram,
    pub attempt_seconds: Histogram,
    /// From receipt to delivery.
    pub delivery_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let by_outcome = Family::<_, Counter>::default();
        let [delivered, deferred, failed] = ["delivered", "deferred", "failed"]
            .map(|outcome| by_outcome.get_or_create(&[("outcome", outcome)]).clone());
        Self {
            accepted: Counter::default(),
            reports: Family::default(),
            by_outcome,
            delivered,
            deferred,
            failed,
            accept_seconds: Histogram::new(exponential_buckets(0.0005, 2.0, 14)),
            attempt_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 11)),
            delivery_seconds: Histogram::new(exponential_buckets(0.004, 4.0, 14)),
        }
    }
}
