//! One attempt at a delivery: a transaction with the first host that answers, and then with the
//! next for the recipients that it deferred.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::dialer::Dialer;
use super::failover::Failover;
use super::failure::{Failure, Step};
use super::fault_table::{Circumstances, Ruling, judge};
use super::pool::Pool;
use super::transaction::{self, Session};
use crate::mail::Recipient;
use crate::outbound::content::Outgoing;
use crate::outbound::setup::{Processor, Setup};
use crate::outbound::transport::{Attempt, Receipts};
use crate::repository::{Delivery, RateUse, Repository};
use crate::retry::{Disposition, Evidence, Verdict};

pub struct Courier<'a> {
    pub setup: &'a Setup,
    pub processor: &'a Processor,
    pub pool: &'a Arc<Pool>,
    pub repository: &'a Repository,
    pub stopping: &'a CancellationToken,
}

impl Courier<'_> {
    pub async fn send(&self, delivery: &Delivery, receipts: &dyn Receipts) -> Attempt {
        let note = |step: Step, text: &str, _: bool| tracing::debug!(id = %delivery.message.id, ?step, text);
        let Self { setup, processor, repository, stopping, .. } = *self;
        let dialer = Dialer { setup, processor, repository: Some(repository), stopping, note: &note };
        let mut failover = Failover::new(dialer, self.pool, &delivery.destination);
        let mut outgoing = None;

        let everyone: Vec<usize> = (0..delivery.recipients.len()).collect();
        let mut session = match self.transact(&mut failover, delivery, &everyone, &mut outgoing).await {
            Ok(session) => session,
            Err(Ruling { verdict, evidence }) => return Attempt::uniform(everyone.len(), verdict, evidence),
        };
        let mut unrecorded = everyone;
        while session.may_try_elsewhere && failover.has_more_hosts() {
            let verdicts = &session.attempt.verdicts;
            let with = |disposition: Disposition| {
                unrecorded.iter().copied().filter(move |at| verdicts[*at].disposition == disposition)
            };
            let deferred: Vec<usize> = with(Disposition::Deferred).collect();
            if deferred.is_empty() {
                break;
            }
            let delivered: Vec<(usize, Verdict)> =
                with(Disposition::Delivered).map(|at| (at, verdicts[at].clone())).collect();
            if !delivered.is_empty() {
                receipts.delivered(delivered).await;
            }
            session.attempt.lease = None;
            // If no other host answers, the deferrals stand.
            let Ok(next) = self.transact(&mut failover, delivery, &deferred, &mut outgoing).await else { break };
            session = merge(session, next, &deferred);
            unrecorded = deferred;
        }
        session.attempt
    }

    /// One transaction with the next host that answers, for the recipients at `indexes`.
    async fn transact(
        &self,
        failover: &mut Failover<'_>,
        delivery: &Delivery,
        indexes: &[usize],
        outgoing: &mut Option<Outgoing>,
    ) -> Result<Session, Ruling> {
        let smtp = &self.processor.smtp;
        let recipients: Vec<&Recipient> = indexes.iter().map(|at| &delivery.recipients[*at].recipient).collect();
        loop {
            let (mut connection, around) = failover.connect().await?;
            // Only now, so that a host that never answers has no message waiting in memory.
            let prepared = match outgoing.take() {
                Some(prepared) => Ok(prepared),
                None => Outgoing::prepare(self.setup, smtp, delivery, self.repository).await,
            };
            let prepared = match prepared {
                Ok(prepared) => outgoing.insert(prepared),
                Err(setback) => {
                    drop(self.pool.lease(connection));
                    return Err(judge(&Failure::at(Step::Data, setback), Circumstances::default()));
                }
            };
            let envelope = &delivery.message.envelope;
            let mut session = transaction::run(&mut connection, smtp, envelope, &recipients, prepared, around).await;
            if session.was_stale {
                failover.try_again(&connection);
                connection.close();
                continue;
            }
            if connection.is_usable && connection.messages < smtp.messages_per_connection {
                session.attempt.lease = Some(Box::new(self.pool.lease(connection)));
            } else {
                connection.close();
            }
            return Ok(session);
        }
    }
}

/// Puts the verdicts of a later host, which was asked about the recipients at `indexes`, over those of the earlier.
fn merge(earlier: Session, mut later: Session, indexes: &[usize]) -> Session {
    let Attempt { mut verdicts, evidence, rate_use, .. } = earlier.attempt;
    for (at, verdict) in indexes.iter().zip(std::mem::take(&mut later.attempt.verdicts)) {
        let mut superseded = std::mem::replace(&mut verdicts[*at], verdict);
        verdicts[*at].earlier = std::mem::take(&mut superseded.earlier);
        verdicts[*at].earlier.push(superseded);
    }
    later.attempt.verdicts = verdicts;
    if evidence == Evidence::Works {
        later.attempt.evidence = evidence;
    }
    if let (RateUse::Message { recipients: before }, RateUse::Message { recipients }) =
        (rate_use, &mut later.attempt.rate_use)
    {
        *recipients = before.max(*recipients);
    }
    later
}
