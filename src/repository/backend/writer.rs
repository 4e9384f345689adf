//! Group commit: whatever is waiting goes into one transaction, and one sync answers everyone.
//!
//! The writer has a thread of its own, so nothing that fills tokio's pools can starve it. A job
//! that has been handed over runs whether or not its caller still waits.

mod pace;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::error::{Error, Result};
use super::sql::{Backend, Connection, Purpose, Sql};
use crate::clock::{Clock, Timestamp};
use pace::Pace;

const MAX_WAITING: usize = 4096;
const MAX_WAIT: Duration = Duration::from_secs(30);
const BATCH_JOBS: usize = 512;
/// Keeps small mail from waiting long behind the chunks of large mail.
const BATCH_BYTES: usize = 2 << 20;
/// How long after a client's write the next one is waited for.
const LINGER: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Now,
    /// At once, since a client waits for these bytes to be stored.
    Client(usize),
    /// While mail is coming in, it rides on the next message's commit. With a commit of its own it
    /// would make that message wait for two syncs.
    Riding,
}

pub struct Writer {
    inbox: Arc<Inbox>,
    places: Arc<Semaphore>,
    clock: Clock,
    /// In milliseconds: the latest time at which a write was asked for, since `take_latest_write`.
    latest_write: AtomicI64,
}

#[derive(Default)]
struct Inbox {
    state: Mutex<InboxState>,
    has_work: Condvar,
}

#[derive(Default)]
struct InboxState {
    jobs: VecDeque<QueuedJob>,
    /// Whether any of the jobs will not ride.
    is_urgent: bool,
    /// The thread will look at the jobs within `LINGER` even if it is not woken.
    is_lingering: bool,
    /// The thread is not to be woken until there are this many jobs.
    expected: usize,
    is_closed: bool,
}

struct QueuedJob {
    job: Box<dyn WriteJob>,
    /// `None` runs alone, outside a transaction.
    urgency: Option<Urgency>,
    _place: OwnedSemaphorePermit,
    _holds_simulated_time: Option<std::sync::mpsc::Sender<()>>,
}

impl QueuedJob {
    fn size(&self) -> usize {
        if let Some(Urgency::Client(size)) = self.urgency { size } else { 0 }
    }
}

trait WriteJob: Send {
    /// May run again, if its first transaction is rolled back.
    fn run(&mut self, connection: &mut dyn Connection) -> Result<()>;
    fn answer(self: Box<Self>, committed: Result<()>);
}

struct Call<F, T> {
    work: F,
    value: Option<T>,
    caller: oneshot::Sender<Result<T>>,
}

impl<F: FnMut(&mut dyn Connection) -> Result<T> + Send, T: Send> WriteJob for Call<F, T> {
    fn run(&mut self, connection: &mut dyn Connection) -> Result<()> {
        let result = catch_unwind(AssertUnwindSafe(|| (self.work)(connection)));
        self.value = Some(result.unwrap_or_else(|_| Err(lost()))?);
        Ok(())
    }

    fn answer(self: Box<Self>, committed: Result<()>) {
        let Self { value, caller, .. } = *self;
        let _ = caller.send(committed.and_then(|()| value.ok_or_else(lost)));
    }
}

fn lost() -> Error {
    Error::Failed("an internal error interrupted a write".into())
}

impl Writer {
    pub fn start(backend: Arc<dyn Backend>, connection: Box<dyn Connection>, clock: Clock) -> Result<Self> {
        let inbox = Arc::new(Inbox::default());
        let thread = WriterThread { inbox: inbox.clone(), backend, connection, pace: Pace::default() };
        // PostgreSQL's connections are driven by the runtime.
        let runtime = tokio::runtime::Handle::current();
        let started = std::thread::Builder::new().name("writer".into()).spawn(move || {
            let _in_runtime = runtime.enter();
            thread.run();
        });
        started.map_err(|error| Error::Failed(format!("cannot start the repository's writer: {error}")))?;
        Ok(Self { inbox, places: Arc::new(Semaphore::new(MAX_WAITING)), clock, latest_write: AtomicI64::new(0) })
    }

    pub fn take_latest_write(&self) -> Timestamp {
        Timestamp::from_millis(self.latest_write.swap(0, Ordering::Relaxed))
    }

    /// Returns once `work` is on disk.
    pub async fn grouped<T: Send + 'static>(
        &self,
        urgency: Urgency,
        mut work: impl FnMut(&mut dyn Sql) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.latest_write.fetch_max(self.clock.now().millis(), Ordering::Relaxed);
        self.submit(Some(urgency), move |connection| work(connection)).await
    }

    pub async fn alone<T: Send + 'static>(
        &self,
        work: impl FnMut(&mut dyn Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit(None, work).await
    }

    async fn submit<T: Send + 'static>(
        &self,
        urgency: Option<Urgency>,
        work: impl FnMut(&mut dyn Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Ok(Ok(place)) = tokio::time::timeout(MAX_WAIT, self.places.clone().acquire_owned()).await else {
            return Err(Error::Unavailable("the repository is too far behind with its writes".into()));
        };
        let (caller, answer) = oneshot::channel();
        let job = Box::new(Call { work, value: None, caller });
        self.inbox.push(QueuedJob { job, urgency, _place: place, _holds_simulated_time: self.clock.hold_still() });
        answer.await.map_err(|_| lost())?
    }
}

