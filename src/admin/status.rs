//! Is mail flowing; if not, why, since when, and what to do.

use std::time::Duration;

use serde::Serialize;

use super::{Admin, Result};
use crate::clock::Timestamp;
use crate::queue::WaitCause;
use crate::repository::{Activity, Selection, StuckGroup, View};
use crate::retry::{Suspicion, Symptom};
use crate::text::{counted, roughly};

const MAX_PROBLEMS: u32 = 20;

#[derive(Clone, Default, Serialize)]
pub struct Status {
    pub flowing: bool,
    pub summary: String,
    pub relays: u64,
    /// These two count recipients.
    pub queued: u64,
    pub dead_letters: u64,
    pub oldest_received_at: Option<Timestamp>,
    pub last_hour: Activity,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Default, Serialize)]
pub struct Problem {
    /// A fault's class, or `paused`, `held`, `rate`, `deferred`, `stopped`, `disk` or `repository`.
    pub cause: String,
    pub processor: Option<String>,
    pub destination: Option<String>,
    pub messages: u64,
    pub since: Option<Timestamp>,
    pub gives_up_at: Option<Timestamp>,
    pub text: String,
    pub advice: String,
    /// Whether it stops more than some particular messages.
    #[serde(skip)]
    pub is_blocking: bool,
}

impl Status {
    /// Reads go on working under a write lock, so they alone would show a healthy relay.
    pub fn note_unwritable(&mut self) {
        (self.flowing, self.summary) = (false, "Mail is not flowing: the repository cannot be written.".into());
        let problem = Problem {
            cause: "repository".into(),
            text: "New mail is refused, and queued mail waits.".into(),
            advice:
                "End any open transaction, as in a sqlite3 shell, and check the disk. The relay's log has the error."
                    .into(),
            is_blocking: true,
            ..Problem::default()
        };
        self.problems.insert(0, problem);
    }
}

impl Admin {
    pub async fn status(&self) -> Result<Status> {
        let mut damage = self.repository.damage_report().await?;
        let mut status = match self.status_of_queue().await {
            Err(super::Error::Repository(crate::repository::Error::Damaged(error))) => {
                damage.error.get_or_insert(error);
                Status { relays: self.repository.relays().await?, ..Status::default() }
            }
            status => status?,
        };
        let Some(error) = damage.error else { return Ok(status) };
        let refusing = if damage.is_crippled { " New mail is refused." } else { "" };
        let messages = damage.set_aside.len() as u64;
        let problem = Problem {
            cause: "damage".into(),
            messages,
            text: format!("The repository is damaged ({error}); {} set aside.{refusing}", counted(messages, "message")),
            advice: "Stop the relay, and run `respool salvage --to NEW.db`.".into(),
            is_blocking: true,
            ..Problem::default()
        };
        status.problems.insert(0, problem);
        Ok(Status { flowing: false, summary: "Mail is stuck: the repository is damaged.".into(), ..status })
    }

    async fn status_of_queue(&self) -> Result<Status> {
        let (repository, now) = (&self.repository, self.repository.clock().now());
        let (relays, free_space) = (repository.relays().await?, repository.disk().await?.free_space);
        let mut problems = Vec::new();
        let mut general = |cause: &str, text: String, advice: &str| {
            problems.push(Problem {
                cause: cause.into(),
                text,
                advice: advice.into(),
                is_blocking: true,
                ..Problem::default()
            })
        };
        if relays == 0 {
            general(
                "stopped",
                format!("No relay is running on {}.", repository.name()),
                "Start one with `respool serve`.",
            );
        }
        if let Some(free) = free_space.filter(|free| *free < self.config.limits.min_free_space) {
            let text = format!(
                "New mail is refused: the disk has {} free, which is below min_free_space.",
                bytesize::ByteSize(free)
            );
            general("disk", text, "Free some space; the relay then takes mail again by itself.");
        }
        problems.extend(repository.stuck_groups(MAX_PROBLEMS).await?.iter().map(|group| explain(group, now)));
        let downgrades = repository.vitals().await?.into_iter().flat_map(|vitals| vitals.downgrades);
        problems.extend(downgrades.filter(|_| relays > 0).map(|downgrade| Problem {
            cause: "tls".into(),
            processor: Some(downgrade.processor.to_string()),
            text: format!("{}: mail goes unencrypted, since {}.", downgrade.processor, downgrade.error),
            advice: "Have that host's TLS mended, or set `tls = \"required\"` to keep such mail waiting.".into(),
            ..Problem::default()
        }));
        problems.sort_by_key(|problem| !problem.is_blocking);

        let mut last_hour = Activity::default();
        for (_, minute) in repository.activity(now - Duration::from_hours(1)).await? {
            last_hour += minute;
        }
        let flowing = !problems.iter().any(|problem| problem.is_blocking);
        let summary = match (flowing, problems.is_empty()) {
            (true, true) => "Mail is flowing.",
            (true, false) => "Mail is flowing, but some of it waits.",
            (false, _) if relays == 0 => "Mail is not flowing: the relay is not running.",
            (false, _) => "Mail is stuck.",
        };
        Ok(Status {
            flowing,
            summary: summary.into(),
            relays,
            queued: repository.count(View::Queue, &Selection::default()).await?,
            dead_letters: repository.count(View::Dead, &Selection::default()).await?,
            oldest_received_at: repository.oldest().await?,
            last_hour,
            problems,
        })
    }
}

