//! A delivery from claim to record. `claim` takes mail out of the queue, and `deliver` tells the rest of the story.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::Scheduler;
use super::receipts::AttemptReceipts;
use super::recording::{rate_use, results_of};
use super::turn::{FollowUp, Turn};
use crate::clock::Timestamp;
use crate::config::Config;
use crate::outbound::{Attempt, Receipts};
use crate::queue::{Context, QueuedRecipient, may_send};
use crate::repository::{self, Delivery, Position, RateUse};
use crate::retry::{Case, Deferral, Destination, Evidence, Fault, Health, HealthChange, Names, Verdict, VerdictKind};
use crate::spool::{self, ClaimRequest, Claimed, Results};

/// How long to wait after a claim has failed. Most trouble soon passes, and damage does not.
const RETRY_CLAIM: Duration = Duration::from_secs(1);
const RETRY_CLAIM_AFTER_DAMAGE: Duration = Duration::from_secs(60);

/// An attempt, with what the dispatcher has made of it.
struct Judged {
    follow_up: FollowUp,
    /// The results go by the same config, time and jitter as the decision did.
    config: Arc<Config>,
    at: Timestamp,
    chance: f64,
}

impl Scheduler {
    /// Claims up to `count` deliveries, and gives them to the dispatcher. The dispatcher later starts one `send` for each.
    pub(super) async fn claim(
        self: Arc<Self>,
        config: Arc<Config>,
        turn: Turn,
        count: usize,
        search_from: Option<Position>,
    ) {
        let smtp = config.smtp_or_outbound(&turn.destination.processor);
        let claim = self.repository.new_claim();
        let request = ClaimRequest {
            destination: turn.destination.clone(),
            health: turn.health.clone(),
            deliveries: u32::try_from(count).unwrap_or(u32::MAX),
            recipients_each: smtp.recipients_per_message,
            rates: smtp.rates.clone(),
            has_priorities: config.rules.has_priorities,
            claim,
            asked_at: turn.started.steady,
            search_from: search_from.clone(),
        };
        let claimed = spool::claim(&self.repository, request).await.unwrap_or_else(|error| {
            tracing::error!(processor = &*turn.destination.processor, %error, "cannot take mail from the queue");
            self.note_own_error(&format!("cannot take mail from the queue: {error}"));
            if let repository::Error::Unavailable(_) = error {
                self.undo_claim(claim);
            }
            let now = self.clock.now();
            let wait = if error.is_damage() { RETRY_CLAIM_AFTER_DAMAGE } else { RETRY_CLAIM };
            Claimed { next_due: Some(now), not_before: Some(now + wait), search_from, ..Claimed::default() }
        });
        self.update(|dispatcher, now| dispatcher.claimed(&turn, claimed, now));
    }

    pub(super) async fn send(self: Arc<Self>, config: Arc<Config>, turn: Turn, delivery: Delivery) {
        let id = delivery.message.id.clone();
        if AssertUnwindSafe(self.deliver(&config, &turn, delivery)).catch_unwind().await.is_err() {
            tracing::error!(%id, "an internal error interrupted this message; it goes again after a restart");
            self.note_own_error(&format!("an internal error interrupted the message {id}"));
        }
        self.update(|dispatcher, now| dispatcher.sent(&turn, now));
    }

    async fn deliver(self: &Arc<Self>, config: &Arc<Config>, turn: &Turn, mut delivery: Delivery) {
        self.give_back_unsendable(config, &mut delivery).await;
        if delivery.recipients.is_empty() {
            return;
        }

        // Send: the transport gives a verdict for each recipient.
        let receipts = AttemptReceipts::new(self, config, &delivery, turn.started.wall);
        self.watch.lock().begin(&delivery, self.clock.now());
        let mut attempt = self.attempt(&delivery, &receipts).await;
        let already_recorded = receipts.into_recorded();
        let rate_use = rate_use(config, &delivery, attempt.rate_use);

        // Judge: the dispatcher decides whose fault a failure is, and whether the destination backs off.
        let Judged { follow_up, config, at, chance } = self.judge(turn, &delivery, &attempt);
        let processor_change = self.watch.lock().end(&delivery, &attempt.verdicts, follow_up.decision.deferral, at);

        // Record: each verdict goes through `queue::transition`, and all are stored in one transaction.
        let verdicts = std::mem::take(&mut attempt.verdicts).into_iter().enumerate();
        let verdicts = verdicts.filter(|(index, _)| !already_recorded.contains(index));
        let results = results_of(&delivery, verdicts, follow_up.decision, chance, at);
        let results = Results { health: follow_up.health.clone(), processor_change, rate_use, ..results };
        self.record_offer(&config, results, turn.started.wall).await;

        // Only now may the connection carry other mail, so a crash repeats at most one message on each.
        drop(attempt.connection);
        self.follow_up(&config, turn, follow_up);
    }

