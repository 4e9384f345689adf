//! Whether a failure pauses its destination.
//!
//! - A failure before MAIL pauses all mail.
//! - Known words about the account, and repeated hang-ups, pause only the mail that is like the
//!   refused mail: see `refused_mail`. The pause ends when a probe gets through, or mail like each
//!   of the refused messages has.
//! - No other answer pauses anything. For a 5xx in unknown words, see `unknown_replies`.

use std::time::Duration;

use super::{AccountRefusal, Deferral, Evidence, Fault, Health, Names, Policy, RefusedMail, Stage, VerdictKind};
use super::{Symptom, Verdict};
use crate::clock::Timestamp;

/// One message may upset a hop, so it takes this many hang-ups in a row to pause it.
const HANG_UPS_BEFORE_PAUSE: u64 = 3;

/// Why the queue allowed a delivery attempt to start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttemptKind {
    Normal,
    /// The pause had run out, and this attempt tests whether the destination has recovered.
    Probe,
    /// The destination is paused, but the pause does not hold this mail.
    Passing,
}

/// One attempt, as blame needs to see it.
pub struct Case<'a> {
    pub evidence: &'a Evidence,
    pub error: &'a str,
    pub attempt_kind: AttemptKind,
    pub began_at: Timestamp,
    /// The destination's health when the attempt began.
    pub health: &'a Health,
    /// Gives the names of the recipients that the evidence is about. It is lazy because most attempts succeed.
    pub names: &'a dyn Fn() -> Vec<Names>,
    /// Whose fault those recipients' last failure was, if that is the same for all of them.
    pub last_deferral: Option<Deferral>,
    pub policy: &'a Policy,
    /// The wait that a deferral gives this mail.
    pub delay: Duration,
    /// How long the hop has asked to be left alone.
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HealthChange {
    /// A pause began or was lengthened.
    Failed,
    Recovered,
    /// Only the list of refused mail changed.
    Noted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlameDecision {
    /// Whose fault the failure is, for the recipients that the evidence is about.
    pub deferral: Deferral,
    /// The recipients were tried during a pause, so the try does not count as an attempt.
    pub is_free: bool,
    pub change: Option<HealthChange>,
}

impl BlameDecision {
    pub fn blaming(deferral: Deferral) -> Self {
        Self { deferral, is_free: false, change: None }
    }

    /// Applies this decision to one recipient's verdict. Gives the final verdict, and whose fault it is.
    pub fn weigh(&self, mut verdict: Verdict) -> (Verdict, Deferral) {
        if !verdict.is_evidence {
            return (verdict, Deferral::Own);
        }
        if self.is_free {
            verdict.kind = VerdictKind::Untried;
        }
        (verdict, self.deferral)
    }
}

/// All that is known of one destination's failures.
#[derive(Default)]
pub struct Blame {
    health: Health,
    hang_ups_in_a_row: u64,
    /// Whether the destination has taken mail since the last pause began.
    has_worked: bool,
}

impl Blame {
    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Takes over what the repository says, if that is newer.
    pub fn adopt(&mut self, health: Health) {
        if health.version > self.health.version {
            self.health = health;
        }
    }

    /// The first row that matches decides.
    #[rustfmt::skip]
    pub fn judge(&mut self, case: &Case<'_>, now: Timestamp) -> BlameDecision {
        // An attempt that began before the pause tells nothing new of the connection.
        let is_stale = case.health.backoff_end() != self.health.backoff_end();
        match case.evidence {
            Evidence::Nothing | Evidence::Crowded(_) => BlameDecision::blaming(Deferral::Own),
            Evidence::Fault(_) if is_stale           => BlameDecision::blaming(Deferral::Destination),
            Evidence::Fault(symptom)                 => self.pause(case, *symptom, None, now),
            // If the hop took some recipients and refused others, the refused ones are at fault themselves.
            Evidence::Works                          => self.works(case, Deferral::Message, now),
            Evidence::Answers(stage)                 => self.answers(case, *stage, Deferral::Own, now),
            Evidence::Refusal(refusal)               => self.refused(case, *refusal, is_stale, now),
        }
    }

    fn refused(&mut self, case: &Case<'_>, refusal: AccountRefusal, is_stale: bool, now: Timestamp) -> BlameDecision {
        let is_hang_up = refusal.symptom == Symptom::HangingUp;
        if self.is_messages_own_fault(case) {
            if is_hang_up {
                return BlameDecision::blaming(Deferral::Message);
            }
            return self.answers(case, refusal.stage, Deferral::Message, now);
        }
        if let Some(refused) = self.health.refused_mail().cloned() {
            return self.refused_during_pause(case, refusal, refused, now);
        }
        if self.health.timer.is_some() && is_stale {
            return BlameDecision::blaming(Deferral::Refused);
        }
        let is_unreachable = self.health.timer.as_ref().is_some_and(|timer| timer.symptom.fault() == Fault::Network);
        if is_hang_up && !is_unreachable {
            self.hang_ups_in_a_row += 1;
            if self.hang_ups_in_a_row < HANG_UPS_BEFORE_PAUSE {
                return BlameDecision::blaming(Deferral::Destination);
            }
        }
        let mut refused = RefusedMail::new(refusal.stage, case.began_at, self.has_worked, now);
        refused.note_refusal(refusal.stage, (case.names)());
        self.pause(case, refusal.symptom, Some(refused), now)
    }

    /// A message that is refused again, although other mail gets through, says nothing about the hop.
    fn is_messages_own_fault(&self, case: &Case<'_>) -> bool {
        match case.last_deferral {
            Some(Deferral::Message) => true,
            Some(Deferral::Refused) => {
                case.attempt_kind == AttemptKind::Passing || (self.has_worked && self.health.timer.is_none())
            }
            Some(Deferral::Own | Deferral::Destination) | None => false,
        }
    }

    fn refused_during_pause(
        &mut self,
        case: &Case<'_>,
        refusal: AccountRefusal,
        mut refused: RefusedMail,
        now: Timestamp,
    ) -> BlameDecision {
        if case.attempt_kind == AttemptKind::Probe {
            refused.begin_anew(refusal.stage, now);
            refused.note_refusal(refusal.stage, (case.names)());
            return self.pause(case, refusal.symptom, Some(refused), now);
        }
        refused.note_refusal(refusal.stage, (case.names)());
        self.health.set_refused_mail(refused, now);
        let is_free = case.attempt_kind == AttemptKind::Passing;
        BlameDecision { deferral: Deferral::Refused, is_free, change: Some(HealthChange::Noted) }
    }

    fn pause(
        &mut self,
        case: &Case<'_>,
        symptom: Symptom,
        refused: Option<RefusedMail>,
        now: Timestamp,
    ) -> BlameDecision {
        let deferral = if refused.is_some() { Deferral::Refused } else { Deferral::Destination };
        let cut_to = if case.policy.schedule.is_written { Some(case.delay) } else { None };
        self.health.fail(symptom, case.error, case.policy.timer(symptom.fault()), cut_to, now);
        if let Some(refused) = refused {
            self.health.set_refused_mail(refused, now);
        } else if let Some(timer) = &mut self.health.timer
            && let Some(wait) = case.retry_after
        {
            timer.next_probe_at = now + wait;
        }
        self.hang_ups_in_a_row = 0;
        self.has_worked = false;
        BlameDecision { change: Some(HealthChange::Failed), ..BlameDecision::blaming(deferral) }
    }

    fn works(&mut self, case: &Case<'_>, deferral: Deferral, now: Timestamp) -> BlameDecision {
        let unchanged = BlameDecision::blaming(deferral);
        let refused = self.health.refused_mail();
        // An attempt that began before the first refusal may have got in just before a block, so it proves nothing.
        if case.attempt_kind == AttemptKind::Normal
            && refused.is_some_and(|refused| case.began_at <= refused.first_refused_at)
        {
            return unchanged;
        }
        self.hang_ups_in_a_row = 0;
        self.has_worked = true;
        if let Some(before) = refused
            && case.attempt_kind != AttemptKind::Probe
        {
            let mut after = before.clone();
            after.note_success(&(case.names)());
            if after == *before {
                return unchanged;
            }
            if !after.is_empty() {
                self.health.set_refused_mail(after, now);
                return BlameDecision { change: Some(HealthChange::Noted), ..unchanged };
            }
        }
        self.end_any_pause(deferral, now)
    }

    /// The hop has answered about this mail alone. That ends a pause only if the mail got past the stage at which the
    /// earlier mail was refused.
    fn answers(&mut self, case: &Case<'_>, stage: Stage, deferral: Deferral, now: Timestamp) -> BlameDecision {
        self.hang_ups_in_a_row = 0;
        let Some(refused) = self.health.refused_mail() else { return self.end_any_pause(deferral, now) };
        let hangs_up = self.health.timer.as_ref().is_some_and(|timer| timer.symptom == Symptom::HangingUp);
        if stage > refused.stage || (hangs_up && stage == refused.stage) {
            return self.works(case, deferral, now);
        }
        BlameDecision::blaming(deferral)
    }

    fn end_any_pause(&mut self, deferral: Deferral, now: Timestamp) -> BlameDecision {
        if self.health.timer.is_none() {
            return BlameDecision::blaming(deferral);
        }
        self.health.recover(now);
        BlameDecision { change: Some(HealthChange::Recovered), ..BlameDecision::blaming(deferral) }
    }
}