fn explain(group: &StuckGroup, now: Timestamp) -> Problem {
    let StuckGroup { label: destination, example, .. } = group;
    let processor = &*group.destination.processor;
    let since = group.failing_since.filter(|_| group.cause == WaitCause::Failing);
    // Under MX delivery a destination is a domain, which a probe has to be told.
    let is_gateway = group.destination.is_gateway();
    let probe = if is_gateway {
        format!("`respool probe {processor}`")
    } else {
        format!("`respool probe {processor} --to postmaster@{destination}`")
    };
    let next_try = match group.next_attempt_at.map(|at| at.since(now)) {
        Some(wait) if wait > Duration::from_secs(1) => format!("in {}", roughly(wait)),
        _ => "now".into(),
    };
    let selector = if is_gateway { processor } else { destination };

    let mut cause = group.cause.as_str();
    let (what, advice) = match (group.cause, group.symptom) {
        (WaitCause::Held, _) => {
            (example.clone(), "Send it on with `respool queue release`, or end it with `respool queue fail`.".into())
        }
        (WaitCause::Paused, _) => {
            ("paused by the operator".into(), format!("Run `respool destination resume {selector}`."))
        }
        (WaitCause::Failing, Some(symptom)) => {
            cause = symptom.fault().as_str();
            let (what, check) = match &group.suspicion {
                Some(suspicion) => diagnose_suspicion(symptom, suspicion),
                None => (diagnose(symptom).0.into(), diagnose(symptom).1.into()),
            };
            let lasted = roughly(now.since(since.unwrap_or(now)));
            let error = group.last_error.as_deref().unwrap_or_default();
            (
                format!("{what} for {lasted} ({error})"),
                format!("{check}, then run {probe}. The next try is {next_try}."),
            )
        }
        (WaitCause::MessageRefused | WaitCause::SenderRefused | WaitCause::DomainRefused, _) => {
            cause = WaitCause::Deferred.as_str();
            let advice = format!(
                "Other mail gets through, so ask the hop's operator about this mail. The next try is {next_try}; \
                 `respool queue fail` returns it to its sender instead."
            );
            (example.clone(), advice)
        }
        (WaitCause::Rate, _) => {
            (example.clone(), format!("The next one goes {next_try}. Raise `rate` if the provider allows more."))
        }
        (WaitCause::Deferred | WaitCause::Failing, _) => (
            example.clone(),
            format!("The next try is {next_try}; `respool queue retry --destination {selector}` tries at once."),
        ),
    };
    let waiting =
        format!("{} {}", counted(group.messages, "message"), if group.messages == 1 { "waits" } else { "wait" });
    let giving_up = match group.gives_up_at {
        Some(at) if at > now => format!("; the first gives up on {}", at.in_words(now)),
        Some(_) => "; the first is at the end of its schedule".into(),
        None => String::new(),
    };
    Problem {
        cause: cause.into(),
        processor: Some(processor.into()),
        destination: Some(destination.clone()),
        messages: group.messages,
        since,
        is_blocking: matches!(group.cause, WaitCause::Paused | WaitCause::Failing),
        gives_up_at: group.gives_up_at,
        text: format!("{processor} ({destination}): {what}; {waiting}{giving_up}."),
        advice,
    }
}

/// The same, for a pause that rests on refusals of mail.
fn diagnose_suspicion(symptom: Symptom, suspicion: &Suspicion) -> (String, String) {
    let (what, check) = diagnose(symptom);
    let sender = suspicion.only_sender().filter(|sender| !sender.is_empty());
    let from = sender.map(|sender| format!(" from {sender}")).unwrap_or_default();
    let what = match suspicion.refusals {
        1 => format!("has refused the last message{from}; {what}"),
        count => format!(
            "has refused the last {count} messages{}; {what}",
            sender.map_or(String::new(), |_| format!(", all{from}"))
        ),
    };
    // With a setup that has just worked, the words may well be about that mail alone.
    let check = match symptom {
        Symptom::LoginRequired if suspicion.follows_success => {
            "It took mail just before; ask its operator what it wants"
        }
        _ => check,
    };
    (what, format!("Mail unlike the refused is still tried, and ends the pause if it gets through. {check}"))
}

/// The trouble in plain words, and what to look at.
fn diagnose(symptom: Symptom) -> (&'static str, &'static str) {
    match symptom {
        Symptom::NotInDns => ("not found in DNS", "Check the name and the nameserver"),
        Symptom::Unreachable => ("unreachable", "Check that the host is up and that no firewall blocks the port"),
        Symptom::TurnedAway => ("turning us away", "This usually passes; if not, ask the hop's operator"),
        Symptom::Throttled => ("throttling us", "This usually passes; if not, set a lower `rate`"),
        Symptom::Blocked => ("account blocked", "Ask the provider to let the account send"),
        Symptom::HangingUp => ("hanging up or timing out", "Check the host, and any firewall or proxy on the way"),
        Symptom::Deferring => ("deferring everything", "This usually passes; if not, ask the hop's operator"),
        Symptom::Refusing => {
            ("refusing everything", "Ask the provider, or say what its words mean with a `reply` rule")
        }
        Symptom::QuotaUsed => ("quota used up", "Wait for the provider's quota to renew, or raise it"),
        Symptom::TokenRefused => ("token refused", "Check the oauth2 settings"),
        Symptom::UntrustedCertificate => ("certificate not trusted", "Check the host name, `ca_file` or `fingerprint`"),
        Symptom::OldTls => ("TLS too old", "Have the hop offer TLS 1.2 with ECDHE and AES-GCM, or a later version"),
        Symptom::HostnameRefused => ("host name refused", "Set `hostname` or `helo` to a full name that DNS knows"),
        Symptom::NoMechanism => {
            ("no way to log in", "Check the port, `tls` and `mechanisms`, and whether it wants OAuth2")
        }
        Symptom::NoTls => ("no TLS", "Check `tls` and the port"),
        Symptom::LoginRequired => ("login required", "Set `username` and `password`"),
        Symptom::LoginRefused => ("login refused", "Check the password"),
    }
}
