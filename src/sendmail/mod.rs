//! Mail from local programs. The `sendmail` command leaves it in a drop folder, and the relay picks it up.

mod dialogue;
mod drop_file;
pub mod flags;
pub mod folder;
mod handover;
mod input;
mod pickup;

use std::io;

use nix::unistd::{Uid, User};

pub use dialogue::converse;
pub use drop_file::Dropbox;
pub use input::submit;
pub use pickup::Pickup;

/// Why the command has not taken a message.
#[derive(Debug, thiserror::Error)]
pub enum SendmailError {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    BadMessage(String),
    #[error("cannot read the message: {0}")]
    Input(io::Error),
    /// Trying again may help.
    #[error("{0}")]
    NotStored(String),
    #[error("{0}")]
    NoQueue(String),
    #[error("{0}")]
    BadAliases(String),
}

impl SendmailError {
    /// The exit code, from sysexits.h. It is never 75, which PHP and other callers take for "queued".
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => 64,
            Self::BadMessage(_) | Self::BadAliases(_) => 65,
            Self::NoQueue(_) => 69,
            Self::NotStored(_) => 73,
            Self::Input(_) => 74,
        }
    }
}

/// A user with no name, as in a container, goes by the number. Blocks.
pub fn user_name(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

/// The sender that a user's mail has unless it names one.
pub fn own_address(user: &str) -> String {
    user.replace(|c: char| c != '.' && c != '@' && !crate::mail::is_atom_char(c), "_")
}
