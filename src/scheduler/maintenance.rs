//! What happens to waiting mail without an attempt. Each task works in short batches.

use std::sync::Arc;
use std::time::Duration;

use super::Scheduler;
use super::turn::Turn;
use crate::config::Config;
use crate::mail::QueueId;
use crate::queue::{Input, QueuedRecipient, Row, placement_signature};
use crate::repository::{self, Pick, Store};
use crate::retry::{Destination, FailureTimer};
use crate::spool::{self, Revision};

/// The setting that names the config by which the whole queue is placed.
const PLACED_BY: &str = "placement";
/// How soon work that the repository failed is taken up again. Such trouble mostly passes at once.
const AFTER_FAILURE: Duration = Duration::from_secs(1);

impl Scheduler {
    /// Expires old mail, warns of delays, lets kept mail go and sends due bounces. This goes on at any destination,
    /// also one that is failing or paused.
    pub(super) async fn expire_and_warn(self: Arc<Self>, config: Arc<Config>) {
        let scheduler = self.clone();
        let next = async {
            self.revise(&config, Pick::Alarms, move |row| scheduler.alarm_for(row)).await?;
            let released = spool::release_kept_mail(&self.repository, &config).await;
            self.note(&released.inspect_err(|_| self.repository.note_doubt())?, &config);
            let bounced = spool::send_due_bounces(&self.repository, &config).await;
            self.note(&bounced.inspect_err(|_| self.repository.note_doubt())?, &config);
            self.repository.next_alarm().await
        };
        let next = next.await.unwrap_or_else(|error| {
            tracing::error!(%error, "cannot look for expired mail");
            Some(self.clock.now() + pause_after(&error))
        });
        self.update(|dispatcher, _| dispatcher.expired_and_warned(next));
    }

    /// After a failed probe, gives up on waiting mail whose schedule would have run out by now.
    pub(super) async fn sweep(self: Arc<Self>, probe: Turn, watched: Duration) {
        // Until the queue is placed by the config in force, its deadlines may be those of a shorter schedule.
        drop(self.rerouting.lock().await);
        let config = self.config();
        let destination = &probe.destination;
        let probed_at = probe.started.wall;
        for policy in config.smtp.values().map(|smtp| &smtp.policy).filter(|policy| watched >= policy.patience()) {
            let pick =
                Pick::GivenUp { destination: destination.clone(), policy: policy.name.clone(), before: probed_at };
            let timer = || self.state.lock().dispatcher.timer_of(destination).cloned();
            while let Some(FailureTimer { since: failing_since, last_error: error, .. }) = timer() {
                let input = Input::ProbeFailed { destination: destination.clone(), probed_at, failing_since, error };
                // After an error, the next failed probe sweeps again.
                if !matches!(self.revise(&config, pick.clone(), move |_| input.clone()).await, Ok(Some(_))) {
                    break;
                }
            }
        }
        self.update(|dispatcher, now| dispatcher.swept(destination, now));
    }

    /// Moves mail that meets a running failure timer to its retry processor, uncharged.
    pub(super) async fn divert(self: Arc<Self>, config: Arc<Config>, from: Destination) {
        let input = Input::Divert { from: from.clone(), error: self.error_of(&from) };
        let moved = self.revise(&config, Pick::Due(from.clone()), move |_| input.clone()).await;
        if let Err(error) = &moved {
            self.stopping.run_until_cancelled(tokio::time::sleep(pause_after(error))).await;
        }
        let may_have_more = !matches!(moved, Ok(None));
        self.update(|dispatcher, now| {
            dispatcher.diverted(&from, now);
            if may_have_more {
                dispatcher.note_due(&from, now.wall, now);
            }
        });
    }

    /// Has everything that is dated in the future count from now, so that mail keeps its schedule.
    pub async fn rewind(self: &Arc<Self>) -> repository::Result<()> {
        tracing::warn!("the clock has gone back; the waits of queued mail now count from the present");
        self.repository.rewind().await?;
        self.update(|dispatcher, now| dispatcher.reconfigure(dispatcher.config().clone(), now));
        let scheduler = self.clone();
        self.tasks.spawn(async move {
            let pass_under_way = scheduler.rerouting.lock().await;
            scheduler.persist(|| scheduler.repository.set(PLACED_BY, String::new())).await;
            drop(pass_under_way);
            scheduler.reroute().await;
        });
        Ok(())
    }

