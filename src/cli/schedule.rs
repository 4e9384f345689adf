//! `schedule`.

use std::time::Duration;

use serde_json::json;

use super::output::{Colour, Output, remark};
use super::{args, usage};
use crate::config::{Loader, Secrets, schedule_from_argument};
use crate::format::exact;
use crate::retry::{Jitter, MaxRetries, Policy, Schedule};

/// A schedule may have billions of retries, so a table, or the JSON of an unlimited schedule, stops here.
const MAX_ROWS: usize = 100;
/// The same bound for the JSON of a finite schedule, which a program reads and so may be longer.
const MAX_DELAYS: usize = 10_000;

pub fn run(loader: &Loader, args: &args::ScheduleArgs) -> anyhow::Result<()> {
    let mut output = Output::new();
    let mut warnings = Vec::new();
    let mut schedules: Vec<(Schedule, Option<Policy>)> = Vec::new();
    if let Some(text) = &args.delay_time {
        schedules.push((schedule_from_argument(text, args.max_retries, &mut warnings)?, None));
    } else {
        let config = loader.load(Secrets::Skip)?;
        let chosen = match &args.processor {
            Some(name) => vec![config.smtp_named(name)?],
            None if args.format.json => vec![&config.outbound],
            None => config.smtp.values().collect(),
        };
        for policy in chosen.into_iter().map(|smtp| &smtp.policy) {
            let schedule = args
                .max_retries
                .map_or(Ok(policy.schedule.clone()), |max| policy.schedule.with_max(max, &mut warnings));
            schedules
                .push((schedule.map_err(|problem| usage(format!("bad schedule: {problem}")))?, Some(policy.clone())));
        }
    }
    warnings.iter().for_each(|warning| remark(&format!("warning: {warning}")));
    for (index, (schedule, policy)) in schedules.iter().enumerate() {
        if args.format.json {
            print_json(&mut output, schedule)?;
            continue;
        }
        if index > 0 {
            output.line("")?;
        }
        print_table(&mut output, schedule, policy.as_ref())?;
    }
    Ok(output.flush()?)
}

fn print_json(output: &mut Output, schedule: &Schedule) -> std::io::Result<()> {
    let most = if schedule.max_retries == MaxRetries::Unlimited { MAX_ROWS } else { MAX_DELAYS };
    let delays: Vec<u128> =
        (1..).map_while(|retry| schedule.delay(retry)).take(most).map(|delay| delay.as_millis()).collect();
    let mut object = json!({ "delays_ms": delays });
    if schedule.delay(most as u64 + 1).is_some() {
        object["truncated"] = true.into();
    }
    output.json(&object)
}

fn print_table(output: &mut Output, schedule: &Schedule, policy: Option<&Policy>) -> std::io::Result<()> {
    let title = policy.map_or_else(|| schedule.to_string(), |policy| format!("{}: {schedule}", policy.name));
    output.coloured(Colour::Bold, &title)?;
    let expiry = policy.and_then(|policy| policy.expire_after);
    let is_in_time = |retry: &u64| schedule.sum(0, *retry) < expiry.unwrap_or(Duration::MAX);
    let row = |retry: u64| Some(vec![retry.to_string(), exact(schedule.delay(retry)?), exact(schedule.sum(0, retry))]);
    let mut rows: Vec<Vec<String>> = (1..).take_while(is_in_time).map_while(row).take(MAX_ROWS + 1).collect();
    let last = if let MaxRetries::Count(max) = schedule.max_retries { Some(max).filter(is_in_time) } else { None };
    let ends_with_last_retry = last == Some(rows.len() as u64);
    if rows.len() > MAX_ROWS && !ends_with_last_retry {
        rows[MAX_ROWS] = vec!["...".into(); 3];
        rows.extend(last.and_then(row));
    }
    if !rows.is_empty() {
        output.table(&[("RETRY", 0), ("DELAY", 0), ("SINCE RECEIPT", 0)], &rows)?;
    }
    let error_processor =
        policy.map_or("the error processor".into(), |policy| format!("the processor \"{}\"", policy.error_processor));
    match (last, expiry) {
        (Some(max), _) => output.line(&format!(
            "The first attempt is at once. If attempt {} fails, the mail goes to {error_processor}.",
            u128::from(max) + 1
        ))?,
        (None, Some(age)) => output.line(&format!(
            "The first attempt is at once. After {} the mail expires, and goes to {error_processor}.",
            exact(age)
        ))?,
        (None, None) => output.line("The first attempt is at once. Only expire_after ends the retries.")?,
    }
    match policy.map(|policy| policy.jitter).filter(|jitter| *jitter != Jitter::NONE) {
        Some(jitter) => output.line(&format!("Jitter moves each delay by up to {jitter} either way.")),
        None => Ok(()),
    }
}
