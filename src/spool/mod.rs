//! The one way in, for clients' mail and our own reports: begin, write, commit.
//!
//! A draft makes the repairs and places the recipients, with no I/O. A report is a draft that
//! is stored in the transaction that causes it; any other is stored by a [`Submission`].

mod draft;
mod memory;
mod origin;
mod report;
mod submission;

use std::sync::Arc;

#[cfg(test)]
pub use draft::example_mail;
pub use draft::{MAX_HEADER, Refusal};
pub use memory::EnvelopeRoom;
pub use origin::{Origin, SmtpClient};
pub use submission::{Handover, Spool, Submission};

use crate::config::Config;
use crate::repository::Terms;

/// What the repository needs to apply transitions under `config`.
pub fn terms(config: Arc<Config>) -> Terms {
    Terms { config, reports: report::drafts }
}
