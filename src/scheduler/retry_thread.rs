//! What a retry thread does with its turn: take, send, record.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::Scheduler;
use super::destination_queue::{Sequel, Turn};
use super::receipts::AttemptReceipts;
use super::results::results_of;
use crate::clock::Timestamp;
use crate::config::Config;
use crate::outbound::{Attempt, Receipts};
use crate::queue::{Context, Input, QueuedRecipient, may_send};
use crate::repository::{self, Delivery, Position, RateUse, Results, Taken, Wanted};
use crate::retry::{Case, Destination, Evidence, Fault, Health, HealthChange, VerdictKind};
use crate::retry::{Names, Pair, Verdict};
use crate::spool;

impl Scheduler {
    pub(super) async fn take(
        self: Arc<Self>,
        config: Arc<Config>,
        turn: Turn,
        count: usize,
        search_from: Option<Position>,
    ) {
        let smtp = config.smtp_or_outbound(&turn.destination.processor);
        let claim = self.repository.new_claim();
        let wanted = Wanted {
            destination: turn.destination.clone(),
            health: turn.health.clone(),
            deliveries: u32::try_from(count).unwrap_or(u32::MAX),
            recipients_each: smtp.recipients_per_message,
            rates: smtp.rates.clone(),
            is_ranked: config.rules.has_priorities,
            claim,
            asked_at: turn.started.steady,
            search_from: search_from.clone(),
        };
        let taken = self.repository.take(wanted).await.unwrap_or_else(|error| {
            tracing::error!(processor = &*turn.destination.processor, %error, "cannot take mail from the queue");
            if let repository::Error::Unavailable(_) = error {
                self.undo_claim(claim);
            }
            let now = self.clock.now();
            let wait = Duration::from_secs(if error.is_damage() { 60 } else { 1 });
            Taken { next_due: Some(now), not_before: Some(now + wait), search_from, ..Taken::default() }
        });
        self.update(|dispatcher, now| dispatcher.taken(&turn, taken, now));
    }

    pub(super) async fn give_back(self: Arc<Self>, config: Arc<Config>, deliveries: Vec<Delivery>) {
        let unsent = |delivery: Delivery| self.unsent(rate_use(&config, &delivery, RateUse::Nothing), delivery);
        self.record(&config, deliveries.into_iter().map(unsent).collect()).await;
    }

    fn unsent(&self, rate_use: Option<RateUse>, delivery: Delivery) -> Results {
        let input = Input::GiveBack { claim: delivery.claim, destination_error: self.error_of(&delivery.destination) };
        Results {
            inputs: vec![input; delivery.recipients.len()],
            delivery,
            at: self.clock.now(),
            health: None,
            processor_state: None,
            rate_use,
            offered_at: None,
        }
    }

    pub(super) async fn send(self: Arc<Self>, config: Arc<Config>, turn: Turn, delivery: Delivery) {
        let id = delivery.message.id.clone();
        if AssertUnwindSafe(self.deliver(&config, &turn, delivery)).catch_unwind().await.is_err() {
            tracing::error!(%id, "an internal error interrupted this message; it goes again after a restart");
        }
        self.update(|dispatcher, now| dispatcher.sent(&turn, now));
    }

    async fn deliver(self: &Arc<Self>, config: &Arc<Config>, turn: &Turn, mut delivery: Delivery) {
        self.set_aside(config, &mut delivery).await;
        if delivery.recipients.is_empty() {
            return;
        }
        let receipts = AttemptReceipts::new(self, config, &delivery, turn.started.wall);
        self.watch.lock().begin(&delivery, self.clock.now());
        let mut attempt = self.attempt(&delivery, &receipts).await;
        let recorded = receipts.into_recorded();
        let rate_use = rate_use(config, &delivery, attempt.rate_use);

        let chance = fastrand::f64() * 2.0 - 1.0;
        let (config, at, Sequel { decision, health, sweep }) = self.judge(turn, &delivery, &attempt, chance);
        let processor_state = self.watch.lock().end(&delivery, &attempt.verdicts, decision.deferral, at);
        let verdicts = std::mem::take(&mut attempt.verdicts).into_iter().enumerate();
        let unrecorded = verdicts.filter(|(index, _)| !recorded.contains(index));
        let results = results_of(&delivery, unrecorded, decision, chance, at);
        self.record_offer(
            &config,
            Results { health: health.clone(), processor_state, rate_use, ..results },
            turn.started.wall,
        )
        .await;
        drop(attempt.lease);

        if let Some(health) = health.filter(|_| decision.change != Some(HealthChange::Noted)) {
            log_health(&config, &turn.destination, &health);
        }
        if decision.change == Some(HealthChange::Recovered) {
            self.update(|dispatcher, now| dispatcher.note_due(&turn.destination, now.wall, now));
        }
        if let Some(watched) = sweep {
            self.tasks.spawn(self.clone().sweep(turn.clone(), watched));
        }
    }

    /// Gives back the recipients that must not be sent here: too old, or routed elsewhere by now.
    async fn set_aside(self: &Arc<Self>, config: &Arc<Config>, delivery: &mut Delivery) {
        let context = Context { config, message: &delivery.message, now: self.clock.now() };
        let recipients: Vec<QueuedRecipient> =
            delivery.recipients.extract_if(.., |row| !may_send(row, context)).collect();
        if !recipients.is_empty() {
            let rate_use = rate_use(config, delivery, RateUse::Nothing).filter(|_| delivery.recipients.is_empty());
            self.record(config, vec![self.unsent(rate_use, Delivery { recipients, ..delivery.clone() })]).await;
        }
    }

