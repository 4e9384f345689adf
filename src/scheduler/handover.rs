//! Storing new mail. Where a connection is free for it, it is stored as already claimed, and goes
//! out from memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Scheduler;
use crate::queue::Claim;
use crate::repository::{self, Delivery, NewMail};
use crate::retry::Destination;
use crate::spool::Handover;

/// The most destinations of one message that may skip the queue.
const MAX_ADMITTED: usize = 16;

#[async_trait::async_trait]
impl Handover for Arc<Scheduler> {
    async fn enqueue(&self, mut mail: NewMail) -> repository::Result<()> {
        let mut admission = Admission::begin(self, &mut mail);
        let mail = Arc::new(mail);
        let stored = self.repository.enqueue(mail.clone()).await;
        match &stored {
            Ok(()) => {
                self.journal.note_accepted(&mail.message);
                admission.complete(&mail);
            }
            Err(repository::Error::Unavailable(_)) => {}
            Err(_) => admission.is_in_doubt = false,
        }
        stored
    }
}

/// The places that destinations keep for one message. Dropping it gives them up.
struct Admission<'a> {
    scheduler: &'a Arc<Scheduler>,
    claim: Claim,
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
        let destinations: Vec<Destination> = scheduler.update(|dispatcher, now| {
            let admitted =
                counts.into_iter().take(MAX_ADMITTED).filter(|(to, count)| dispatcher.admit(to, *count, now));
            admitted.map(|(to, _)| to.clone()).collect()
        });
        let claim = scheduler.repository.new_claim();
        for row in mail.recipients.iter_mut().filter(|row| destinations.contains(&row.progress.destination)) {
            if let Some(claimed) = row.claimed(claim) {
                *row = claimed;
            }
        }
        Self { scheduler, claim, destinations, is_in_doubt: true }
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
                    recipients: claimed.filter(|row| row.progress.destination == destination).cloned().collect(),
                };
                dispatcher.arrived(&destination, Some(delivery), now);
            }
            for row in mail.recipients.iter().filter(|row| row.is_waiting()) {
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
            self.scheduler.repository.note_change();
        }
    }
}
