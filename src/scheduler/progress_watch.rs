//! Noticing a hop that gets no mail through although no failure timer runs: it says nothing, or
//! refuses one message after another. No I/O.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use crate::clock::Timestamp;
use crate::mail::QueueId;
use crate::repository::{Delivery, ProcessorChange, RefusalRun, Silence};
use crate::retry::{Deferral, Destination, Name, Verdict, VerdictKind};

/// A large message is given this long before its hop counts as silent.
const SLOWEST_BYTES_PER_SECOND: u64 = 100_000;
/// What has not changed is stored again no sooner than this.
const REPEAT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ProgressWatch {
    in_flight: HashMap<Destination, InFlight>,
    processors: HashMap<Name, Recent>,
}

struct InFlight {
    attempts: usize,
    quiet_since: Timestamp,
}

#[derive(Default)]
struct Recent {
    /// The last few messages, each with its domain, if none got through since.
    refused: VecDeque<(QueueId, Name, Timestamp)>,
    /// When a change was last stored, and whether it told of a streak.
    stored: Option<(Timestamp, bool)>,
}

impl ProgressWatch {
    pub fn begin(&mut self, delivery: &Delivery, now: Timestamp) {
        let sent_at = now + Duration::from_secs(delivery.message.size / SLOWEST_BYTES_PER_SECOND);
        let new = InFlight { attempts: 0, quiet_since: sent_at };
        self.in_flight.entry(delivery.destination.clone()).or_insert(new).attempts += 1;
    }

    /// Gives what is to be stored with the results. `blamed` is whose fault a refusal is.
    pub fn end(
        &mut self,
        delivery: &Delivery,
        verdicts: &[Verdict],
        blamed: Deferral,
        now: Timestamp,
    ) -> Option<ProcessorChange> {
        let in_flight = self.in_flight.get_mut(&delivery.destination)?;
        in_flight.attempts -= 1;
        in_flight.quiet_since = in_flight.quiet_since.max(now);
        if in_flight.attempts == 0 {
            self.in_flight.remove(&delivery.destination);
        }
        let recent = self.processors.entry(delivery.destination.processor.clone()).or_default();
        let change = if verdicts.iter().any(|verdict| verdict.kind == VerdictKind::Delivered) {
            // A gateway that has stopped relaying for us may still take our bounces, which go to our own domain.
            if delivery.message.envelope.is_bounce() && delivery.destination.is_gateway() {
                return None;
            }
            recent.refused.clear();
            ProcessorChange::Delivered
        } else if blamed == Deferral::Message {
            // Other mail has been seen to get through.
            return None;
        } else {
            ProcessorChange::Refusing(Box::new(recent.add_refusal(delivery, verdicts, now)?))
        };
        let is_refusal_run = change != ProcessorChange::Delivered;
        if recent.stored.is_some_and(|(at, was_refusal_run)| {
            was_refusal_run == is_refusal_run && at <= now && now.since(at) < REPEAT
        }) {
            return None;
        }
        recent.stored = Some((now, is_refusal_run));
        Some(change)
    }

    pub fn silences(&self, now: Timestamp) -> Vec<Silence> {
        let mut by_processor: BTreeMap<&Name, Silence> = BTreeMap::new();
        for (at, in_flight) in self.in_flight.iter().filter(|(_, one)| now.since(one.quiet_since) >= Silence::AFTER) {
            let processor = at.processor.clone();
            let domain = at.domain.clone();
            let since = in_flight.quiet_since;
            let this = Silence { processor, destinations: 0, domain, since };
            let silence = by_processor.entry(&at.processor).or_insert_with(|| this.clone());
            if (this.since, &this.domain) < (silence.since, &silence.domain) {
                *silence = Silence { destinations: silence.destinations, ..this };
            }
            silence.destinations += 1;
        }
        by_processor.into_values().collect()
    }
}

impl Recent {
    fn add_refusal(&mut self, delivery: &Delivery, verdicts: &[Verdict], now: Timestamp) -> Option<RefusalRun> {
        let Delivery { message, destination, recipients, .. } = delivery;
        // With no remote the hop was not asked, and its failure timer tells of that.
        let is_answer = |verdict: &Verdict| verdict.remote.is_some() && verdict.kind != VerdictKind::Untried;
        let (verdict, row) = verdicts.iter().zip(recipients).find(|(verdict, _)| is_answer(verdict))?;
        // Reports go to senders that may not exist, as a printer's, while the hop is well. Kept mail has had its say.
        if message.envelope.is_bounce() || row.progress.kept.is_some() {
            return None;
        }
        self.refused.retain(|(id, domain, _)| (id, domain) != (&message.id, &destination.domain));
        self.refused.push_front((message.id.clone(), destination.domain.clone(), now));
        self.refused.truncate(RefusalRun::LENGTH);
        let (_, _, since) = self.refused.get(RefusalRun::LENGTH - 1)?;
        let is_one_domain = self.refused.iter().all(|(_, domain, _)| *domain == destination.domain);
        (destination.is_gateway() || !is_one_domain).then(|| RefusalRun {
            since: *since,
            reply: verdict.reply.clone().unwrap_or_default(),
            is_deferral: verdict.kind == VerdictKind::Deferred,
            sender: message.envelope.sender_text().into(),
            recipient: row.recipient.address.to_string(),
        })
    }
}
