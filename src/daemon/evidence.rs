//! Storing the evidence that `status` and the views go by, where no attempt does so.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Daemon;
use crate::clock::Timestamp;
use crate::repository::{self, ProcessorState, Repository};
use crate::retry::{Destination, Name};

/// How often a transfer's progress is stored. Mail stands still only after a minute.
const STORE_TRANSFERS: Duration = Duration::from_secs(5);
/// The turns behind a rate stay true while the backlog only drains, but holds and deletions move them.
const TURNS_LAST: Duration = Duration::from_secs(30);
/// A backlog below this is cheap to read, so its turns follow a command or a reload sooner.
const SMALL_BACKLOG: u64 = 2000;
const SMALL_TURNS_LAST: Duration = Duration::from_secs(2);

impl Daemon {
    /// Notes which gateways are silent, and which processors are busy with a large message.
    pub(super) async fn keep_noting_attempts(self: Arc<Self>) {
        let mut silent: BTreeMap<Name, Timestamp> = BTreeMap::new();
        let mut transfers: BTreeMap<Name, Timestamp> = BTreeMap::new();
        loop {
            sleep(Repository::WATCH).await;
            // What cannot be stored is tried again in the next round.
            let _ = self.note_silences(&mut silent).await;
            for (processor, silent_at) in self.scheduler.transfers() {
                let stored = transfers.get(&processor).copied().unwrap_or_default();
                let is_news = silent_at.since(stored).max(stored.since(silent_at)) > STORE_TRANSFERS;
                let progress_at = silent_at + STORE_TRANSFERS - ProcessorState::STANDSTILL;
                if is_news && self.repository.excuse_processor(processor.clone(), progress_at).await.is_ok() {
                    transfers.insert(processor, silent_at);
                }
            }
        }
    }

    async fn note_silences(&self, stored: &mut BTreeMap<Name, Timestamp>) -> repository::Result<()> {
        let at_gateways = self.scheduler.silences().into_iter().filter(|silence| silence.domain.is_empty());
        let silent: BTreeMap<Name, Timestamp> = at_gateways.map(|silence| (silence.processor, silence.since)).collect();
        for processor in silent.keys().chain(stored.keys()) {
            if silent.get(processor) != stored.get(processor) {
                self.repository.note_silence(processor.clone(), silent.get(processor).copied()).await?;
            }
        }
        *stored = silent;
        Ok(())
    }

    /// `destination retry` has a failing gateway tried even if no mail waits for it.
    pub(super) async fn keep_trying_idle_gateways(self: Arc<Self>) {
        loop {
            sleep(Repository::WATCH).await;
            let asked = self.repository.take_asked_tries().await.unwrap_or_default();
            // After an error of the repository, `status` goes on advising the retry.
            join_all(asked.into_iter().map(|processor| self.try_if_idle(processor))).await;
        }
    }

    async fn try_if_idle(&self, processor: Name) -> repository::Result<()> {
        let gateway = Destination { processor, domain: Name::default() };
        let is_failing = self.repository.state_of(&gateway).await?.health.timer.is_some();
        let counts = self.repository.queue_counts().await?;
        let has_mail_to_send =
            counts.destinations.get(&gateway).is_some_and(|counts| counts.is_paused || counts.has_unheld_mail());
        if !is_failing || has_mail_to_send {
            return Ok(());
        }
        let processor = &*gateway.processor;
        match self.outbound.try_without_mail(&gateway.processor).await {
            Ok(()) => {
                tracing::info!(processor, "destination recovered; it was tried without mail");
                self.repository.note_gateway_works(gateway).await
            }
            Err(error) => {
                tracing::warn!(processor, error, "destination still failing; it was tried without mail");
                self.repository.note_gateway_error(gateway, error).await
            }
        }
    }

    /// Works out when the mail behind each gateway's rate will leave.
    pub(super) async fn keep_marking_turns(self: Arc<Self>) {
        let mut marked = HashMap::new();
        loop {
            let started = Instant::now();
            // The views show the rate's next opening meanwhile.
            let _ = self.mark_turns(&mut marked).await;
            // A long backlog takes a while to read, and must not keep a core busy.
            sleep((started.elapsed() * 50).clamp(Duration::from_secs(1), TURNS_LAST)).await;
        }
    }

    /// `marked` has, for each gateway, how much mail waited when its turns were last marked, and when that was.
    async fn mark_turns(&self, marked: &mut HashMap<Name, (u64, Instant)>) -> repository::Result<()> {
        let config = self.config();
        for smtp in config.smtp.values().filter(|smtp| !smtp.rates.is_empty() && !smtp.gateways.is_empty()) {
            let name = smtp.name();
            let rate_until = self.repository.processor_states().await?.get(name).and_then(|state| state.rate_until);
            let Some(opens_at) = rate_until.filter(|until| *until > self.repository.clock().now()) else { continue };
            let waiting = self.repository.count_waiting(name.clone()).await?;
            let lasts = if waiting < SMALL_BACKLOG { SMALL_TURNS_LAST } else { TURNS_LAST };
            let is_current = marked.get(name).is_some_and(|(count, at)| waiting == *count && at.elapsed() < lasts);
            if !is_current {
                self.repository.mark_turns(name.clone(), smtp.rates.clone(), opens_at).await?;
                marked.insert(name.clone(), (waiting, Instant::now()));
            }
        }
        Ok(())
    }
}
