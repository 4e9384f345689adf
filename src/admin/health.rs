//! From the counters to what is wrong, and how badly. No I/O and no words.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::clock::{Timestamp, earliest};
use crate::queue::{Stoppage, WaitCause};
use crate::repository::{DestinationCounts, QueueCounts, RefusalRun, Silence, Tally};
use crate::retry::{Destination, Fault, Name, Symptom};

/// Up to this many domains whose mail waits for reasons of their own are told of one by one.
const FEW_DOMAINS: usize = 3;

/// The relay's `health` is that of its worst problem.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    #[default]
    Ok,
    Degraded,
    Stuck,
    Down,
}

impl Severity {
    pub const WORDS: [(&str, Self); 4] =
        [("ok", Self::Ok), ("degraded", Self::Degraded), ("stuck", Self::Stuck), ("down", Self::Down)];

    pub fn as_str(self) -> &'static str {
        Self::WORDS[self as usize].0
    }
}

/// One processor's mail that waits for one cause.
#[derive(Clone)]
pub struct Group<'a> {
    pub processor: &'a Name,
    pub cause: WaitCause,
    pub symptom: Option<Symptom>,
    /// Each with its recipients. Never empty, and the fullest few come first.
    pub members: Vec<(&'a Destination, u64)>,
    pub may_share_messages: bool,
    pub failing_since: Option<Timestamp>,
    pub severity: Severity,
    /// If this mail is what the processor's last few deferrals have left waiting.
    pub refusal_run: Option<&'a RefusalRun>,
}

/// What keeps all of one processor's mail from getting through, if anything does.
#[derive(Clone, Copy, Default)]
pub struct Blockage<'a> {
    pub is_failing: bool,
    pub is_silent: bool,
    pub refusal_run: Option<&'a RefusalRun>,
}

impl Group<'_> {
    pub fn recipients(&self) -> u64 {
        self.members.iter().map(|(_, recipients)| recipients).sum()
    }

    /// Whether it is the mail of all the domains of a processor that is paused as a whole.
    pub fn is_every_domain(&self) -> bool {
        self.members.len() > 1 && self.members.iter().any(|(at, _)| at.is_gateway())
    }

    /// The worst comes first.
    fn rank(&self) -> impl Ord + use<> {
        let needs_operator = self.symptom.is_some_and(|symptom| symptom.fault() >= Fault::Setup);
        let stops_a_destination = matches!(self.cause, WaitCause::Failing | WaitCause::Paused);
        let name = self.members.first().map(|(at, _)| (*at).clone());
        (Reverse((self.severity, needs_operator, stops_a_destination, self.recipients())), name)
    }
}

pub fn blockages<'a>(
    queue_counts: &'a QueueCounts,
    silences: &[Silence],
    now: Timestamp,
) -> BTreeMap<&'a Name, Blockage<'a>> {
    let blockage = |processor: &'a Name, is_gateway: bool| {
        let processor_state = queue_counts.processor_states.get(processor)?;
        let is_quiet = now.since(processor_state.delivered_at) >= Silence::AFTER;
        let silent = silences.iter().filter(|silence| silence.processor == *processor);
        let silent = silent.map(|silence| silence.destinations).max().unwrap_or(0);
        let own =
            queue_counts.destinations.iter().filter(|(at, _)| at.processor == *processor).map(|(_, counts)| counts);
        if is_gateway && own.clone().any(|gateway| gateway.is_paused) {
            return None;
        }
        let mut unexplained = 0;
        let mut failing = 0;
        let mut failing_anew = 0;
        for counts in own.filter(|counts| has_mail_to_send(counts)) {
            unexplained += u64::from(counts.trouble.is_none());
            failing += u64::from(counts.trouble.is_some() && !counts.is_partly_paused);
            failing_anew += u64::from(counts.trouble.is_some_and(|(_, since)| since > processor_state.delivered_at));
        }
        let refusal_run = processor_state.refusal_run.as_deref();
        if is_gateway {
            return Some(Blockage { is_failing: failing > 0, is_silent: is_quiet && silent > 0, refusal_run });
        }
        // Dead domains pile up on any relay. It takes several, with no delivery since, to show that the fault is ours.
        let is_every_domain = is_quiet && unexplained <= silent && failing_anew + silent >= 2;
        Some(Blockage {
            is_failing: is_every_domain,
            is_silent: is_every_domain,
            refusal_run: if is_quiet { refusal_run } else { None },
        })
    };
    let all = queue_counts.processors.iter();
    all.filter_map(|facts| Some((&facts.name, blockage(&facts.name, facts.gateway.is_some())?))).collect()
}

