//! The handle through which `spool` reads and writes within one transaction.

use std::sync::Arc;

use super::sql::Sql;

/// Its methods are in `mail` and `state`. Each stores or reads what it is told to, and decides nothing.
pub struct Transaction<'a> {
    pub(in crate::repository) sql: &'a mut dyn Sql,
    /// SQL for the end of a condition, which leaves out the messages that are set aside as damaged.
    pub(in crate::repository) exclusion: Arc<str>,
}
