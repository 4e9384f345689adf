//! What can go wrong on the way out, whatever the transport.

use std::fmt::Display;

use crate::format::printable;
use crate::mail::Reply;
use crate::repository;
use crate::retry::Symptom;

/// How long mail waits after a failure of our own repository, so that retries do not spin.
pub const BREATH: std::time::Duration = std::time::Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub enum SendErrorKind {
    Refused(Reply),
    TimedOut,
    /// The connection or lookup failed, or the other side made no sense.
    Broken,
    /// A bad certificate, a refused token, or a hop that lacks the TLS or the login that we need.
    Misconfigured(Symptom),
    /// No retry can help: the domain takes no mail, or the hop cannot take this message.
    Impossible,
    /// The relay is stopping or reloading, or the operator has recalled the mail.
    Interrupted,
    /// Our own repository failed.
    Unreadable,
    /// Something is wrong with this one message on our side.
    Poisoned,
}

/// A failure to send, with its text for the operator.
#[derive(Clone, Debug)]
pub struct SendError {
    pub kind: SendErrorKind,
    pub text: String,
}

impl SendError {
    pub fn new(kind: SendErrorKind, text: impl Display) -> Self {
        Self { kind, text: printable(&text.to_string(), 1000) }
    }

    pub fn recalled() -> Self {
        Self::new(SendErrorKind::Interrupted, "the operator has recalled it")
    }

    pub fn reading(error: repository::Error) -> Self {
        match error {
            repository::Error::Missing => Self::new(SendErrorKind::Poisoned, error),
            _ => Self::new(SendErrorKind::Unreadable, format!("cannot read the message: {error}")),
        }
    }
}
