//! What a failed request means for the mail, and what evidence it is about the destination.

use std::time::Duration;

use super::api::{Failure, Purpose};
use crate::mail::Reply;
use crate::outbound::trouble::{BREATH, Setback, Trouble};
use crate::retry::{Disposition, Evidence, Meaning, Refusal, Signature, SmtpStep, Stage, Symptom, Verdict, Vocabulary};

const TOO_LARGE: u16 = 413;

/// `has_one_mailbox`: all mail goes from the same one, so what is said of it holds for all.
pub fn judge(failure: &Failure, vocabulary: &Vocabulary, has_one_mailbox: bool) -> (Verdict, Evidence) {
    let mut unknown_reply = None;
    let ((disposition, evidence), text, not_before) = match failure {
        Failure::Refused { purpose, reply, retry_after } => {
            let words = vocabulary.look_up(reply);
            let ruling = table(*purpose, reply, *retry_after, words, has_one_mailbox);
            if ruling.0 == Disposition::Rejected && words.is_none() && reply.code != TOO_LARGE {
                unknown_reply = Some(Signature::of(SmtpStep::Dot, reply));
            }
            let text = format!("HTTP {reply}{}", addition(*purpose, reply.code, &ruling.1));
            (ruling, text, *retry_after)
        }
        Failure::Throttled { reply, wait } => {
            ((Disposition::Untried, Evidence::Nothing), format!("HTTP {reply}"), Some(*wait))
        }
        Failure::Unanswered(setback) => {
            ((Disposition::Deferred, refusal(Symptom::HangingUp)), setback.text.clone(), None)
        }
        Failure::Unasked(Setback { trouble: Trouble::Interrupted, .. }) => {
            return (Verdict::new(Disposition::Untried, None), Evidence::Nothing);
        }
        Failure::Unasked(Setback { trouble, text }) => {
            (unasked(trouble), text.clone(), (*trouble == Trouble::Unreadable).then_some(BREATH))
        }
    };
    let is_evidence = matches!(evidence, Evidence::Fault(_) | Evidence::Refusal(_));
    (Verdict { not_before, is_evidence, unknown_reply, ..Verdict::new(disposition, Some(text)) }, evidence)
}

fn refusal(symptom: Symptom) -> Evidence {
    Evidence::Refusal(Refusal { stage: Stage::Message, symptom })
}

fn unasked(trouble: &Trouble) -> (Disposition, Evidence) {
    match trouble {
        Trouble::Interrupted | Trouble::Unreadable => (Disposition::Untried, Evidence::Nothing),
        Trouble::Poisoned => (Disposition::Deferred, Evidence::Nothing),
        Trouble::Impossible => (Disposition::Rejected, Evidence::Nothing),
        Trouble::Misconfigured(symptom) => (Disposition::Deferred, Evidence::Fault(*symptom)),
        Trouble::Refused(_) | Trouble::TimedOut | Trouble::Broken => {
            (Disposition::Deferred, Evidence::Fault(Symptom::Unreachable))
        }
    }
}

/// The first row that matches decides. When in doubt, defer.
#[rustfmt::skip]
fn table(purpose: Purpose, reply: &Reply, retry_after: Option<Duration>, words: Option<Meaning>, has_one_mailbox: bool) -> (Disposition, Evidence) {
    use {Disposition::*, Symptom::*};

    let account = |symptom: Symptom| (Deferred, refusal(symptom));
    let answer = Evidence::Answers(Stage::Message);
    let is_first_step = purpose.begins_a_message();
    let symptom = if let Some(Meaning::Account(symptom)) = words { symptom } else { Throttled };
    match (reply.code, words) {
        _ if retry_after.is_some() && has_one_mailbox    => (Deferred, Evidence::Fault(symptom)),
        // Each mailbox has limits of its own.
        _ if retry_after.is_some()                       => (Deferred, Evidence::Nothing),
        (_, Some(Meaning::Account(symptom)))             => account(symptom),
        (_, Some(Meaning::Defer))                        => (Deferred, answer),
        (_, Some(Meaning::Reject)) | (TOO_LARGE, _)      => (Rejected, answer),
        (429, _)                                         => account(Throttled),
        (401 | 403, _) if purpose == Purpose::Upload     => (Deferred, answer),
        (401, _)                                         => (Deferred, Evidence::Fault(TokenRefused)),
        // This pauses only mail that is like it, since small mail, or another mailbox's, may need nothing more.
        (403, _)                                         => account(NoPermission),
        (404, _) if is_first_step && has_one_mailbox     => (Deferred, Evidence::Fault(NoMailbox)),
        (400 | 404, _) if is_first_step                  => (Rejected, answer),
        (400, _) if purpose != Purpose::Upload           => (Rejected, answer),
        _                                                => (Deferred, answer),
    }
}

/// What Graph's own words leave out.
fn addition(purpose: Purpose, code: u16, evidence: &Evidence) -> &'static str {
    match evidence {
        Evidence::Refusal(Refusal { symptom: Symptom::NoPermission, .. }) => match purpose.sends() {
            true => " (it needs the permission Mail.Send for this mailbox)",
            false => " (mail over 3 MB needs the permission Mail.ReadWrite for this mailbox)",
        },
        _ if purpose.sends() && code == 504 => " (it was possibly delivered)",
        _ => "",
    }
}