    /// Sends on the held mail that an alias or `postmaster` now has an address for.
    pub async fn send_on_local_mail(self: &Arc<Self>) -> repository::Result<()> {
        loop {
            let config = self.config();
            let sent_on = spool::send_on_local_mail(&self.repository, &config).await;
            let Some(applied) = sent_on.inspect_err(|_| self.repository.note_doubt())? else { return Ok(()) };
            tracing::info!(recipients = applied.found, "held mail for this machine now has an address");
            self.note(&applied, &config);
        }
    }

    pub async fn tell_postmaster(self: &Arc<Self>) -> repository::Result<()> {
        let config = self.config();
        let told = spool::tell_postmaster(&self.repository, &config).await;
        self.note(&told.inspect_err(|_| self.repository.note_doubt())?, &config);
        Ok(())
    }

    /// For when a list file has changed, since a route may name it.
    pub fn follow_lists(self: &Arc<Self>) {
        self.tasks.spawn(self.clone().reroute());
    }

    /// Applies changed routes and schedules to the mail that is already queued.
    pub(super) async fn reroute(self: Arc<Self>) {
        let _one_at_a_time = self.rerouting.lock().await;
        while let Err(error) = self.try_reroute(&self.config()).await {
            tracing::error!(%error, "cannot apply the config to queued mail");
            // Damage does not pass. Mail that is left out is placed when it is next claimed.
            let pause = tokio::time::sleep(5 * AFTER_FAILURE);
            if error.is_damage() || self.stopping.run_until_cancelled(pause).await.is_none() {
                break;
            }
        }
    }

    async fn try_reroute(self: &Arc<Self>, config: &Arc<Config>) -> repository::Result<()> {
        let signature = placement_signature(config);
        match self.repository.setting(PLACED_BY).await? {
            Some(placed_by) if placed_by == signature => return Ok(()),
            Some(_) => tracing::info!("applying changed routes and schedules to queued mail"),
            None => {}
        }
        // If this pass is cut short, the queue is placed by no one config.
        self.repository.set(PLACED_BY, String::new()).await?;
        let mut after = QueueId::stored("");
        while let Some(last) = self.revise(config, Pick::After(after), |_| Input::Reconfigure).await? {
            after = last;
        }
        if self.stopping.is_cancelled() { Ok(()) } else { self.repository.set(PLACED_BY, signature).await }
    }

    pub(super) fn error_of(&self, destination: &Destination) -> Option<String> {
        Some(self.state.lock().dispatcher.timer_of(destination)?.last_error.clone())
    }

    fn alarm_for(&self, row: &Row) -> Input {
        let Row::Queued(QueuedRecipient { progress, .. }) = row else {
            return Input::Alarm { destination_error: None, delivered_at: None };
        };
        let delivered_at = progress.kept.as_ref().and_then(|kept| {
            Some(self.unknown_replies.lock().get(&progress.destination.processor)?.0.get(&kept.reply)?.delivered_at)
        });
        Input::Alarm { destination_error: self.error_of(&progress.destination), delivered_at }
    }

    /// Gives one batch its input. Gives its last message, or `None` if there is no more to do.
    async fn revise(
        self: &Arc<Self>,
        config: &Arc<Config>,
        pick: Pick,
        input: impl Fn(&Row) -> Input + Send + Sync + 'static,
    ) -> repository::Result<Option<QueueId>> {
        if self.stopping.is_cancelled() {
            return Ok(None);
        }
        let keys = self.repository.find(pick).await?;
        let Some(last) = keys.last().map(|key| key.id.clone()) else { return Ok(None) };
        let revision = Revision { store: Store::Queue, keys, input: Arc::new(input), is_logged: true };
        let revised = spool::revise_what_is_sound(&self.repository, config, revision).await;
        // A commit whose answer was lost may have queued mail.
        let applied = revised.inspect_err(|_| self.repository.note_doubt())?;
        self.note(&applied, config);
        Ok(Some(last))
    }
}

fn pause_after(error: &repository::Error) -> Duration {
    if error.is_damage() { Duration::from_mins(10) } else { AFTER_FAILURE }
}
