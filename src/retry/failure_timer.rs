//! The pause that a fault puts on a whole destination.
//!
//! A destination has a timer from its first failure until it recovers. Each further failure of the same class
//! lengthens the pause, and a failure of another class starts the count again. Every change raises `Health::version`.

use std::sync::Arc;
use std::time::Duration;

use super::{Backoff, Fault, RefusedMail, Symptom};
use crate::clock::Timestamp;

/// The pauses for one class of fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timer {
    pub backoff: Backoff,
    /// The operator configured this timer, so its pauses are never cut to the retry schedule.
    pub is_written: bool,
}

impl Timer {
    pub fn built_in(fault: Fault) -> Self {
        let (initial, max) = match fault {
            Fault::Network => (Duration::from_secs(10), Duration::from_mins(10)),
            Fault::Busy => (Duration::from_secs(30), Duration::from_mins(15)),
            Fault::Setup => (Duration::from_mins(1), Duration::from_mins(30)),
            Fault::Quota => (Duration::from_mins(15), Duration::from_hours(1)),
        };
        Self { backoff: Backoff { initial, multiplier: 2.0, max }, is_written: false }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct FailureTimer {
    pub symptom: Symptom,
    /// Failures in a row of this class.
    pub failures: u64,
    pub since: Timestamp,
    pub next_probe_at: Timestamp,
    pub last_error: String,
    /// `None` if the pause holds all mail.
    pub refused_mail: Option<Arc<RefusedMail>>,
}

/// Whether a destination works. Of two copies, the one with the higher version is right.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    pub timer: Option<FailureTimer>,
    pub version: i64,
}

impl Health {
    /// Starts or lengthens the pause. `cut_to` is the delay that a schedule written by the
    /// operator has just given the failed mail.
    pub fn fail(&mut self, symptom: Symptom, error: &str, timer: Timer, cut_to: Option<Duration>, now: Timestamp) {
        let running = self.timer.as_ref();
        let failures = match running {
            Some(old) if old.symptom.fault() == symptom.fault() => old.failures + 1,
            _ => 1,
        };
        let mut pause = timer.backoff.at(failures);
        if !timer.is_written
            && let Some(delay) = cut_to
        {
            pause = pause.min(delay);
        }
        let since = running.map_or(now, |old| old.since);
        let last_error = error.to_owned();
        let next_probe_at = now + pause;
        self.timer = Some(FailureTimer { symptom, failures, since, next_probe_at, last_error, refused_mail: None });
        self.touch(now);
    }

    pub fn recover(&mut self, now: Timestamp) {
        self.timer = None;
        self.touch(now);
    }

    pub fn set_refused_mail(&mut self, refused: RefusedMail, now: Timestamp) {
        if let Some(timer) = &mut self.timer {
            timer.refused_mail = Some(Arc::new(refused));
        }
        self.touch(now);
    }

    pub fn refused_mail(&self) -> Option<&RefusedMail> {
        self.timer.as_ref()?.refused_mail.as_deref()
    }

    /// Whether other mail is getting through during the destination's pause.
    pub fn is_partly_paused(&self) -> bool {
        self.refused_mail().is_some_and(RefusedMail::is_partial)
    }

    /// Whether the destination is failing, and no other mail is known to get through meanwhile.
    pub fn sends_one_at_a_time(&self, now: Timestamp) -> bool {
        self.timer.is_some() && !(self.is_partly_paused() && self.backs_off_until(now).is_some())
    }

    /// Tells one back-off from another, by when it ends.
    pub fn backoff_end(&self) -> Option<Timestamp> {
        self.timer.as_ref().map(|timer| timer.next_probe_at)
    }

    pub fn backs_off_until(&self, now: Timestamp) -> Option<Timestamp> {
        self.backoff_end().filter(|until| *until > now)
    }

    fn touch(&mut self, now: Timestamp) {
        self.version = now.millis().max(self.version + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pause(health: &mut Health, fault: Fault, timer: Timer, cut_to: Option<Duration>) -> u64 {
        let symptom = Symptom::ALL.into_iter().find(|symptom| symptom.fault() == fault).unwrap();
        health.fail(symptom, "down", timer, cut_to, Timestamp::MIN);
        health.backs_off_until(Timestamp::MIN).unwrap().since(Timestamp::MIN).as_secs()
    }

    #[test]
    fn pauses_double_to_the_maximum_and_start_over_for_another_fault() {
        let mut health = Health::default();
        let mut next = |fault| pause(&mut health, fault, Timer::built_in(fault), None);
        assert_eq!([Fault::Network; 8].map(&mut next), [10, 20, 40, 80, 160, 320, 600, 600]);
        assert_eq!([Fault::Busy, Fault::Setup, Fault::Quota].map(&mut next), [30, 60, 900]);
    }

    #[test]
    fn only_a_built_in_pause_is_cut_to_the_schedule() {
        let built_in = Timer::built_in(Fault::Network);
        let delay = Some(Duration::from_secs(1));
        let written = Timer { is_written: true, ..built_in };
        assert_eq!(pause(&mut Health::default(), Fault::Network, built_in, delay), 1);
        assert_eq!(pause(&mut Health::default(), Fault::Network, written, delay), 10);
    }
}
