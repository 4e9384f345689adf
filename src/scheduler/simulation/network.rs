//! A transport that plays the next hops.
//!
//! A recipient's local part says how it is treated: `grey`, `full`, `unknown`, `poison`, `second`
//! (deferred by the first host and taken by the next), or else well.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::clock::{Clock, Moment, Timestamp};
use crate::mail::Reply;
use crate::outbound::{Attempt, Receipts, Transport};
use crate::repository::{Delivery, RateUse, Repository};
use crate::retry::{AccountRefusal, Evidence, ReplySignature, SmtpStep, Stage, Symptom, Verdict, VerdictKind};

/// The failure timer that `State::pauses` expects.
pub const TIMER: &str = "[retry.failure_timer]\ninitial = '2m'\nmax = '32m'\n";

pub struct Network {
    pub clock: Clock,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub repository: Option<Arc<Repository>>,
    pub down_until: HashMap<String, Instant>,
    /// By domain: what `TIMER` promises, worked out apart from the scheduler.
    pub pauses: HashMap<String, Pause>,
    pub attempts_in_a_pause: Vec<String>,
    pub failures_in_flight: usize,
    pub tries: HashMap<String, Vec<Instant>>,
    pub deliveries: HashMap<String, Vec<Instant>>,
    /// The recipient of each failure that a delivered report tells of.
    pub reported: Vec<String>,
    /// When each message reached a gateway.
    pub gateway_messages: Vec<Timestamp>,
    /// Mail is refused so if its sender or first recipient has this in it. The first match counts.
    pub refusals: Vec<(&'static str, SmtpStep, Words)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Words {
    Known,
    Unknown,
}

#[derive(Clone, Copy)]
pub struct Pause {
    began: Instant,
    length: Duration,
    pub until: Timestamp,
}

impl Network {
    pub fn new() -> Self {
        Self { clock: Clock::simulated(Timestamp::from_millis(1_800_000_000_000)), state: Mutex::default() }
    }

    fn refusal_of(&self, sender: &str, recipient: &str) -> Option<(Verdict, Evidence)> {
        let state = self.state.lock();
        let (part, step, words) =
            *state.refusals.iter().find(|(part, ..)| sender.contains(part) || recipient.contains(part))?;
        let stage = match step {
            SmtpStep::Mail => Stage::Sender,
            SmtpStep::Rcpt => Stage::Recipient,
            SmtpStep::Data | SmtpStep::Dot => Stage::Message,
        };
        if words == Words::Known {
            return Some((
                said(VerdictKind::Deferred),
                Evidence::Refusal(AccountRefusal { stage, symptom: Symptom::QuotaUsed }),
            ));
        }
        let reply = Reply { code: 554, lines: vec![format!("5.7.{} no", part.len())] };
        let unknown_reply = Some(ReplySignature::of(step, &reply));
        Some((Verdict { unknown_reply, ..said(VerdictKind::Rejected) }, Evidence::Answers(stage)))
    }