fn has_mail_to_send(counts: &DestinationCounts) -> bool {
    !counts.is_paused && counts.has_unheld_mail()
}

/// The worst first.
pub fn groups<'a>(
    queue_counts: &'a QueueCounts,
    blockages: &BTreeMap<&Name, Blockage<'a>>,
    now: Timestamp,
) -> Vec<Group<'a>> {
    let mut by_cause: BTreeMap<(&Name, WaitCause, Option<Symptom>), Group<'a>> = BTreeMap::new();
    for (at, counts) in &queue_counts.destinations {
        let rate_until =
            queue_counts.processor_states.get(&at.processor).and_then(|processor_state| processor_state.rate_until);
        let is_metered = rate_until.is_some_and(|until| until.millis() / 1000 >= now.millis() / 1000);
        let mut waits: Vec<(WaitCause, Option<&Tally>)> = Vec::new();
        for tally in counts.tallies.iter().filter(|tally| tally.recipients() > 0) {
            let stoppage = stoppage_of(counts, is_metered && !tally.is_sending);
            if let Some(cause) = WaitCause::of(&tally.class, stoppage) {
                waits.push((cause, Some(tally)));
            }
        }
        // These two are worth telling even while no mail waits for them.
        match stoppage_of(counts, false) {
            Some(Stoppage::Paused) => waits.push((WaitCause::Paused, None)),
            Some(Stoppage::Failing) if at.is_gateway() => waits.push((WaitCause::Failing, None)),
            _ => {}
        }
        for (cause, tally) in waits {
            let (symptom, since) = if cause == WaitCause::Failing { counts.trouble.unzip() } else { (None, None) };
            let group = by_cause.entry((&at.processor, cause, symptom)).or_insert_with(|| Group {
                processor: &at.processor,
                cause,
                symptom,
                members: Vec::new(),
                may_share_messages: false,
                failing_since: None,
                severity: Severity::Degraded,
                refusal_run: None,
            });
            let recipients = tally.map_or(0, Tally::recipients);
            match group.members.last_mut().filter(|(last, _)| *last == at) {
                Some((_, known)) => *known += recipients,
                None => group.members.push((at, recipients)),
            }
            group.may_share_messages |= tally.is_some_and(Tally::may_share_messages);
            group.failing_since = earliest(group.failing_since, since);
        }
    }
    let weighed = by_cause.into_values().map(|group| {
        let blockage = blockages.get(group.processor).copied().unwrap_or_default();
        weigh(group, blockage)
    });
    let mut groups: Vec<Group<'a>> = weighed.flat_map(split_if_few).collect();
    groups.sort_by_cached_key(Group::rank);
    groups
}

fn stoppage_of(counts: &DestinationCounts, is_metered: bool) -> Option<Stoppage> {
    if counts.is_paused {
        Some(Stoppage::Paused)
    } else if counts.trouble.is_some() {
        Some(Stoppage::Failing)
    } else {
        is_metered.then_some(Stoppage::Rate)
    }
}

fn weigh<'a>(mut group: Group<'a>, blockage: Blockage<'a>) -> Group<'a> {
    let is_gateway = group.members.iter().all(|(at, _)| at.is_gateway());
    let is_failing = group.cause == WaitCause::Failing;
    let explains = |refusal_run: &&RefusalRun| match group.cause {
        WaitCause::Failing => is_gateway,
        WaitCause::Deferred => refusal_run.is_deferral,
        WaitCause::Kept => !refusal_run.is_deferral,
        WaitCause::Held | WaitCause::Local | WaitCause::Paused | WaitCause::Rate | WaitCause::MessageRefused => false,
    };
    group.refusal_run = blockage.refusal_run.filter(explains);
    if group.refusal_run.is_some() || (is_failing && blockage.is_failing) {
        group.severity = Severity::Stuck;
    }
    let fullest_first = |(at, recipients): &(&'a Destination, u64)| (Reverse(*recipients), *at);
    if group.members.len() > FEW_DOMAINS {
        group.members.select_nth_unstable_by_key(FEW_DOMAINS, fullest_first);
    }
    let few = group.members.len().min(FEW_DOMAINS);
    group.members[..few].sort_unstable_by_key(fullest_first);
    group
}

fn split_if_few(group: Group<'_>) -> Vec<Group<'_>> {
    let is_shared_cause = matches!(group.cause, WaitCause::Failing | WaitCause::Rate) || group.refusal_run.is_some();
    if is_shared_cause || group.is_every_domain() || group.members.len() > FEW_DOMAINS {
        return vec![group];
    }
    group.members.iter().map(|member| Group { members: vec![*member], ..group.clone() }).collect()
}
