//! Why a queued recipient is not leaving.
//!
//! The reason has two parts. The recipient's own part is its `WaitClass`, which its row stores. Its
//! destination's part is a `Stoppage`. `WaitCause::of` combines them, and so does the view
//! `spool_waits`, for those who read the repository with SQL. A test holds the two together.
//! The view has one more cause, `standstill`, for untried mail that is not leaving for no reason here.

use std::fmt;

use super::recipient::{Hold, QueuedRecipient};
use crate::retry::{Deferral, Name};
use crate::string_enum::string_enum;

const KEPT: &str = "kept ";

/// What a recipient's own row says of its wait. The repository counts recipients by this.
#[derive(Clone, Debug, PartialEq)]
pub enum WaitClass {
    Held,
    Local,
    /// With the signature of the reply.
    Kept(Name),
    Deferred(Deferral),
    Untried,
}

/// What keeps a destination's mail back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stoppage {
    Paused,
    Failing,
    Rate,
}

string_enum! {
    /// Why a queued recipient is not leaving.
    pub enum WaitCause {
        Held = "held",
        /// It is for this machine, and nobody is named to get it.
        Local = "local",
        Paused = "paused",
        Failing = "failing",
        Rate = "rate",
        /// A gateway has refused it in unknown words.
        Kept = "kept",
        /// The hop takes other mail, but not this message.
        MessageRefused = "message",
        Deferred = "deferred",
    }
}

impl WaitClass {
    pub fn of(row: &QueuedRecipient) -> Self {
        match (&row.hold, &row.progress.kept, row.progress.deferral) {
            (Some(Hold::Local { .. }), _, _) => Self::Local,
            (Some(_), _, _) => Self::Held,
            (None, Some(kept), _) => Self::Kept(kept.reply.clone()),
            (None, None, Some(deferral)) => Self::Deferred(deferral),
            (None, None, None) => Self::Untried,
        }
    }

    /// Reads what `Display` has written.
    pub fn named(name: &str) -> Self {
        match name.strip_prefix(KEPT) {
            Some(signature) => Self::Kept(signature.into()),
            None if name == "held" => Self::Held,
            None if name == "local" => Self::Local,
            None => Deferral::named(name).map_or(Self::Untried, Self::Deferred),
        }
    }
}

impl fmt::Display for WaitClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Held => f.write_str("held"),
            Self::Local => f.write_str("local"),
            Self::Kept(signature) => write!(f, "{KEPT}{signature}"),
            Self::Deferred(deferral) => f.write_str(deferral.as_str()),
            Self::Untried => f.write_str("untried"),
        }
    }
}

impl WaitCause {
    /// `None` if nothing keeps the recipient back. The first row that matches decides.
    pub fn of(class: &WaitClass, stoppage: Option<Stoppage>) -> Option<Self> {
        match (class, stoppage) {
            (WaitClass::Held, _) => Some(Self::Held),
            (WaitClass::Local, _) => Some(Self::Local),
            (_, Some(Stoppage::Paused)) => Some(Self::Paused),
            (WaitClass::Kept(_), _) => Some(Self::Kept),
            (_, Some(Stoppage::Failing)) => Some(Self::Failing),
            (WaitClass::Untried, Some(Stoppage::Rate)) => Some(Self::Rate),
            (WaitClass::Deferred(deferral), Some(Stoppage::Rate)) if deferral.waits_for_recovery() => Some(Self::Rate),
            (WaitClass::Deferred(Deferral::Message), _) => Some(Self::MessageRefused),
            (WaitClass::Deferred(_), _) => Some(Self::Deferred),
            (WaitClass::Untried, None) => None,
        }
    }
}
