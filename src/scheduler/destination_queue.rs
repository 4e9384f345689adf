//! The scheduler's view of one destination. Its size does not depend on how much mail waits there.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use super::threads::ThreadId;
use super::window::Window;
use crate::clock::{Moment, Timestamp, earliest};
use crate::config::Config;
use crate::repository::{Delivery, DestinationState, Position, RateRoom, Taken};
use crate::retry::{AttemptKind, Blame, BlameDecision, Case, Deferral, Destination, Evidence, Health, HealthChange};

/// The wall clock has jumped if it strays this far from the steady one.
const JUMP: Duration = Duration::from_secs(60);
/// Mail that has been due for this long is a backlog.
const BEHIND: Duration = Duration::from_secs(1);
/// New mail comes in bursts of one commit, so it needs room for several times what is read ahead.
const BURST: usize = 4;
/// Mail that another process has just queued became due at most this long ago.
const LATELY: Duration = Duration::from_secs(6);

/// How long word that a rate is far from its limit holds. The claim that renews it also forgets old sends.
const RATE_NEWS: Duration = Duration::from_secs(1);

/// What the config says of a destination.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub connections: usize,
    /// Then no mail is claimed ahead near the limit, where it would keep a share from mail that could go.
    pub has_rate: bool,
    /// Its retries belong to another processor.
    pub diverts: bool,
}

impl Settings {
    pub fn of(config: &Config, destination: &Destination) -> Self {
        let smtp = config.smtp_or_outbound(&destination.processor);
        Self {
            connections: smtp.connections.min(config.threads - threads_kept_for_others(config)).max(1),
            has_rate: !smtp.rates.is_empty(),
            diverts: smtp.policy.retry_processor != *smtp.name(),
        }
    }
}