    /// Gives back the recipients that must not be sent here: too old, or routed elsewhere by now.
    async fn give_back_unsendable(self: &Arc<Self>, config: &Arc<Config>, delivery: &mut Delivery) {
        let context = Context { config, message: &delivery.message, now: self.clock.now() };
        let recipients: Vec<QueuedRecipient> =
            delivery.recipients.extract_if(.., |row| !may_send(row, context)).collect();
        if recipients.is_empty() {
            return;
        }
        // While some recipients are still sent, the delivery keeps its share of a rate.
        let rate_use = if delivery.recipients.is_empty() { rate_use(config, delivery, RateUse::Nothing) } else { None };
        self.record(config, vec![self.unsent(rate_use, Delivery { recipients, ..delivery.clone() })]).await;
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

    fn judge(self: &Arc<Self>, turn: &Turn, delivery: &Delivery, attempt: &Attempt) -> Judged {
        let chance = fastrand::f64() * 2.0 - 1.0;
        let is_about = |verdict: &Verdict| match attempt.evidence {
            Evidence::Works => verdict.kind == VerdictKind::Delivered,
            Evidence::Refusal(_) => verdict.is_evidence,
            _ => true,
        };
        // The recipients that the attempt's evidence is about.
        let rows = delivery.recipients.iter().zip(&attempt.verdicts);
        let concerned = rows.filter(|(_, verdict)| is_about(verdict)).map(|(row, _)| row);
        let names = || Names::of(&delivery.message, concerned.clone().map(|row| &row.recipient.address));
        let last_deferral = common_deferral(concerned.clone());
        self.update(|dispatcher, now| {
            let config = dispatcher.config().clone();
            let progress = delivery.recipients.first().map(|row| &row.progress);
            let policy = config.policy(progress.map_or("", |progress| &progress.policy));
            let delay = progress.map(|progress| progress.delay_if_deferred(policy, now.wall, chance));
            let case = Case {
                evidence: &attempt.evidence,
                error: &attempt.error,
                attempt_kind: turn.attempt_kind,
                began_at: turn.started.wall,
                health: &turn.health,
                names: &names,
                last_deferral,
                policy,
                delay: delay.unwrap_or_default(),
                retry_after: attempt.verdicts.iter().filter_map(|verdict| verdict.not_before).max(),
            };
            let follow_up = dispatcher.judge(turn, &case, attempt.overlaps, now);
            Judged { follow_up, config, at: now.wall, chance }
        })
    }

    /// Acts on a change of the destination's health, once that is stored.
    fn follow_up(self: &Arc<Self>, config: &Config, turn: &Turn, FollowUp { decision, health, sweep }: FollowUp) {
        if let Some(health) = health
            && decision.change != Some(HealthChange::Noted)
        {
            log_health(config, &turn.destination, &health);
        }
        if decision.change == Some(HealthChange::Recovered) {
            self.update(|dispatcher, now| dispatcher.note_due(&turn.destination, now.wall, now));
        }
        if let Some(watched) = sweep {
            self.tasks.spawn(self.clone().sweep(turn.clone(), watched));
        }
    }
}

/// Whose fault the last failure was, if that is the same for all of these recipients.
fn common_deferral<'a>(mut rows: impl Iterator<Item = &'a QueuedRecipient>) -> Option<Deferral> {
    let first = rows.next()?.progress.deferral?;
    rows.all(|row| row.progress.deferral == Some(first)).then_some(first)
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
