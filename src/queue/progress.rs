//! Where one recipient stands in its schedule.

use std::time::Duration;

use crate::clock::{Timestamp, earliest};
use crate::retry::{Deferral, Destination, Name, Policy, Record};

#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    /// What the routes chose. The mail moves when they come to choose otherwise.
    pub routed_to: Name,
    /// The processor whose policy governs.
    pub policy: Name,
    /// Where the next attempt goes.
    pub destination: Destination,
    pub attempts: u64,
    /// Receipt or replay. Age is counted from here.
    pub started_at: Timestamp,
    pub failed_at: Option<Timestamp>,
    /// When the schedule puts the next attempt.
    pub scheduled_at: Timestamp,
    /// The same, unless a recovery brought it forward.
    pub due_at: Timestamp,
    pub gives_up_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    pub warn_at: Option<Timestamp>,
    pub is_warned: bool,
    /// `None` until a try has failed.
    pub deferral: Option<Deferral>,
    /// Its destination has refused it while taking other mail, so it never pauses that again.
    pub is_at_fault: bool,
    pub original_error: Option<String>,
    pub last_error: Option<String>,
}

impl Progress {
    pub fn new(policy: &Policy, destination: Destination, now: Timestamp) -> Self {
        let mut progress = Self {
            routed_to: policy.name.clone(),
            policy: policy.name.clone(),
            destination,
            attempts: 0,
            started_at: now,
            failed_at: None,
            scheduled_at: now,
            due_at: now,
            gives_up_at: None,
            expires_at: None,
            warn_at: None,
            is_warned: false,
            deferral: None,
            is_at_fault: false,
            original_error: None,
            last_error: None,
        };
        progress.follow(policy);
        progress
    }

    /// Works out the deadlines under `policy`. Nothing else does.
    pub fn follow(&mut self, policy: &Policy) {
        self.policy = policy.name.clone();
        self.gives_up_at = policy.schedule.unused(self.attempts).map(|unused| self.scheduled_at + unused);
        self.expires_at = policy.expire_after.map(|age| self.started_at + age);
        self.warn_at = policy.warn_after.filter(|_| !self.is_warned).map(|age| self.started_at + age);
    }

    pub fn make_due(&mut self, at: Timestamp) {
        self.scheduled_at = at;
        self.due_at = at;
    }

    /// Begins a fresh schedule. Age and errors carry over.
    pub fn start_over(&mut self, policy: &Policy, destination: Destination, now: Timestamp) {
        self.attempts = 0;
        self.failed_at = None;
        self.is_at_fault = false;
        self.destination = destination;
        self.make_due(now);
        self.follow(policy);
    }

    pub fn note_error(&mut self, error: &str) {
        self.original_error.get_or_insert_with(|| error.to_owned());
        self.last_error = Some(error.to_owned());
        self.deferral = Some(Deferral::Own);
    }

    pub fn note_blame(&mut self, deferral: Deferral) {
        self.is_at_fault |= deferral.is_proven_own();
        // Mail that is at fault itself has had its free try.
        let keeps_schedule = self.is_at_fault && deferral.waits_for_recovery();
        self.deferral = Some(if keeps_schedule { Deferral::Own } else { deferral });
    }

    pub fn record(&self) -> Record {
        match self.deferral {
            _ if self.is_at_fault => Record::AtFault,
            Some(Deferral::Suspected) => Record::Suspected,
            _ => Record::Clean,
        }
    }

    /// Charges a failed attempt and gives the wait before the next, or `None` if there is none.
    /// `chance` is uniform in -1..=1.
    pub fn defer(&mut self, policy: &Policy, now: Timestamp, chance: f64) -> Option<Duration> {
        // A try that a recovery brought forward is free. Otherwise a flapping destination would
        // use up a schedule of days within minutes.
        if self.due_at < self.scheduled_at && now < self.scheduled_at {
            self.due_at = self.scheduled_at;
            return Some(self.scheduled_at.since(now));
        }
        self.attempts += 1;
        self.failed_at = Some(now);
        let delay = policy.jitter.apply(policy.schedule.delay(self.attempts)?, chance);
        self.make_due(now + delay);
        self.follow(policy);
        Some(delay)
    }

    /// The wait that `defer` would give; the schedule's last if it has run out.
    pub fn delay_if_deferred(&self, policy: &Policy, now: Timestamp, chance: f64) -> Duration {
        self.clone().defer(policy, now, chance).unwrap_or_else(|| policy.schedule.last_delay())
    }

    /// Goes by `policy` and not by the stored deadline, which an older config may have set.
    pub fn is_expired(&self, policy: &Policy, now: Timestamp) -> bool {
        policy.expire_after.is_some_and(|age| self.started_at + age <= now)
    }

    /// When it needs attention even if no attempt can be made.
    pub fn alarm_at(&self) -> Option<Timestamp> {
        earliest(self.expires_at, self.warn_at)
    }
}
