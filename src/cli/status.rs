//! `status`, for a person or as a Nagios check.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::Url;

use super::output::{Colour, Output};
use super::{args, served, usage};
use crate::admin::{Severity, Status};
use crate::clock::{Clock, Timestamp};
use crate::config::Loader;
use crate::format::{counted, roughly};
use crate::repository::Activity;
use crate::web;

/// Nagios gives a check ten seconds or more.
const TIMEOUT: Duration = Duration::from_secs(8);
/// The exit status by which a Nagios check says that it could not find out.
const UNKNOWN: u8 = 3;

pub async fn run(loader: &Loader, args: &args::StatusArgs) -> anyhow::Result<ExitCode> {
    let status = match &args.url {
        Some(url) => fetch(url).await,
        None => async { Ok(served::open(loader).await?.status().await?) }.await,
    };
    let mut output = Output::new();
    let now = Clock::default().now();
    let code = if args.check {
        let (code, line) = check(&status, now);
        output.line(&line)?;
        code
    } else if args.ready {
        let status = status?;
        output.line(&status.summary)?;
        u8::from(status.health == Severity::Down)
    } else if args.format.json {
        output.json(&status?)?;
        0
    } else {
        tell(&mut output, &status?, now)?;
        0
    };
    output.flush()?;
    Ok(code.into())
}

async fn fetch(text: &str) -> anyhow::Result<Status> {
    let base = text.trim().trim_end_matches('/').trim_end_matches("/api/v1/status");
    let url = Url::parse(&format!("{base}/api/v1/status")).ok().filter(|url| url.scheme().starts_with("http"));
    let url = url.ok_or_else(|| usage("write the relay's URL, such as http://127.0.0.1:8025"))?;
    let mut request = web::client_for(&url, TIMEOUT).await?.get(url.clone());
    if let Ok(token) = std::env::var("RESPOOL_TOKEN") {
        request = request.bearer_auth(token.trim());
    }
    let place = format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    let response = request.send().await.map_err(reqwest::Error::without_url);
    let response = response.with_context(|| format!("no relay answers at {place}"))?;
    let code = response.status();
    ensure!(code != 401, "{place} wants a token; put its read_token in RESPOOL_TOKEN");
    ensure!(code.is_success(), "{place} answers HTTP {code}");
    let body = web::read_body(response, 1 << 20).await?;
    serde_json::from_slice(&body)
        .ok()
        .with_context(|| format!("{place} does not answer as this version of respool does"))
}

/// The exit status and the line of output of a Nagios check.
fn check(status: &anyhow::Result<Status>, now: Timestamp) -> (u8, String) {
    // Nagios reads all after a `|` as performance data, so the text must have none.
    let plain = |text: String| text.replace('|', "/");
    let status = match status {
        Ok(status) => status,
        Err(error) => return (UNKNOWN, plain(format!("RESPOOL UNKNOWN - {error:#}"))),
    };
    let (code, word) = match status.health {
        Severity::Ok => (0, "OK"),
        Severity::Degraded => (1, "WARNING"),
        Severity::Stuck | Severity::Down => (2, "CRITICAL"),
    };
    let worst = status.problems.first().map(|problem| format!(" {}", problem.text)).unwrap_or_default();
    let age = status.oldest_received_at.map_or(0, |at| now.since(at).as_secs());
    let problems = status.problems.len() as u64 + status.problems_left_out;
    let Status { queued, dead_letters, summary, .. } = status;
    let figures =
        format!("queued={queued};;;0 dead_letters={dead_letters};;;0 oldest={age}s;;;0 problems={problems};;;0");
    (code, format!("{} | {figures}", plain(format!("RESPOOL {word} - {}: {summary}{worst}", status.health.as_str()))))
}

fn tell(output: &mut Output, status: &Status, now: Timestamp) -> std::io::Result<()> {
    let colour = |severity: Severity| match severity {
        Severity::Ok => Colour::Green,
        Severity::Degraded => Colour::Yellow,
        Severity::Stuck | Severity::Down => Colour::Red,
    };
    output.coloured(colour(status.health), &status.summary)?;
    let oldest = status.oldest_received_at.map(|at| format!(", the oldest for {}", roughly(now.since(at))));
    let queued = counted(status.queued, "recipient");
    output.line(&format!("Queued: {queued}{}. Dead letters: {}.", oldest.unwrap_or_default(), status.dead_letters))?;
    if let Some(waiting @ 1..) = status.sendmail_waiting {
        output.line(&format!("In the sendmail folder: {}.", counted(waiting, "message")))?;
    }
    let Activity { delivered, deferred, failed, reports } = status.last_hour;
    let reports = if reports > 0 { format!(" {} sent.", counted(reports, "report")) } else { String::new() };
    output.line(&format!("In the last hour: {delivered} delivered, {deferred} deferred, {failed} failed.{reports}"))?;
    if status.relays > 1 {
        output.line(&format!("{} are running.", counted(status.relays, "relay")))?;
    }
    for problem in &status.problems {
        output.line("")?;
        output.coloured(colour(problem.severity.max(Severity::Degraded)), &problem.text)?;
        output.line(&format!("  {}", problem.advice))?;
    }
    if status.problems_left_out > 0 {
        output.line("")?;
        let more = counted(status.problems_left_out, "lesser problem");
        output.line(&format!("Left out: {more}. `respool destination list` has every destination."))?;
    }
    Ok(())
}
