//! Pausing, resuming and retrying whole destinations.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::{Admin, Error, Result};
use crate::clock::Timestamp;
use crate::mail::dns_name;
use crate::repository::{
    DestinationChange, DestinationCounts, DestinationPattern, ProcessorFacts, ProcessorState, ViewRow,
};
use crate::retry::{Destination, Name};

/// Which destinations to list, beside those with mail, a fault or a pause.
pub struct DestinationList {
    pub has_idle_gateways: bool,
    /// Words that must each be in its name or its processor's.
    pub search: String,
}

/// A row of `destinations`, with what the page shows beside it.
#[derive(serde::Serialize)]
pub struct DestinationRow {
    #[serde(flatten)]
    pub row: ViewRow,
    pub next_try_at: Option<Timestamp>,
    /// False for a gateway that has never been contacted.
    pub is_tried: bool,
}

impl Admin {
    /// Up to `limit` rows from `start` on, and how many there are. Those in trouble come first, then the fullest.
    pub async fn destination_page(
        &self,
        wanted: &DestinationList,
        start: usize,
        limit: usize,
    ) -> Result<(Vec<DestinationRow>, usize)> {
        let mut queue_counts = self.repository.queue_counts().await?;
        for smtp in self.config.smtp.values().filter(|smtp| wanted.has_idle_gateways && !smtp.gateways.is_empty()) {
            queue_counts
                .destinations
                .entry(Destination { processor: smtp.name().clone(), domain: Name::default() })
                .or_default();
        }
        let mut all: Vec<(&Destination, &DestinationCounts)> = queue_counts.destinations.iter().collect();
        for word in wanted.search.to_lowercase().split_whitespace() {
            all.retain(|(at, _)| at.processor.to_lowercase().contains(word) || queue_counts.label(at).contains(word));
        }
        let rank = |(at, counts): &(&Destination, &DestinationCounts)| {
            let is_failing = queue_counts.fault(at, counts).is_some() && !counts.is_paused;
            (Reverse((is_failing, counts.is_paused, counts.queued())), (*at).clone())
        };
        all.sort_by_cached_key(rank);
        let mut rows = Vec::new();
        for (at, _) in all.iter().skip(start).take(limit) {
            let row = self.repository.destination(&queue_counts, at).await?;
            let was_tried = |state: &ProcessorState| state.is_tried;
            let is_tried = !at.is_gateway() || queue_counts.processor_states.get(&at.processor).is_some_and(was_tried);
            rows.push(DestinationRow { next_try_at: self.next_try_at(at, &row).await?, is_tried, row });
        }
        Ok((rows, all.len()))
    }

    /// A probe needs mail that is due, so it may come later than the timer's end. `None` if no mail waits.
    pub async fn next_try_at(&self, at: &Destination, row: &ViewRow) -> Result<Option<Timestamp>> {
        let Some(timer_ends_at) = row.time("next_probe_at") else { return Ok(None) };
        let next_due = self.repository.next_due(at).await?;
        Ok(next_due.filter(|due| *due < Timestamp::MAX).map(|due| due.max(timer_ends_at)))
    }

    /// Each name is a destination, one of its hosts, or a processor, and takes `*`. Gives the
    /// destinations that were meant, as `processor (destination)`.
    pub async fn change_destinations(
        &self,
        change: DestinationChange,
        names: &[String],
        processor: Option<&str>,
        is_dry_run: bool,
    ) -> Result<Vec<String>> {
        let mut processors = self.repository.processors().await?;
        if let Some(name) = processor {
            processors.retain(|facts| facts.name.eq_ignore_ascii_case(name));
            if processors.is_empty() {
                return Err(Error::NotFound(format!("no processor is called {name:?}; see `respool check`")));
            }
        }
        // A domain can be paused before it has any mail.
        let new_domains = if change == DestinationChange::Pause { names } else { &[] };
        let known = self.known_destinations(&processors, new_domains).await?;

        let mut chosen = BTreeMap::new();
        for name in names {
            let pattern = DestinationPattern::new(name);
            let meant: Vec<_> = processors.iter().flat_map(|facts| meant_by(&pattern, facts, change, &known)).collect();
            if meant.is_empty() && name != "*" {
                return Err(Error::NotFound(format!(
                    "no destination or processor is called {name:?}; see `respool destination list`"
                )));
            }
            chosen.extend(meant);
        }
        if change == DestinationChange::Resume {
            self.refuse_partial_resume(&chosen).await?;
        }
        if !is_dry_run {
            self.repository.change_destinations(change, chosen.keys().cloned().collect()).await?;
            if change == DestinationChange::Pause {
                self.wait_for_recall().await?;
            }
        }
        Ok(chosen.iter().map(|(at, label)| format!("{} ({label})", at.processor)).collect())
    }

    /// Resuming one domain would do nothing while its whole processor is paused.
    async fn refuse_partial_resume(&self, chosen: &BTreeMap<Destination, String>) -> Result<()> {
        let wholes: BTreeSet<Destination> = chosen.keys().map(Destination::whole_processor).collect();
        for whole in wholes.iter().filter(|whole| !chosen.contains_key(whole)) {
            if self.repository.state_of(whole).await?.is_paused {
                let name = &whole.processor;
                return Err(Error::Usage(format!(
                    "the processor {name} is paused as a whole; run `respool destination resume {name}`"
                )));
            }
        }
        Ok(())
    }

    /// Those with mail or a fault, each gateway, and each of `names` that is a domain; all with their labels.
    async fn known_destinations(
        &self,
        processors: &[ProcessorFacts],
        names: &[String],
    ) -> Result<BTreeMap<Destination, String>> {
        let listed = self.repository.destinations().await?;
        let mut known: BTreeMap<Destination, String> =
            listed.into_iter().map(|(at, row)| (at, row.text("destination").to_owned())).collect();
        let domains: Vec<String> =
            names.iter().filter(|name| name.contains('.')).filter_map(|name| dns_name(name)).collect();
        for facts in processors {
            let at = |domain: &str| Destination { processor: facts.name.clone(), domain: Name::from(domain) };
            match &facts.gateway {
                Some(gateway) => known.extend([(at(""), gateway.clone())]),
                None => known.extend(domains.iter().map(|domain| (at(domain), domain.clone()))),
            }
        }
        Ok(known)
    }
}

/// Those of one processor's destinations that `pattern` means, with their labels.
fn meant_by(
    pattern: &DestinationPattern,
    facts: &ProcessorFacts,
    change: DestinationChange,
    known: &BTreeMap<Destination, String>,
) -> BTreeMap<Destination, String> {
    let mut own = known.clone();
    own.retain(|at, _| at.processor == facts.name);
    if !pattern.matches_processor(facts) {
        own.retain(|at, _| pattern.matches_domain(&at.domain));
        return own;
    }
    if facts.gateway.is_some() {
        return own;
    }
    // Under MX delivery, a pause must also hold for the domains that have no mail yet.
    if change == DestinationChange::Pause {
        own.clear();
    }
    let whole = Destination { processor: facts.name.clone(), domain: Name::default() };
    if own.is_empty() || own.contains_key(&whole) {
        own.insert(whole, "every domain".into());
    }
    own
}
