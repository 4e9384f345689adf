//! The two databases behind one `Sql` trait, with the writer, the readers and upgrades.

pub mod damage;
pub mod error;
pub mod files;
pub mod postgres;
pub mod readers;
pub mod sql;
pub mod sqlite;
pub mod transaction;
pub mod upgrade;
pub mod writer;
