//! Storing new mail. Where a connection is free for it, it is stored as already claimed, and goes
//! out from memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, timeout};

use super::{Scheduler, WRITE_AGAIN};
use crate::mail::Priority;
use crate::queue::Claim;
use crate::repository::{self, Delivery, NewMail};
use crate::retry::Destination;
use crate::spool::Handover;

/// The most destinations of one message that may skip the queue.
const MAX_ADMITTED: usize = 16;

/// A commit serves each connection once, in or out. While delivery is behind, no more clients than
/// this share one, so that however many there are they cannot crowd it out.
pub const GATE_WIDTH: usize = 16;
/// Mail that has to queue costs half as much again, so a client in the gate waits this long for a connection to catch up.
const WAIT_FOR_ROOM: Duration = Duration::from_millis(10);
const MAX_WAIT_AT_GATE: Duration = Duration::from_secs(10);

#[async_trait::async_trait]
impl Handover for Arc<Scheduler> {
    async fn enqueue(&self, mail: NewMail) -> repository::Result<()> {
        self.refuse_if_stalled().await?;
        let _passage = self.pass_gate(&mail).await;
        let mut mail = Arc::new(mail);
        let admission = Admission::begin(self, Arc::make_mut(&mut mail));
        match admission.store(&mail).await {
            // A rate had no room after all, so the mail waits its turn.
            Err(repository::Error::Overtaken) => Admission::withdraw(self, Arc::make_mut(&mut mail)).store(&mail).await,
            stored => stored,
        }
    }
}

impl Scheduler {
    async fn refuse_if_stalled(&self) -> repository::Result<()> {
        if self.is_stalled() {
            // The next try at recording may end the stall.
            sleep(WRITE_AGAIN.mul_f32(1.5)).await;
        }
        if self.is_stalled() {
            return Err(repository::Error::Unavailable("results cannot be recorded, so it would not be sent".into()));
        }
        Ok(())
    }

    async fn pass_gate(&self, mail: &NewMail) -> Option<SemaphorePermit<'_>> {
        if !self.state.lock().dispatcher.is_behind(Instant::now()) {
            return None;
        }
        let passage = timeout(MAX_WAIT_AT_GATE, self.gate.acquire()).await.ok()?.ok();
        let destination = &mail.recipients.first()?.progress.destination;
        if self.state.lock().dispatcher.is_overrun(destination, self.clock.now()) {
            sleep(WAIT_FOR_ROOM).await;
        }
        passage
    }
}

/// The places that destinations keep for one message. Dropping it gives them up.
struct Admission<'a> {
    scheduler: &'a Arc<Scheduler>,
    claim: Claim,
    /// How recent the dispatcher's knowledge of pauses was.
    checked_at: Instant,
    destinations: Vec<Destination>,
    /// The message may be stored although we have not heard so: the commit's answer was lost, or
    /// our caller was cancelled.
    is_in_doubt: bool,
}

impl<'a> Admission<'a> {
    fn begin(scheduler: &'a Arc<Scheduler>, mail: &mut NewMail) -> Self {
        let mut counts: BTreeMap<&Destination, usize> = BTreeMap::new();
        for row in mail.recipients.iter().filter(|row| row.is_waiting()) {
            *counts.entry(&row.progress.destination).or_default() += 1;
        }
        let checked_at = *scheduler.caught_up_at.lock();
        let (config, destinations): (_, Vec<Destination>) = scheduler.update(|dispatcher, now| {
            let config = dispatcher.config().clone();
            // Where rules set priorities, only high mail may pass what is queued.
            for row in
                mail.recipients.iter().filter(|row| row.priority.is_some_and(|priority| priority != Priority::High))
            {
                if !dispatcher.is_clear(&row.progress.destination, now.wall) {
                    counts.remove(&row.progress.destination);
                }
            }
            let admitted =
                counts.into_iter().take(MAX_ADMITTED).filter(|(to, count)| dispatcher.admit(to, *count, now));
            (config, admitted.map(|(to, _)| to.clone()).collect())
        });
        let has_rate = |to: &Destination| !config.smtp_or_outbound(&to.processor).rates.is_empty();
        mail.metered = destinations.iter().filter(|to| has_rate(to)).cloned().collect();
        let claim = scheduler.repository.new_claim();
        for row in mail.recipients.iter_mut().filter(|row| destinations.contains(&row.progress.destination)) {
            if let Some(claimed) = row.claimed(claim) {
                *row = claimed;
            }
        }
        Self { scheduler, claim, checked_at, destinations, is_in_doubt: true }
    }

    fn withdraw(scheduler: &'a Arc<Scheduler>, mail: &mut NewMail) -> Self {
        mail.metered.clear();
        for row in mail.recipients.iter_mut().filter(|row| row.claim.is_some()) {
            *row = row.abandoned();
        }
        let claim = scheduler.repository.new_claim();
        Self { scheduler, claim, checked_at: Instant::now(), destinations: Vec::new(), is_in_doubt: true }
    }

    async fn store(mut self, mail: &Arc<NewMail>) -> repository::Result<()> {
        let stored = self.scheduler.repository.enqueue(mail.clone()).await;
        match &stored {
            Ok(()) => {
                self.scheduler.journal.note_accepted(mail);
                mail.bounces.iter().for_each(|bounce| self.scheduler.journal.note_accepted(bounce));
                self.complete(mail);
            }
            Err(repository::Error::Unavailable(_)) => {}
            Err(_) => self.is_in_doubt = false,
        }
        stored
    }

    fn complete(&mut self, mail: &NewMail) {
        self.is_in_doubt = false;
        self.scheduler.update(|dispatcher, now| {
            for destination in self.destinations.drain(..) {
                let claimed = mail.recipients.iter().filter(|row| row.claim.is_some());
                let delivery = Delivery {
                    message: mail.message.clone(),
                    body: mail.body(),
                    destination: destination.clone(),
                    claim: self.claim,
                    checked_at: self.checked_at,
                    recipients: claimed.filter(|row| row.progress.destination == destination).cloned().collect(),
                };
                dispatcher.arrived(&destination, Some(delivery), now);
            }
            let bounced = mail.bounces.iter().flat_map(|bounce| &bounce.recipients);
            for row in mail.recipients.iter().chain(bounced).filter(|row| row.is_waiting()) {
                dispatcher.note(&row.progress, now);
            }
        });
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        for destination in &self.destinations {
            self.scheduler.update(|dispatcher, now| dispatcher.arrived(destination, None, now));
        }
        if self.is_in_doubt && !self.destinations.is_empty() {
            self.scheduler.undo_claim(self.claim);
        } else if self.is_in_doubt {
            self.scheduler.repository.note_doubt();
        }
    }
}
