//! What a transport finds out, in terms that do not depend on its protocol.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Symptom;
use crate::words::words;

/// What a next hop did with a recipient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disposition {
    Delivered,
    Deferred,
    Rejected,
    /// It goes again, and is not charged an attempt.
    Untried,
}

/// The result of an attempt for one recipient.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub disposition: Disposition,
    /// The remote's own words, or ours if it had none. `None` if there is nothing to tell.
    pub reply: Option<String>,
    /// The host that answered, if one did.
    pub remote: Option<String>,
    /// The version of TLS that it was spoken to in, if any.
    pub tls: Option<&'static str>,
    /// The next try must wait at least this long, whatever the schedule says.
    pub not_before: Option<Duration>,
    /// This failure is the one that the attempt's evidence is about, and not the recipient's own.
    pub is_evidence: bool,
    /// The hop sends success notices itself.
    pub hop_reports: bool,
    /// The deferrals of the hosts that were tried first.
    pub earlier: Vec<Verdict>,
}

impl Verdict {
    pub fn new(disposition: Disposition, reply: Option<String>) -> Self {
        Self {
            disposition,
            reply,
            remote: None,
            tls: None,
            not_before: None,
            is_evidence: false,
            hop_reports: false,
            earlier: Vec::new(),
        }
    }
}

/// What an attempt says about the destination.
#[derive(Clone, Debug, PartialEq)]
pub enum Evidence {
    Nothing,
    /// It took the mail.
    Works,
    /// It got as far as this stage, where it refused the mail for a reason that is plainly the mail's.
    Answers(Stage),
    /// It takes no more connections than this many, which are open and working.
    Crowded(usize),
    /// It failed before it was offered any mail, so the fault is its own.
    Fault(Symptom),
    /// It may be about this mail, or about all.
    Refusal(Refusal),
}

/// What a hop was being told of, in order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Sender,
    Recipient,
    Message,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub stage: Stage,
    pub kind: RefusalKind,
    /// The same for two refusals that differ only in ids and addresses.
    pub gist: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RefusalKind {
    /// Its words are those of an account.
    Account(Symptom),
    /// A permanent refusal in words that we do not know.
    Unexplained,
    /// A temporary one.
    Later,
    /// A time-out, or a lost connection.
    HangUp,
}

words! {
    /// Whose fault a recipient's last failure was.
    pub enum Deferral {
        /// An ordinary "later", such as greylisting. It keeps its schedule.
        Own = "own",
        /// With these two, it gets a free try as soon as the destination recovers.
        Destination = "destination",
        Suspected = "suspected",
        /// With these three, the hop refuses it while it takes other mail. It keeps its schedule.
        Message = "message",
        Sender = "sender",
        Domain = "domain",
    }
}

impl Deferral {
    pub fn waits_for_recovery(self) -> bool {
        matches!(self, Self::Destination | Self::Suspected)
    }

    pub fn is_proven_own(self) -> bool {
        matches!(self, Self::Message | Self::Sender | Self::Domain)
    }
}
