//! Which destination goes next. It takes events and the time, and gives jobs; no I/O.

#[cfg(test)]
pub(super) mod tests;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tokio::time::Instant;

use super::destination_queue::{DestinationQueue, Sequel, Settings, Turn, Want};
use super::waiting_list::{Line, Place, Priority, WaitingList};
use crate::clock::{Moment, Timestamp, earliest};
use crate::config::Config;
use crate::queue::Progress;
use crate::repository::{Delivery, Position, Survey, Taken};
use crate::retry::{Case, Destination, HealthChange};

/// The most deliveries to hold in memory ahead of their turn, and of those, with large bodies.
const MAX_AHEAD: usize = 1024;
const MAX_LARGE_AHEAD: usize = 64;
const LARGE: usize = 16 * 1024;

#[derive(Debug)]
pub enum Job {
    Take {
        turn: Turn,
        count: usize,
        search_from: Option<Position>,
    },
    Send(Turn, Delivery),
    /// Move its due mail to the retry processor.
    Divert(Destination),
    GiveBack(Vec<Delivery>),
    ExpireAndWarn,
}

struct Entry {
    queue: DestinationQueue,
    place: Place,
}

pub struct Dispatcher {
    config: Arc<Config>,
    destinations: HashMap<Destination, Entry>,
    waiting: WaitingList,
    /// Threads in use, and of those, by failing destinations.
    busy: usize,
    probing: usize,
    claimed_ahead: usize,
    unwanted: Vec<Delivery>,
    /// When some mail expires or is due a warning.
    alarm: Option<Timestamp>,
    is_expiring: bool,
    /// While any result cannot be recorded, nothing more is sent.
    stalled_writes: usize,
    /// In a cluster: when the others may start to take over our claims.
    lease: Option<Instant>,
    is_stopping: bool,
}

