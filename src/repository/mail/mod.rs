//! Storing, reading, claiming and changing messages and their recipients.

pub mod bodies;
pub mod claims;
pub mod history;
pub mod keeping;
pub mod kept_mail;
pub mod new_mail;
pub mod notices;
pub mod outcomes;
pub mod passing;
pub mod rows;
pub mod transitions;
