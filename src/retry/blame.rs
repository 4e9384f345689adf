//! Whose fault a failure is: the one place that decides between the mail and the destination.
//!
//! Words give a suspicion; only other mail gives proof. A suspicion pauses the destination, but
//! lets witnesses pass: mail that is unlike what was refused. If one gets through, the refused mail
//! bears its own fault. If none does, the pause stands.

use std::sync::Arc;
use std::time::Duration;

use super::{Deferral, Disposition, Evidence, Health, Parties, Policy, Refusal, RefusalKind, Stage};
use super::{Suspicion, Symptom, Verdict};
use crate::clock::Timestamp;

/// However short the pauses, witnesses are not looked for anew more often than this.
const SHORTEST_ROUND: Duration = Duration::from_secs(30);
/// Runs of different refusals are counted side by side, since reports may meet other words than mail.
const MAX_RUNS: usize = 8;

/// Why a delivery was let go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Errand {
    Normal,
    /// The pause had ended.
    Probe,
    /// During a suspected pause.
    Witness,
}

/// What is known of the mail from its earlier tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Record {
    Clean,
    /// It was refused during a suspected pause.
    Suspected,
    /// It has been refused while other mail got through.
    AtFault,
}

/// One attempt, as blame needs to see it.
pub struct Case<'a> {
    pub evidence: &'a Evidence,
    pub error: &'a str,
    pub errand: Errand,
    pub began_at: Timestamp,
    /// The destination's health then.
    pub health: &'a Health,
    /// Of the recipients that the evidence is about. Most attempts succeed, and need not work them out.
    pub parties: &'a dyn Fn() -> Parties,
    pub record: Record,
    pub is_gateway: bool,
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
    /// Only what is known of the refused mail changed.
    Noted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Judgement {
    /// For the recipients that the evidence is about.
    pub deferral: Deferral,
    /// They only went to test the destination, so the try costs them nothing.
    pub is_free: bool,
    pub change: Option<HealthChange>,
}

impl Judgement {
    pub fn blaming(deferral: Deferral) -> Self {
        Self { deferral, is_free: false, change: None }
    }

    /// Gives what a verdict comes to, and whose fault it is.
    pub fn weigh(&self, mut verdict: Verdict) -> (Verdict, Deferral) {
        if !verdict.is_evidence {
            return (verdict, Deferral::Own);
        }
        if self.deferral == Deferral::Suspected {
            verdict.disposition = if self.is_free { Disposition::Untried } else { Disposition::Deferred };
        }
        (verdict, self.deferral)
    }
}

/// The same refusal, again and again with no success in between.
struct Run {
    refusal: Refusal,
    count: u64,
    parties: Parties,
}

/// All that is known of one destination's failures.
#[derive(Default)]
pub struct Blame {
    health: Health,
    runs: Vec<Run>,
    has_worked: bool,
}

impl Blame {
    pub fn health(&self) -> &Health {
        &self.health
    }

    /// Whether it knows anything that a later refusal would be judged by. Only a gateway's runs are worth keeping.
    pub fn knows_of_refusals(&self, now: Timestamp) -> bool {
        let has_run = self.runs.iter().any(|run| run.refusal.kind == RefusalKind::Unexplained);
        has_run || self.health.culprits.as_ref().is_some_and(|culprits| culprits.has_any(now))
    }

    /// Takes over what the repository says, if that is newer.
    pub fn adopt(&mut self, health: Health) {
        if health.version > self.health.version {
            if health.pause() != self.health.pause() {
                self.runs.clear();
            }
            self.health = health;
        }
    }

    /// The first row that matches decides.
    #[rustfmt::skip]
    pub fn judge(&mut self, case: &Case<'_>, now: Timestamp) -> Judgement {
        // An attempt that began before the pause tells nothing new of the connection.
        let is_stale = case.health.pause() != self.health.pause();
        match case.evidence {
            Evidence::Nothing | Evidence::Crowded(_) => Judgement::blaming(Deferral::Own),
            Evidence::Fault(_) if is_stale           => Judgement::blaming(Deferral::Destination),
            Evidence::Fault(symptom)                 => self.pause(case, *symptom, None, now),
            Evidence::Works                          => self.works(case, now),
            Evidence::Answers(stage)                 => self.answers(case, *stage, Deferral::Own, now),
            Evidence::Refusal(refusal)               => self.refused(case, refusal, is_stale, now),
        }
    }