impl Dispatcher {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            config,
            destinations: HashMap::new(),
            waiting: WaitingList::default(),
            busy: 0,
            probing: 0,
            claimed_ahead: 0,
            unwanted: Vec::new(),
            alarm: None,
            is_expiring: false,
            stalled_writes: 0,
            lease: None,
            is_stopping: false,
        }
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    pub fn reconfigure(&mut self, config: Arc<Config>, now: Moment) {
        self.config = config.clone();
        self.change_all(now, |queue, destination| queue.reconfigure(Settings::of(&config, destination)));
    }

    /// Takes in the repository's state, after an operator or another relay has changed it.
    pub fn surveyed(&mut self, mut survey: Survey, now: Moment) {
        self.alarm = earliest(self.alarm, survey.next_alarm);
        for destination in survey.destinations.keys() {
            self.change(destination, now, |_| ());
        }
        self.change_all(now, |queue, destination| {
            queue.catch_up(survey.destinations.remove(destination).unwrap_or_default(), now.wall)
        });
    }

    pub fn renew_lease(&mut self, until: Instant, now: Moment) {
        let had_lapsed = self.lease.is_some_and(|old| old < now.steady);
        self.lease = Some(until);
        // What was claimed before may be another relay's by now.
        if had_lapsed {
            self.change_all(now, |_, _| ());
        }
    }

    pub fn stop(&mut self, now: Moment) {
        self.is_stopping = true;
        self.change_all(now, |_, _| ());
    }

    /// True for the first write that stalls.
    pub fn stall(&mut self) -> bool {
        self.stalled_writes += 1;
        self.stalled_writes == 1
    }

    pub fn unstall(&mut self) {
        self.stalled_writes -= 1;
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled_writes > 0
    }

    /// Drops what is known of destinations that have no mail and no recent fault.
    pub fn forget_idle(&mut self, now: Timestamp) {
        self.destinations.retain(|_, entry| entry.place != Place::Nowhere || !entry.queue.may_be_forgotten(now));
    }

    /// A recipient has been stored as waiting.
    pub fn note(&mut self, progress: &Progress, now: Moment) {
        self.alarm = earliest(self.alarm, progress.alarm_at());
        self.note_due(&progress.destination, progress.due_at, now);
    }

    pub fn note_due(&mut self, destination: &Destination, due: Timestamp, now: Moment) {
        self.change(destination, now, |queue| queue.note_due(due));
    }

    /// Whether new mail for this many recipients may be stored as already claimed. If so, `arrived` must follow.
    pub fn admit(&mut self, destination: &Destination, recipients: usize, now: Moment) -> bool {
        let fits = recipients <= self.config.smtp_or_outbound(&destination.processor).recipients_per_message;
        fits && self.is_running(now)
            && self.claimed_ahead < MAX_AHEAD
            && self.change(destination, now, |queue| queue.admit(now.wall))
    }

    /// `None` if the admitted mail could not be stored.
    pub fn arrived(&mut self, destination: &Destination, mut delivery: Option<Delivery>, now: Moment) {
        if let Some(Delivery { body, .. }) = &mut delivery
            && self.claimed_ahead >= MAX_LARGE_AHEAD
            && body.cached_size() > LARGE
        {
            body.drop_cache();
        }
        let refused = self.change(destination, now, |queue| queue.arrive(delivery));
        self.unwanted.extend(refused);
        if self.is_stopping {
            self.give_back(destination, now);
        }
    }

    pub fn taken(&mut self, turn: &Turn, taken: Taken, now: Moment) {
        let destination = &turn.destination;
        self.end_turn(turn);
        let refused = self.change(destination, now, |queue| queue.finish_claim(turn, taken));
        self.unwanted.extend(refused);
        if self.is_stopping {
            self.give_back(destination, now);
        }
        if let Some(Entry { place, .. }) = self.destinations.get_mut(destination)
            && let Place::InLine(line, mut ticket) = *place
        {
            ticket.priority = Priority::HasClaimed;
            self.waiting.move_to(destination, place, Place::InLine(line, ticket));
        }
    }

    pub fn judge(&mut self, turn: &Turn, case: &Case<'_>, now: Moment) -> Sequel {
        let took = now.steady - turn.started.steady;
        let sequel = self.change(&turn.destination, now, |queue| queue.judge(case, took, now));
        if sequel.judgement.change == Some(HealthChange::Failed) {
            self.give_back(&turn.destination, now);
        }
        sequel
    }

    /// The result of a `Send` is recorded.
    pub fn sent(&mut self, turn: &Turn, now: Moment) {
        self.end_turn(turn);
        self.change(&turn.destination, now, |queue| queue.finish_send(turn));
    }

    pub fn swept(&mut self, destination: &Destination, now: Moment) {
        self.change(destination, now, DestinationQueue::finish_sweep);
    }

    pub fn diverted(&mut self, destination: &Destination, now: Moment) {
        self.change(destination, now, DestinationQueue::finish_diverting);
    }

    pub fn expired_and_warned(&mut self, next_alarm: Option<Timestamp>) {
        self.is_expiring = false;
        self.alarm = earliest(self.alarm, next_alarm);
    }

    /// The destination's error, while it is failing.
    pub fn error_of(&self, destination: &Destination) -> Option<String> {
        Some(self.destinations.get(destination)?.queue.health().timer.as_ref()?.last_error.clone())
    }

    /// When `next` may have something to say although nothing else happens.
    pub fn wake_at(&self) -> Option<Timestamp> {
        earliest(self.waiting.first_sleeper().map(|(at, _)| *at), self.live_alarm())
    }

    pub fn next(&mut self, now: Moment) -> Option<Job> {
        while let Some((_, destination)) = self.waiting.first_sleeper().filter(|(at, _)| *at <= now.wall).cloned() {
            self.change(&destination, now, |_| ());
        }
        if !self.unwanted.is_empty() {
            return Some(Job::GiveBack(std::mem::take(&mut self.unwanted)));
        }
        if self.live_alarm().is_some_and(|at| at <= now.wall) {
            self.alarm = None;
            self.is_expiring = true;
            return Some(Job::ExpireAndWarn);
        }
        while self.is_running(now) {
            let destination = self.waiting.head(Line::ALL.into_iter().filter(|line| self.has_thread_for(*line)))?;
            if let Some(job) = self.begin_turn(&destination, now) {
                return Some(job);
            }
        }
        None
    }

    fn live_alarm(&self) -> Option<Timestamp> {
        self.alarm.filter(|_| !self.is_expiring && !self.is_stopping)
    }

    fn is_running(&self, now: Moment) -> bool {
        !self.is_stopping && !self.is_stalled() && self.lease.is_none_or(|until| now.steady <= until)
    }

    fn has_thread_for(&self, line: Line) -> bool {
        let threads = self.config.threads;
        let quarter = (threads / 4).max(1);
        // Where there can be several destinations, slow ones must leave threads for the rest.
        let has_rivals = self.config.smtp.len() > 1 || self.config.outbound.gateways.is_empty();
        let kept_for_others = if has_rivals { quarter } else { 0 };
        match line {
            Line::First => self.busy < threads,
            Line::More => self.busy + kept_for_others < threads,
            Line::Failing => self.busy < threads && self.probing < quarter,
        }
    }

    fn begin_turn(&mut self, destination: &Destination, now: Moment) -> Option<Job> {
        // If it wants more afterwards, it goes to the back of the line.
        let entry = self.destinations.get_mut(destination)?;
        self.waiting.move_to(destination, &mut entry.place, Place::Nowhere);
        let room = MAX_AHEAD.saturating_sub(self.claimed_ahead).max(1);
        let job = self.change(destination, now, |queue| {
            let turn = queue.turn(destination, now);
            match queue.want(now.wall) {
                Want::Take(count) => {
                    let search_from = queue.start_claim();
                    Some(Job::Take { turn, count: count.min(room), search_from })
                }
                Want::Send => queue.start_send().map(|delivery| Job::Send(turn, delivery)),
                Want::Divert => {
                    queue.start_diverting();
                    Some(Job::Divert(turn.destination))
                }
                Want::Nothing | Want::WakeAt(_) => None,
            }
        });
        if let Some(Job::Take { turn, .. } | Job::Send(turn, _)) = &job {
            self.busy += 1;
            self.probing += usize::from(turn.is_test());
        }
        job
    }

    fn end_turn(&mut self, turn: &Turn) {
        self.busy -= 1;
        self.probing -= usize::from(turn.is_test());
    }

    fn give_back(&mut self, destination: &Destination, now: Moment) {
        let claimed = self.change(destination, now, DestinationQueue::give_back);
        self.unwanted.extend(claimed);
    }

    /// Changes every queue, and gives back the mail claimed ahead, since the change may concern it.
    fn change_all(&mut self, now: Moment, mut change: impl FnMut(&mut DestinationQueue, &Destination)) {
        for destination in self.destinations.keys().cloned().collect::<BTreeSet<_>>() {
            self.change(&destination, now, |queue| change(queue, &destination));
            self.give_back(&destination, now);
        }
    }

    /// Changes a queue, and files it under what it wants next.
    fn change<T>(
        &mut self,
        destination: &Destination,
        now: Moment,
        change: impl FnOnce(&mut DestinationQueue) -> T,
    ) -> T {
        let Entry { queue, place } = self.destinations.entry(destination.clone()).or_insert_with(|| Entry {
            queue: DestinationQueue::new(Settings::of(&self.config, destination)),
            place: Place::Nowhere,
        });
        self.claimed_ahead -= queue.claimed_ahead();
        let result = change(queue);
        self.claimed_ahead += queue.claimed_ahead();

        let mut in_line = |line: Line| Place::InLine(line, self.waiting.ticket_for(*place));
        let new_place = match queue.want(now.wall) {
            Want::Nothing => Place::Nowhere,
            Want::WakeAt(at) => Place::Asleep(at),
            Want::Divert => in_line(Line::First),
            _ if queue.is_failing() => in_line(Line::Failing),
            _ if queue.is_sending() => in_line(Line::More),
            _ => in_line(Line::First),
        };
        self.waiting.move_to(destination, place, new_place);
        result
    }
}
