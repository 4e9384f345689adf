//! A small pool of connections for reading, so that no read waits behind a sync.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::error::{Error, Result, blocking};
use super::sql::{Backend, Connection, Purpose};

const MAX_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Readers {
    backend: Arc<dyn Backend>,
    purpose: Purpose,
    idle: Arc<Mutex<Vec<Box<dyn Connection>>>>,
    turns: Arc<Semaphore>,
}

impl Readers {
    pub fn new(backend: Arc<dyn Backend>, purpose: Purpose, connections: usize) -> Self {
        Self { backend, purpose, idle: Arc::default(), turns: Arc::new(Semaphore::new(connections)) }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Ok(Ok(turn)) = tokio::time::timeout(MAX_WAIT, self.turns.clone().acquire_owned()).await else {
            return Err(Error::Unavailable("the repository is too busy to read".into()));
        };
        let backend = self.backend.clone();
        let purpose = self.purpose;
        let idle = self.idle.clone();
        blocking(move || {
            let kept = idle.lock().pop().filter(|connection| !connection.is_broken());
            let mut connection = kept.map_or_else(|| backend.connect(purpose), Ok)?;
            let result = work(connection.as_mut());
            idle.lock().push(connection);
            drop(turn);
            result
        })
        .await
    }
}