    async fn read_report(&self, delivery: &Delivery) {
        let repository = self.state.lock().repository.clone().unwrap();
        let (_, mut content) = repository.open_body(&delivery.body).await.unwrap();
        let text = String::from_utf8(content.next().await.unwrap().unwrap().into()).unwrap();
        let named = text.lines().filter_map(|line| line.strip_prefix("Final-Recipient: rfc822; "));
        self.state.lock().reported.extend(named.map(str::to_owned));
    }
}

#[async_trait::async_trait]
impl Transport for Network {
    async fn send(&self, delivery: &Delivery, receipts: &dyn Receipts) -> Attempt {
        let domain = &*delivery.destination.domain;
        let started = Instant::now();
        let addresses: Vec<&str> = delivery.recipients.iter().map(|row| row.recipient.address.as_str()).collect();
        assert!(!addresses[0].starts_with("poison"), "this message is meant to panic");
        let mut attempt = self.state.lock().begin(domain, &addresses, self.clock.moment());
        if let Some((verdict, evidence)) = self.refusal_of(delivery.message.envelope.sender_text(), addresses[0]) {
            sleep(Duration::from_millis(50)).await;
            return Attempt::uniform(addresses.len(), verdict, evidence);
        }
        sleep(if domain == "slow.test" { Duration::from_mins(9) } else { Duration::from_millis(200) }).await;

        let is_for_second_host = |address: &&str| address.starts_with("second");
        if attempt.evidence == Evidence::Works && addresses.iter().any(is_for_second_host) {
            let verdicts = attempt.verdicts.iter().cloned().enumerate();
            receipts.delivered(verdicts.filter(|(_, one)| one.kind == VerdictKind::Delivered).collect()).await;
            sleep(Duration::from_millis(200)).await;
            for (verdict, _) in attempt.verdicts.iter_mut().zip(&addresses).filter(|(_, to)| is_for_second_host(to)) {
                *verdict = Verdict { earlier: vec![verdict.clone()], ..said(VerdictKind::Delivered) };
            }
        }
        if delivery.message.envelope.sender.is_none() && attempt.verdicts[0].kind == VerdictKind::Delivered {
            self.read_report(delivery).await;
        }
        self.state.lock().end(domain, &addresses, &attempt, started, self.clock.moment());
        attempt
    }
}

fn said(kind: VerdictKind) -> Verdict {
    Verdict::new(kind, Some(format!("{kind:?}")))
}

fn has_deferral(attempt: &Attempt) -> bool {
    let is_deferred = |verdict: &Verdict| verdict.kind == VerdictKind::Deferred || !verdict.earlier.is_empty();
    attempt.verdicts.iter().any(is_deferred)
}

impl State {
    fn begin(&mut self, domain: &str, addresses: &[&str], now: Moment) -> Attempt {
        if self.pauses.get(domain).is_some_and(|pause| pause.began < now.steady && now.wall < pause.until) {
            self.attempts_in_a_pause.push(addresses.join(" "));
        }
        for address in addresses {
            self.tries.entry(address.to_string()).or_default().push(now.steady);
        }
        let attempt = if self.down_until.get(domain).is_some_and(|until| now.steady < *until) {
            let verdict =
                Verdict { is_evidence: true, ..Verdict::new(VerdictKind::Deferred, Some("unreachable".into())) };
            Attempt::uniform(addresses.len(), verdict, Evidence::Fault(Symptom::Unreachable))
        } else {
            self.gateway_messages.extend(domain.is_empty().then_some(now.wall));
            Attempt {
                verdicts: addresses.iter().map(|address| said(self.treat(address, now.steady))).collect(),
                evidence: Evidence::Works,
                error: String::new(),
                rate_use: RateUse::Message { recipients: addresses.len() as u32 },
                connection: None,
                overlaps: false,
            }
        };
        self.failures_in_flight += usize::from(has_deferral(&attempt));
        attempt
    }

    fn treat(&self, address: &str, now: Instant) -> VerdictKind {
        match address.split('-').next() {
            Some("grey") if now - self.tries[address][0] < Duration::from_mins(20) => VerdictKind::Deferred,
            Some("full" | "second") => VerdictKind::Deferred,
            Some("unknown") => VerdictKind::Rejected,
            _ => VerdictKind::Delivered,
        }
    }

    fn end(&mut self, domain: &str, addresses: &[&str], attempt: &Attempt, started: Instant, now: Moment) {
        self.failures_in_flight -= usize::from(has_deferral(attempt));
        for (address, verdict) in addresses.iter().zip(&attempt.verdicts) {
            if verdict.kind == VerdictKind::Delivered {
                self.deliveries.entry(address.to_string()).or_default().push(now.steady);
            }
        }
        match self.pauses.get(domain) {
            _ if attempt.evidence == Evidence::Works => drop(self.pauses.remove(domain)),
            Some(pause) if started <= pause.began => {}
            pause => {
                let length =
                    pause.map_or(Duration::from_mins(2), |last| (last.length * 2).min(Duration::from_mins(32)));
                self.pauses.insert(domain.into(), Pause { began: now.steady, length, until: now.wall + length });
            }
        }
    }
}
