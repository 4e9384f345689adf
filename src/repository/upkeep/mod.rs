//! Work on the repository as a whole: pruning, indexing, salvage and the move to PostgreSQL.

pub mod pruning;
pub mod rewind;
pub mod salvage;
pub mod transfer;