    /// The first row that matches decides.
    #[rustfmt::skip]
    fn refused(&mut self, case: &Case<'_>, refusal: &Refusal, is_stale: bool, now: Timestamp) -> Judgement {
        use RefusalKind::{Account, HangUp, Later, Unexplained};
        let parties = (case.parties)();
        let own_fault = self.own_fault(case, refusal, &parties, now);
        let is_suspected = self.health.suspicion().is_some();
        let is_failing = self.health.timer.is_some();
        let lengthens = self.health.timer.as_ref().is_some_and(|timer| timer.symptom.fault() == symptom_of(refusal).fault());

        match (refusal.kind, own_fault) {
            // Many domains' mail shares a gateway. One domain that refuses all of it has a right to.
            (Unexplained, _) if !case.is_gateway  => self.answers(case, refusal.stage, Deferral::Own, now),
            (HangUp, Some(deferral))              => Judgement::blaming(deferral),
            (_, Some(deferral))                   => self.answers(case, refusal.stage, deferral, now),
            _ if is_suspected                     => self.add_to_suspicion(case, refusal, &parties, now),
            _ if is_failing && is_stale           => Judgement::blaming(Deferral::Suspected),
            (Account(_), _)                       => self.suspect(case, Run { refusal: refusal.clone(), count: 1, parties }, now),
            (Later | HangUp, _) if lengthens      => self.suspect(case, Run { refusal: refusal.clone(), count: 1, parties }, now),
            (Later | HangUp | Unexplained, _)     => self.add_to_run(case, refusal, &parties, now),
        }
    }

    fn own_fault(&self, case: &Case<'_>, refusal: &Refusal, parties: &Parties, now: Timestamp) -> Option<Deferral> {
        let is_in_doubt = self.health.suspicion().is_some();
        let was_suspected = case.record != Record::Clean && !is_in_doubt;
        let known = self.health.culprits.as_ref().and_then(|all| all.explain(refusal, parties, was_suspected, now));
        // An old fault is no ground for a bounce in words that may be about the account.
        let would_bounce = refusal.kind == RefusalKind::Unexplained;
        known.or((case.record == Record::AtFault && !would_bounce).then_some(Deferral::Message))
    }

    fn add_to_run(&mut self, case: &Case<'_>, refusal: &Refusal, parties: &Parties, now: Timestamp) -> Judgement {
        let is_same = |run: &Run| {
            run.refusal.kind == refusal.kind
                && (refusal.kind != RefusalKind::Unexplained || run.refusal.gist == refusal.gist)
        };
        let mut run = match self.runs.iter().position(is_same) {
            Some(index) => self.runs.remove(index),
            None => Run { refusal: refusal.clone(), count: 0, parties: Parties::default() },
        };
        run.count += 1;
        run.parties.add(parties);
        let is_long_enough = match refusal.kind {
            RefusalKind::HangUp => run.count >= 3,
            RefusalKind::Later => run.count >= 10,
            // At RCPT, it may well be the recipients' own servers that speak.
            _ => run.count >= 5 && (refusal.stage != Stage::Recipient || run.parties.domains() >= 3),
        };
        if is_long_enough {
            let judgement = self.suspect(case, run, now);
            // The last of the run ends as the others did.
            let is_rejected = refusal.kind == RefusalKind::Unexplained;
            return if is_rejected { Judgement { deferral: Deferral::Own, ..judgement } } else { judgement };
        }
        self.runs.insert(0, run);
        self.runs.truncate(MAX_RUNS);
        match refusal.kind {
            RefusalKind::HangUp => Judgement::blaming(Deferral::Destination),
            RefusalKind::Later => Judgement::blaming(Deferral::Own),
            // It has at least been reached.
            _ if self.health.timer.is_some() => self.recover(now),
            _ => Judgement::blaming(Deferral::Own),
        }
    }

    fn suspect(&mut self, case: &Case<'_>, run: Run, now: Timestamp) -> Judgement {
        let symptom = symptom_of(&run.refusal);
        let suspicion = Suspicion {
            stage: run.refusal.stage,
            gist: run.refusal.gist,
            raised_at: case.began_at,
            follows_success: self.has_worked,
            refusals: run.count,
            round_began_at: now,
            round_refusals: run.count,
            refused: run.parties,
        };
        self.pause(case, symptom, Some(suspicion), now)
    }

