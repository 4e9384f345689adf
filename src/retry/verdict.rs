//! What a transport finds out, in terms that do not depend on its protocol.

use std::time::Duration;

use super::Symptom;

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
            not_before: None,
            is_evidence: false,
            hop_reports: false,
            earlier: Vec::new(),
        }
    }
}

/// What an attempt says about the destination.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    Nothing,
    Works,
    /// It takes no more connections than this many, which are open and working.
    Crowded(usize),
    /// A fault if it happens this many times in a row; before that, it may be the message.
    Strike(Symptom, u32),
    Fault(Symptom),
}
