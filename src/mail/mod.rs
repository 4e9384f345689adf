//! Addresses, envelopes, replies and header edits. Bodies stay bytes and are never re-serialised.

mod address;
pub mod address_list;
mod envelope;
pub mod header;
mod id;
mod lines;
mod local;
pub mod reading;
pub mod repair;
mod reply;

pub use address::{Address, dns_name, is_atom_char};
pub use envelope::{Envelope, MailSource, Message, Notify, Priority, Recipient, Return};
pub use id::QueueId;
pub use lines::LineMender;
pub use local::LocalNames;
pub use reply::{Reply, status_in};