    /// A panic costs this message an attempt, and nothing else.
    async fn attempt(&self, delivery: &Delivery, receipts: &dyn Receipts) -> Attempt {
        let started = tokio::time::Instant::now();
        let attempt = AssertUnwindSafe(self.transport.send(delivery, receipts)).catch_unwind().await;
        self.journal.metrics.attempt_seconds.observe(started.elapsed().as_secs_f64());
        attempt.unwrap_or_else(|_| {
            let reply = "an internal error interrupted the delivery; see the log";
            let verdict = Verdict::new(VerdictKind::Deferred, Some(reply.into()));
            Attempt::uniform(delivery.recipients.len(), verdict, Evidence::Nothing)
        })
    }

    /// Tells the dispatcher what the attempt found out. The results then go by the same config and time.
    fn judge(
        self: &Arc<Self>,
        turn: &Turn,
        delivery: &Delivery,
        attempt: &Attempt,
        chance: f64,
    ) -> (Arc<Config>, Timestamp, Sequel) {
        let is_concerned = |verdict: &Verdict| match attempt.evidence {
            Evidence::Works => verdict.kind == VerdictKind::Delivered,
            Evidence::Refusal(_) => verdict.is_evidence,
            _ => true,
        };
        let rows = delivery.recipients.iter().zip(&attempt.verdicts);
        let concerned = rows.filter(|(_, verdict)| is_concerned(verdict)).map(|(row, _)| row);
        let names = || Names::of(&delivery.message, concerned.clone().map(|row| &row.recipient.address));
        let mut deferrals = concerned.clone().map(|row| row.progress.deferral);
        let last_deferral = deferrals.next().flatten().filter(|first| deferrals.all(|other| other == Some(*first)));
        self.update(|dispatcher, now| {
            let config = dispatcher.config().clone();
            let progress = delivery.recipients.first().map(|row| &row.progress);
            let policy = config.policy(progress.map_or("", |progress| &progress.policy));
            let delay =
                progress.map(|progress| progress.delay_if_deferred(policy, now.wall, chance)).unwrap_or_default();
            let case = Case {
                evidence: &attempt.evidence,
                error: &attempt.error,
                attempt_kind: turn.attempt_kind,
                began_at: turn.started.wall,
                health: &turn.health,
                names: &names,
                last_deferral,
                policy,
                delay,
                retry_after: attempt.verdicts.iter().filter_map(|verdict| verdict.not_before).max(),
            };
            dispatcher.set_overlapping(&turn.destination, attempt.overlaps);
            let sequel = dispatcher.judge(turn, &case, now);
            (config, now.wall, sequel)
        })
    }

    /// Stores what a hop has said in an attempt that began at `began_at`.
    pub(super) async fn record_offer(
        self: &Arc<Self>,
        config: &Arc<Config>,
        mut results: Results,
        began_at: Timestamp,
    ) {
        if self.bears_on_unknown_replies(&results) {
            results.offered_at = Some(began_at);
        }
        self.record(config, vec![results]).await;
    }

    /// Under MX delivery, and for our own bounces, every rejection stands.
    fn bears_on_unknown_replies(&self, Results { delivery, inputs, .. }: &Results) -> bool {
        let envelope = &delivery.message.envelope;
        if !delivery.destination.is_gateway() || envelope.is_bounce() {
            return false;
        }
        let mut delivered = Vec::new();
        for (row, input) in delivery.recipients.iter().zip(inputs) {
            let Input::Result(result) = input else { continue };
            if result.verdict.unknown_reply.is_some() || row.progress.kept.is_some() {
                return true;
            }
            if result.verdict.kind == VerdictKind::Delivered {
                delivered.push(&row.recipient.address);
            }
        }
        let pairs = delivered.iter().map(|to| Pair::of(envelope.sender_text(), to));
        let known = self.unknown_replies.lock();
        !delivered.is_empty()
            && known.get(&delivery.destination.processor).is_some_and(|replies| replies.awaits_delivery(pairs))
    }

    /// Stores results, however long that takes.
    async fn record(self: &Arc<Self>, config: &Arc<Config>, results: Vec<Results>) {
        let results = Arc::<[Results]>::from(results);
        let terms = spool::terms(config.clone());
        let applied = self.persist(|| self.repository.record(results.clone(), &terms)).await;
        self.note(&applied, config);
    }
}

/// `None` unless the delivery was counted against a rate.
fn rate_use(config: &Config, delivery: &Delivery, used: RateUse) -> Option<RateUse> {
    let has_rate = !config.smtp_or_outbound(&delivery.destination.processor).rates.is_empty();
    has_rate.then_some(used)
}

fn log_health(config: &Config, at: &Destination, health: &Health) {
    let processor = &*at.processor;
    let destination = config.smtp_or_outbound(processor).gateway_list().unwrap_or_else(|| at.domain.to_string());
    let Some(timer) = &health.timer else {
        return tracing::info!(processor, destination, "destination recovered");
    };
    let fault = timer.symptom.fault().as_str();
    let failures = timer.failures;
    let error = &timer.last_error;
    let next_probe = timer.next_probe_at.to_string();
    match timer.symptom.fault() {
        Fault::Network | Fault::Busy => {
            tracing::warn!(processor, destination, fault, failures, error, next_probe, "destination failing")
        }
        Fault::Setup | Fault::Quota => {
            tracing::error!(processor, destination, fault, failures, error, next_probe, "destination failing")
        }
    }
}
