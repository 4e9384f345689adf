//! How the repository can fail.

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the repository is locked by another program, such as a sqlite3 shell in a transaction")]
    Locked,
    #[error("the repository's disk is full")]
    Full,
    #[error("a part of the message is missing from the repository")]
    Missing,
    /// Nothing was stored, and the change must be worked out again.
    #[error("another change to the same mail came first; try again")]
    Overtaken,
    /// The database cannot be reached, so nothing else would work either.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, Error>;

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Failed(error.to_string()))?
}