/// Where there can be several destinations, slow ones must leave threads for the rest.
pub fn threads_kept_for_others(config: &Config) -> usize {
    let has_rivals = config.smtp.len() > 1 || config.outbound.gateways.is_empty();
    if has_rivals { (config.threads / 4).max(1) } else { 0 }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RateStanding {
    #[default]
    Unknown,
    FarFromLimitUntil(Timestamp),
    /// In its processor's line.
    Waiting,
    Called,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Want {
    Nothing,
    WakeAt(Timestamp),
    Take(usize),
    Send,
    Divert,
}

/// The use of one thread by one destination.
#[derive(Clone, Debug)]
pub struct Turn {
    pub destination: Destination,
    /// As it was when the turn began.
    pub health: Health,
    pub started: Moment,
    pub attempt_kind: AttemptKind,
    /// No other mail goes to its destination meanwhile.
    pub is_alone: bool,
    pub thread: ThreadId,
}

impl Turn {
    /// Whether it goes to a failing destination.
    pub fn is_test(&self) -> bool {
        self.attempt_kind != AttemptKind::Normal
    }
}

/// What follows from an attempt.
#[derive(Debug)]
pub struct Sequel {
    pub decision: BlameDecision,
    /// If it changed.
    pub health: Option<Health>,
    /// If waiting mail is to be checked for the end of its schedule: how long this process has
    /// seen the destination fail.
    pub sweep: Option<Duration>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Source {
    #[default]
    Repository,
    Client,
}

#[derive(Default)]
pub struct DestinationQueue {
    settings: Settings,
    blame: Blame,
    is_paused_itself: bool,
    pub is_processor_paused: bool,
    window: Window,
    /// No mail in the repository is due before this.
    due: Option<Timestamp>,
    not_before: Option<Timestamp>,
    pub rate: RateStanding,
    /// During a pause that holds only some mail: it holds all mail before this. `None` if it holds all that is queued.
    search_from: Option<Position>,
    /// Claimed mail, straight from a client or out of the repository. The two take turns.
    fresh: VecDeque<Delivery>,
    backlog: VecDeque<Delivery>,
    last_source: Source,
    /// Fresh mail that is being committed.
    promised: usize,
    sending: usize,
    /// Its mail in the repository is being claimed or diverted.
    is_taking: bool,
    is_probing: bool,
    is_sweeping: bool,
    may_have_mail_to_divert: bool,

    failing_since: Option<Moment>,
}

impl DestinationQueue {
    pub fn new(settings: Settings, is_processor_paused: bool) -> Self {
        Self { settings, is_processor_paused, ..Self::default() }
    }

    fn is_paused(&self) -> bool {
        self.is_paused_itself || self.is_processor_paused
    }

    pub fn health(&self) -> &Health {
        self.blame.health()
    }

    pub fn is_failing(&self) -> bool {
        self.health().timer.is_some()
    }

    pub fn turn(&self, destination: &Destination, now: Moment) -> Turn {
        let attempt_kind = match self.health().pause() {
            None => AttemptKind::Normal,
            Some(until) if until > now.wall => AttemptKind::Passing,
            Some(_) => AttemptKind::Probe,
        };
        let destination = destination.clone();
        let health = self.health().clone();
        Turn {
            destination,
            health,
            started: now,
            attempt_kind,
            is_alone: self.health().sends_one_at_a_time(now.wall),
            thread: ThreadId::default(),
        }
    }

    /// Whether its hop has lately taken mail without keeping us waiting.
    pub fn is_quick(&self) -> bool {
        self.window.is_quick()
    }

    /// Whether its hop is taking mail, and nothing but connections limits that.
    pub fn is_moving(&self, now: Timestamp) -> bool {
        self.is_open(now) && self.window.is_moving(now)
    }
    fn is_open(&self, now: Timestamp) -> bool {
        !self.is_paused() && !self.is_failing() && self.is_clear_of_rate(now)
    }

    fn is_clear_of_rate(&self, now: Timestamp) -> bool {
        !self.settings.has_rate || matches!(self.rate, RateStanding::FarFromLimitUntil(until) if now < until)
    }

    pub fn is_sending(&self) -> bool {
        self.sending > 0
    }

    /// How many deliveries it holds in memory, or soon will.
    pub fn claimed_ahead(&self) -> usize {
        self.fresh.len() + self.backlog.len() + self.promised
    }

    /// Whether it has no mail, no work under way and no recent fault.
    pub fn may_be_forgotten(&self, now: Timestamp) -> bool {
        let is_at_work = self.claimed_ahead() + self.sending > 0 || self.is_taking || self.is_sweeping;
        let has_failed_lately = self.health().pause().is_some_and(|at| now.since(at) < Duration::from_hours(24));
        !is_at_work && !has_failed_lately && !self.is_paused_itself && self.due.is_none()
    }

    fn free_connections(&self, now: Timestamp) -> usize {
        if self.health().sends_one_at_a_time(now) {
            usize::from(!self.is_probing && self.sending < self.settings.connections)
        } else {
            self.window.deliveries(self.settings.connections).saturating_sub(self.sending)
        }
    }

    /// How much mail to claim before a connection is free for it.
    fn read_ahead(&self, now: Timestamp) -> usize {
        if self.is_clear_of_rate(now) && !self.health().sends_one_at_a_time(now) {
            self.window.read_ahead(self.settings.connections)
        } else {
            0
        }
    }

    pub fn want(&self, now: Timestamp) -> Want {
        let paused_until = self.health().paused_until(now);
        if self.is_paused() {
            return Want::Nothing;
        }
        let passing_at = self.search_from.as_ref().map(|position| position.due_at);
        let lets_some_pass = self.health().refused_mail().is_some();
        let has_passing_mail = lets_some_pass && (self.is_probing || passing_at.is_some_and(|at| at <= now));
        let is_blocked = (paused_until.is_some() || self.is_probing) && !has_passing_mail && self.backlog.is_empty();
        if self.settings.diverts && is_blocked && self.may_have_mail_to_divert && !self.is_taking {
            return Want::Divert;
        }
        let unfilled = self.free_connections(now).saturating_sub(self.fresh.len());
        let wanted = (unfilled + self.read_ahead(now)).saturating_sub(self.backlog.len());
        // Waiting until half is gone makes for fewer, larger claims.
        let is_low = self.backlog.len() <= self.read_ahead(now) / 2;
        let may_take = wanted > 0 && is_low && !self.is_taking && self.rate != RateStanding::Waiting;
        let due_at = earliest(self.due.and(self.due.max(paused_until)), passing_at.filter(|_| paused_until.is_some()));
        let take_at = due_at.filter(|_| may_take).and(due_at.max(self.not_before));
        let has_claimed = !self.fresh.is_empty() || !self.backlog.is_empty();
        match take_at {
            Some(at) if at <= now => Want::Take(wanted),
            _ if has_claimed && self.free_connections(now) > 0 && (paused_until.is_none() || lets_some_pass) => {
                Want::Send
            }
            Some(at) => Want::WakeAt(at),
            None => Want::Nothing,
        }
    }

    pub fn reconfigure(&mut self, settings: Settings) {
        self.settings = settings;
        self.rate = RateStanding::Unknown;
        self.not_before = None;
        self.may_have_mail_to_divert = true;
    }

    /// Takes in what the repository says of it.
    pub fn catch_up(&mut self, stored: DestinationState, now: Timestamp) {
        self.is_paused_itself = stored.is_paused;
        self.adopt(stored.health);
        if let Some(due) = stored.next_due {
            self.due = earliest(self.due, Some(due));
            self.may_have_mail_to_divert = true;
            // Not from the front, or every change would have the whole queue read again.
            self.search_also_from(Some(Position::at(due.max(now - LATELY))));
        }
    }

    pub fn note_due(&mut self, due: Timestamp) {
        self.due = earliest(self.due, Some(due));
        self.may_have_mail_to_divert = true;
        if self.is_failing() {
            self.search_also_from(Some(Position::at(due)));
        }
    }

    fn search_also_from(&mut self, position: Option<Position>) {
        let earliest = self.search_from.take().into_iter().chain(position).min();
        if self.health().refused_mail().is_some() {
            self.search_from = earliest;
        }
    }

    /// Whether new mail may skip the repository's queue, and so any backlog in it. If so, `arrive` must follow.
    pub fn admit(&mut self, now: Timestamp) -> bool {
        let is_admitted = self.has_room(now) && self.is_open(now);
        self.promised += usize::from(is_admitted);
        is_admitted
    }

    pub fn is_clear(&self, now: Timestamp) -> bool {
        self.claimed_ahead() < self.free_connections(now) && !self.is_taking && self.due.is_none_or(|due| due > now)
    }

    pub fn has_room(&self, now: Timestamp) -> bool {
        // Behind a backlog, new mail has a little room even while every connection is in use.
        let is_behind = self.due.is_some_and(|due| now.since(due) > BEHIND);
        let waiting_room = BURST * self.read_ahead(now).max(usize::from(is_behind));
        self.fresh.len() + self.promised < self.free_connections(now) + waiting_room
    }

    /// `None` if the admitted mail could not be stored. Gives back mail that may not be sent after all.
    pub fn arrive(&mut self, delivery: Option<Delivery>) -> Option<Delivery> {
        self.promised -= 1;
        if delivery.is_none() && self.rate != RateStanding::Waiting {
            self.rate = RateStanding::Unknown;
        }
        if self.is_failing() || self.is_paused() {
            return delivery;
        }
        self.fresh.extend(delivery);
        None
    }

    /// Gives where to look for mail that the pause does not hold.
    pub fn start_claim(&mut self) -> Option<Position> {
        self.is_taking = true;
        self.due = None;
        self.search_from.take()
    }

    /// Gives back mail that may not be sent after all.
    pub fn finish_claim(&mut self, turn: &Turn, taken: Taken) -> Vec<Delivery> {
        self.is_taking = false;
        self.due = earliest(self.due, taken.next_due);
        self.not_before = taken.not_before;
        self.rate = match taken.rate_room {
            RateRoom::Plenty => RateStanding::FarFromLimitUntil(turn.started.wall + RATE_NEWS),
            RateRoom::NoneUntil(_) if self.due.is_some() => RateStanding::Waiting,
            RateRoom::NoneUntil(_) | RateRoom::Little => RateStanding::Unknown,
        };
        self.adopt(taken.health);
        self.search_also_from(taken.search_from);
        self.backlog.extend(taken.deliveries);
        let has_failed_since = self.is_failing() && self.health().pause() != turn.health.pause();
        if has_failed_since || self.is_paused() { self.give_back() } else { Vec::new() }
    }

    pub fn give_back(&mut self) -> Vec<Delivery> {
        self.fresh.drain(..).chain(self.backlog.drain(..)).collect()
    }

    pub fn start_send(&mut self, turn: &Turn) -> Option<Delivery> {
        let is_clients_turn = self.last_source == Source::Repository || self.backlog.is_empty();
        let delivery = if is_clients_turn && !self.fresh.is_empty() {
            self.last_source = Source::Client;
            self.fresh.pop_front()
        } else {
            self.last_source = Source::Repository;
            self.backlog.pop_front()
        }?;
        self.sending += 1;
        self.is_probing |= turn.is_alone;
        Some(delivery)
    }

    pub fn finish_send(&mut self, turn: &Turn) {
        self.sending -= 1;
        if turn.is_alone {
            self.is_probing = false;
        }
    }

    pub fn start_diverting(&mut self) {
        self.is_taking = true;
        self.may_have_mail_to_divert = false;
    }

    pub fn finish_diverting(&mut self) {
        self.is_taking = false;
    }

    pub fn finish_sweep(&mut self) {
        self.is_sweeping = false;
    }

    pub fn set_overlapping(&mut self, overlaps: bool) {
        self.window.overlaps = overlaps;
    }

    /// `took` is how long the attempt took.
    pub fn judge(&mut self, case: &Case<'_>, took: Duration, now: Moment) -> Sequel {
        let before = self.health().clone();
        let decision = self.blame.judge(case, now.wall);
        self.follow_health(&before);
        match case.evidence {
            Evidence::Crowded(open) => {
                self.window.shrink_to(*open, now.wall);
                // A probe has no connection to give up, and must not be repeated in a tight loop.
                self.not_before = self.is_failing().then(|| now.wall + Duration::from_secs(1));
            }
            _ if self.health().sends_one_at_a_time(now.wall) => self.window.reset(),
            Evidence::Works | Evidence::Answers(_) => self.window.grow(self.settings.connections, took, now.wall),
            Evidence::Refusal(_) if decision.deferral == Deferral::Message => {
                self.window.grow(self.settings.connections, took, now.wall)
            }
            Evidence::Nothing | Evidence::Fault(_) | Evidence::Refusal(_) => {}
        }
        let has_failed = decision.change == Some(HealthChange::Failed);
        let sweep = if has_failed { self.start_sweep(now) } else { None };
        Sequel { decision, health: decision.change.map(|_| self.health().clone()), sweep }
    }

    fn adopt(&mut self, health: Health) {
        let before = self.health().clone();
        self.blame.adopt(health);
        self.follow_health(&before);
    }

    fn follow_health(&mut self, before: &Health) {
        let list =
            |health: &Health| health.refused_mail().map(|refused| (refused.first_refused_at, refused.generation));
        if list(self.health()) != list(before) {
            self.search_also_from(Some(Position::at(Timestamp::MIN)));
        }
        if self.health().pause() != before.pause() {
            self.window.reset();
            self.may_have_mail_to_divert = true;
        }
        if !self.is_failing() {
            self.failing_since = None;
        }
    }

    /// Gives how long the destination has been seen to fail, unless a sweep is under way.
    fn start_sweep(&mut self, now: Moment) -> Option<Duration> {
        // After a jump of the clock, the deadlines prove nothing until it has been watched anew.
        let is_steady = |since: &Moment| now.wall.since(since.wall).abs_diff(now.steady - since.steady) < JUMP;
        let since = self.failing_since.filter(is_steady).unwrap_or(now);
        self.failing_since = Some(since);
        if self.is_sweeping {
            return None;
        }
        self.is_sweeping = true;
        Some(now.steady - since.steady)
    }
}
