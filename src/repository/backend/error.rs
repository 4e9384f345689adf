//! How the repository can fail.

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// With the likely holder.
    #[error("the repository is locked by {0}")]
    Locked(&'static str),
    #[error("the repository is damaged ({0}); stop the relay and run `respool salvage`")]
    Damaged(String),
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

impl Error {
    /// Trying again will not help.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged(_))
    }
}

pub type Result<T> = std::result::Result<T, Error>;

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Failed(error.to_string()))?
}