    fn add_to_suspicion(&mut self, case: &Case<'_>, refusal: &Refusal, parties: &Parties, now: Timestamp) -> Judgement {
        let Some(mut suspicion) = self.health.suspicion().cloned() else { return Judgement::blaming(Deferral::Own) };
        if case.errand != Errand::Probe {
            suspicion.note_refusal(parties);
            self.health.revise_suspicion(suspicion, now);
            let is_free = case.errand == Errand::Witness;
            return Judgement { deferral: Deferral::Suspected, is_free, change: Some(HealthChange::Noted) };
        }
        // A block may have been lifted for some, so each pause has witnesses of its own.
        if now.since(suspicion.round_began_at) >= SHORTEST_ROUND {
            suspicion = Suspicion { round_began_at: now, round_refusals: 0, refused: Parties::default(), ..suspicion };
        }
        suspicion.note_refusal(parties);
        suspicion.stage = refusal.stage;
        suspicion.gist = refusal.gist.clone();
        self.pause(case, symptom_of(refusal), Some(suspicion), now)
    }

    fn pause(&mut self, case: &Case<'_>, symptom: Symptom, suspicion: Option<Suspicion>, now: Timestamp) -> Judgement {
        let deferral = if suspicion.is_some() { Deferral::Suspected } else { Deferral::Destination };
        let cut_to = case.policy.schedule.is_written.then_some(case.delay);
        self.health.fail(symptom, case.error, case.policy.timer(symptom.fault()), cut_to, now);
        if let Some(suspicion) = suspicion {
            self.health.revise_suspicion(suspicion, now);
        } else if let Some((timer, wait)) = self.health.timer.as_mut().zip(case.retry_after) {
            timer.next_probe_at = now + wait;
        }
        self.runs.clear();
        self.has_worked = false;
        Judgement { change: Some(HealthChange::Failed), ..Judgement::blaming(deferral) }
    }

    fn works(&mut self, case: &Case<'_>, now: Timestamp) -> Judgement {
        // Recipients that it refused beside those that it took are at fault themselves.
        let unchanged = Judgement::blaming(Deferral::Message);
        if self.is_older_than_suspicion(case) {
            return unchanged;
        }
        self.runs.clear();
        self.has_worked = true;
        if self.health.timer.is_none() && self.health.culprits.is_none() {
            return unchanged;
        }
        let (parties, mut culprits) = ((case.parties)(), self.health.culprits.as_deref().cloned().unwrap_or_default());
        let has_acquitted = culprits.acquit(&parties, now);
        if let Some((suspicion, timer)) = self.health.suspicion().zip(self.health.timer.as_ref()) {
            // By the end of a pause a block may simply be over, and its return must not bounce what it refused.
            if case.errand != Errand::Probe || timer.symptom != Symptom::Refusing {
                culprits.convict_messages(suspicion, now);
            }
            if case.errand != Errand::Normal {
                culprits.convict_parties(suspicion, &parties, now);
            }
        }
        if self.health.timer.is_none() && !has_acquitted {
            return unchanged;
        }
        self.health.revise_culprits(culprits.has_any(now).then(|| Arc::new(culprits)), now);
        let change = if self.health.timer.is_some() { self.recover(now).change } else { Some(HealthChange::Noted) };
        Judgement { change, ..unchanged }
    }

    /// The hop has answered about this mail alone. That disproves only what it had to get past.
    fn answers(&mut self, case: &Case<'_>, stage: Stage, deferral: Deferral, now: Timestamp) -> Judgement {
        let is_about_connection = |run: &Run| run.refusal.kind != RefusalKind::Unexplained;
        self.runs.retain(|run| run.refusal.stage >= stage && !is_about_connection(run));
        match self.health.suspicion() {
            Some(suspicion) if stage > suspicion.stage => Judgement { deferral, ..self.works(case, now) },
            None if self.health.timer.is_some() => Judgement { deferral, ..self.recover(now) },
            Some(_) | None => Judgement::blaming(deferral),
        }
    }

    /// Such an attempt may have got in just before a block.
    fn is_older_than_suspicion(&self, case: &Case<'_>) -> bool {
        case.errand == Errand::Normal && self.health.suspicion().is_some_and(|raised| case.began_at <= raised.raised_at)
    }

    fn recover(&mut self, now: Timestamp) -> Judgement {
        self.health.recover(now);
        Judgement { change: Some(HealthChange::Recovered), ..Judgement::blaming(Deferral::Own) }
    }
}

fn symptom_of(refusal: &Refusal) -> Symptom {
    match refusal.kind {
        RefusalKind::Account(symptom) => symptom,
        RefusalKind::Unexplained => Symptom::Refusing,
        RefusalKind::Later => Symptom::Deferring,
        RefusalKind::HangUp => Symptom::HangingUp,
    }
}
