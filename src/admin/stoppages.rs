//! The problems of a whole processor that no group of waiting mail tells of.

use std::collections::BTreeMap;

use super::health::{Blockage, Group, Severity};
use super::problems::Problem;
use crate::clock::Timestamp;
use crate::repository::{self, NodeStatus, ProcessorState, QueueCounts, Repository};
use crate::retry::{Destination, Name};

/// Silences and refusals that no group of waiting mail tells of.
pub fn silences_and_refusals(
    queue_counts: &QueueCounts,
    blockages: &BTreeMap<&Name, Blockage<'_>>,
    groups: &[Group<'_>],
    node_status: &NodeStatus,
    now: Timestamp,
) -> Vec<Problem> {
    let mut problems = Vec::new();
    for facts in &queue_counts.processors {
        let blockage = blockages.get(&facts.name).copied().unwrap_or_default();
        let is_told = groups.iter().any(|group| *group.processor == facts.name && group.refusal_run.is_some());
        let refusal_run = if is_told { None } else { blockage.refusal_run };
        problems.extend(
            refusal_run.map(|refusal_run| Problem::of_refusal_run(&facts.name, facts.gateway.as_deref(), refusal_run)),
        );
        let Some(silence) = node_status.silences.iter().find(|silence| silence.processor == facts.name) else {
            continue;
        };
        let at = Destination { processor: facts.name.clone(), domain: silence.domain.clone() };
        if !(at.is_gateway() && blockage.is_failing) {
            let severity = if blockage.is_silent { Severity::Stuck } else { Severity::Degraded };
            problems.push(Problem::of_silence(silence, &at, &queue_counts.label(&at), severity, now));
        }
    }
    problems
}

/// Mail that has been due for a minute, at each processor that has finished nothing meanwhile and is not `explained`.
/// This goes by the repository alone, so it also finds a scheduler that has stopped.
pub async fn standstills(
    repository: &Repository,
    queue_counts: &QueueCounts,
    explained: &[Problem],
    last_error: Option<&str>,
) -> repository::Result<Vec<Problem>> {
    let now = repository.clock().now();
    let a_minute_ago = now - ProcessorState::STANDSTILL;
    let mut problems = Vec::new();
    for (name, state) in &queue_counts.processor_states {
        let idle_since = state.progress_at.max(state.rate_until.unwrap_or_default());
        let whole = Destination { processor: name.clone(), domain: Name::default() };
        let is_paused = queue_counts.destinations.get(&whole).is_some_and(|counts| counts.is_paused);
        let explains =
            |problem: &Problem| problem.severity == Severity::Stuck && problem.processor.as_deref() == Some(name);
        if idle_since > a_minute_ago || is_paused || explained.iter().any(explains) {
            continue;
        }
        if let Some(due_at) = repository.due_by(name, a_minute_ago).await? {
            problems.push(Problem::of_standstill(name, due_at.max(idle_since), last_error, now));
        }
    }
    problems.sort_by(|a, b| a.processor.cmp(&b.processor));
    Ok(problems)
}
