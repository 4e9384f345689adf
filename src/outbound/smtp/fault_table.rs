//! What a failed step means for the mail, and what it says about the destination.

use std::time::Duration;

use super::failure::{Failure, Step};
use crate::mail::Reply;
use crate::outbound::trouble::Trouble;
use crate::retry::{Disposition, Evidence, Fault, ProviderReply, Symptom, Verdict};

/// How long mail waits after our own repository failed it, so that it does not go round in a loop.
const BREATH: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Ruling {
    pub verdict: Verdict,
    pub evidence: Evidence,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Circumstances {
    pub provider: &'static [ProviderReply],
    pub is_reused: bool,
    /// Other connections to this destination that work.
    pub others_open: usize,
    /// The hop has accepted a recipient in this transaction.
    pub has_recipient: bool,
}

pub fn judge(failure: &Failure, around: Circumstances) -> Ruling {
    let is_crowded = around.others_open > 0 && !around.is_reused;
    let (disposition, evidence) = match table(failure.step, &failure.trouble, around) {
        (_, Evidence::Fault(symptom)) if is_crowded && matches!(symptom.fault(), Fault::Network | Fault::Busy) => {
            (Disposition::Untried, Evidence::Crowded(around.others_open))
        }
        row => row,
    };
    let is_ours = failure.trouble == Trouble::Unreadable;
    // A stale connection or a crowded host is no news about the mail.
    let reply = (disposition != Disposition::Untried || is_ours).then(|| failure.text.clone());
    Ruling { verdict: Verdict { not_before: is_ours.then_some(BREATH), ..Verdict::new(disposition, reply) }, evidence }
}

/// The first row that matches decides. When in doubt, defer.
#[rustfmt::skip]
fn table(step: Step, trouble: &Trouble, around: Circumstances) -> (Disposition, Evidence) {
    use {Disposition::*, Step::*, Symptom::*, Trouble::*};
    let reply = if let Refused(reply) = trouble { Some(reply) } else { None };
    let code = reply.map_or(0, |reply| reply.code);
    let of_account = reply.and_then(|reply| account_symptom(step, reply, around.provider));
    let is_capped = reply.is_some_and(|reply| is_recipient_cap(reply, around.has_recipient));
    let is_stale = around.is_reused && (code == 421 || *trouble == Broken);

    match (step, trouble, code, of_account) {
        (_,     Interrupted | Unreadable, ..)                => (Untried,  Evidence::Nothing),
        (_,     Poisoned,      ..)                           => (Deferred, Evidence::Nothing),
        (_,     Impossible,    ..)                           => (Rejected, Evidence::Works),
        (_,     Misconfigured(symptom), ..)                  => (Deferred, Evidence::Fault(*symptom)),
        (Mail,  ..) if is_stale                              => (Untried,  Evidence::Nothing),
        (_,     _, _, Some(symptom))                         => (Deferred, Evidence::Fault(symptom)),
        (Greeting | Hello, Refused(_), ..)                   => (Deferred, Evidence::Fault(TurnedAway)),
        (Tls | Login | Mail, _, 421, _) if !around.is_reused => (Deferred, Evidence::Fault(TurnedAway)),
        (Tls,   Refused(_), ..)                              => (Deferred, Evidence::Fault(NoTls)),
        (Login, Refused(_), ..)                              => (Deferred, Evidence::Fault(LoginRefused)),
        (Dns,   ..)                                          => (Deferred, Evidence::Fault(NotInDns)),
        (Connect | Greeting | Hello | Tls | Login, ..)       => (Deferred, Evidence::Fault(Unreachable)),
        (_,     TimedOut | Broken, ..) | (_, _, 421, _)      => (Deferred, Evidence::Strike(Unreachable, 3)),
        (Rcpt,  ..) if is_capped && around.has_recipient     => (Untried,  Evidence::Works),
        (Rcpt,  ..) if is_capped                             => (Deferred, Evidence::Works),
        (_,     _, 500..=599, _)                             => (Rejected, Evidence::Works),
        (Rcpt,  ..)                                          => (Deferred, Evidence::Works),
        (Mail | Data | Dot, ..)                              => (Deferred, Evidence::Strike(TurnedAway, 10)),
    }
}

/// RFC 5321 §4.5.3.1.10: old servers say 552 where they mean 452.
fn is_recipient_cap(reply: &Reply, has_recipient: bool) -> bool {
    matches!(reply.code, 452 | 552) && reply.status().map_or(has_recipient, |status| status.ends_with(".5.3"))
}

/// Replies about our account, which would be the same for any message.
fn account_symptom(step: Step, reply: &Reply, provider: &[ProviderReply]) -> Option<Symptom> {
    const LOGIN_REQUIRED: [&str; 7] = [
        "authentication required",
        "authentication is required",
        "login required",
        "must authenticate",
        "client not authenticated",
        "unauthenticated senders not allowed",
        "must issue a starttls",
    ];
    // Not "quota" alone, which more often means that the recipient's mailbox is full.
    const QUOTA_USED: [&str; 6] = [
        "submissionquotaexceeded",
        "daily user sending",
        "daily sending quota",
        "daily message quota",
        "daily smtp relay",
        "maximum credits exceeded",
    ];
    let says_any = |phrases: &[&str]| phrases.iter().any(|phrase| reply.mentions(phrase));
    if let Some(rule) = provider.iter().find(|rule| rule.code == reply.code && reply.mentions(rule.mentions)) {
        Some(rule.symptom)
    } else if says_any(&QUOTA_USED) {
        Some(Symptom::QuotaUsed)
    } else {
        // After the dot, talk of authentication is about the message's SPF or DKIM.
        // Exchange's restrictions (RST) are those of one group or mailbox.
        let is_about_mail = step == Step::Dot || reply.mentions("resolver.rst.");
        let needs_login = matches!(reply.code, 530 | 534 | 535 | 538) || (!is_about_mail && says_any(&LOGIN_REQUIRED));
        needs_login.then_some(if step == Step::Login { Symptom::LoginRefused } else { Symptom::LoginRequired })
    }
}