/// The thread ends once it has done the jobs that it has.
impl Drop for Writer {
    fn drop(&mut self) {
        self.inbox.state.lock().is_closed = true;
        self.inbox.has_work.notify_one();
    }
}

impl Inbox {
    fn push(&self, waiting: QueuedJob) {
        let mut state = self.state.lock();
        let is_urgent = waiting.urgency != Some(Urgency::Riding);
        state.is_urgent |= is_urgent;
        state.jobs.push_back(waiting);
        let must_wake = (is_urgent || !state.is_lingering) && state.jobs.len() >= state.expected;
        drop(state);
        if must_wake {
            self.has_work.notify_one();
        }
    }

    /// Waits a while until there are `count` jobs.
    fn gather(&self, count: usize, patience: Duration) {
        let mut state = self.state.lock();
        state.expected = count.min(BATCH_JOBS);
        self.has_work.wait_while_for(&mut state, |state| state.jobs.len() < state.expected, patience);
        state.expected = 0;
    }

    /// Waits for work. `None` once the writer is closed and there is none.
    fn next_batch(&self, linger_until: Option<Instant>) -> Option<Vec<QueuedJob>> {
        let mut state = self.state.lock();
        if let Some(until) = linger_until {
            state.is_lingering = true;
            self.has_work.wait_while_until(&mut state, |state| !state.is_urgent, until);
            state.is_lingering = false;
        }
        self.has_work.wait_while(&mut state, |state| state.jobs.is_empty() && !state.is_closed);
        let count = batch_size(&state.jobs);
        let batch: Vec<QueuedJob> = state.jobs.drain(..count).collect();
        state.is_urgent = !state.jobs.is_empty();
        (count > 0).then_some(batch)
    }
}

fn batch_size(jobs: &VecDeque<QueuedJob>) -> usize {
    let mut bytes = 0;
    for (count, waiting) in jobs.iter().enumerate() {
        bytes += waiting.size();
        if waiting.urgency.is_none() || bytes > BATCH_BYTES || count == BATCH_JOBS {
            return count.max(1);
        }
    }
    jobs.len()
}

struct WriterThread {
    inbox: Arc<Inbox>,
    backend: Arc<dyn Backend>,
    connection: Box<dyn Connection>,
    pace: Pace,
}

impl WriterThread {
    fn run(mut self) {
        let mut linger_until = None;
        while let Some(batch) = self.inbox.next_batch(linger_until) {
            let has_client = batch.iter().any(|waiting| matches!(waiting.urgency, Some(Urgency::Client(_))));
            self.settle(batch);
            linger_until = has_client.then(|| Instant::now() + LINGER);
            if let Some((callers, patience)) = self.pace.take_gathering() {
                self.inbox.gather(callers, patience);
            }
        }
    }

    fn settle(&mut self, mut batch: Vec<QueuedJob>) {
        let result = self.execute(&mut batch);
        match result {
            // Those still waiting would each wait as long, only to hear the same.
            Err(Error::Locked(_) | Error::Unavailable(_)) => batch.extend(self.inbox.state.lock().jobs.drain(..)),
            // One job may be at fault, or too large for the space left. It must not sink the rest.
            Err(_) if batch.len() > 1 => {
                let second_half = batch.split_off(batch.len() / 2);
                self.settle(batch);
                return self.settle(second_half);
            }
            _ => {}
        }
        for waiting in batch {
            waiting.job.answer(result.clone());
        }
    }

    fn execute(&mut self, batch: &mut [QueuedJob]) -> Result<()> {
        if self.connection.is_broken() {
            self.connection = self.backend.connect(Purpose::Writing)?;
        }
        let connection = self.connection.as_mut();
        if let [QueuedJob { job, urgency: None, .. }] = batch {
            return job.run(connection);
        }
        connection.begin()?;
        let done = batch.iter_mut().try_for_each(|waiting| waiting.job.run(connection));
        let started = Instant::now();
        done.and_then(|()| connection.commit()).inspect_err(|_| connection.roll_back())?;
        // A server runs the statements at the commit too, so there its time says little of the disk.
        if !self.backend.is_shared() {
            let callers = batch.len() + self.inbox.state.lock().jobs.len();
            self.pace.note_commit(started.elapsed(), batch.iter().map(QueuedJob::size).sum(), callers);
        }
        Ok(())
    }
}
