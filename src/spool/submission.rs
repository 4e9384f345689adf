//! Storing a draft as it arrives, so that only a piece of it is ever in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::Instant;

use super::draft::{Draft, Refusal};
use super::memory::{Memory, OWN_SHARE};
use super::origin::Origin;
use super::report;
use crate::config::{Config, Facts};
use crate::journal::Journal;
use crate::mail::{Envelope, Message, QueueId, Recipient};
use crate::repository::{self, NewMail, Repository, Upload};
use crate::rules::{self, Counts, Rejection};

/// Stores finished mail, and sees that it is sent.
#[async_trait::async_trait]
pub trait Handover: Send + Sync {
    /// Returns once the message is on disk.
    async fn enqueue(&self, mail: NewMail) -> repository::Result<()>;
}

pub struct Spool {
    config: watch::Receiver<Arc<Config>>,
    repository: Arc<Repository>,
    handover: Box<dyn Handover>,
    journal: Arc<Journal>,
    has_space: AtomicBool,
    /// When a message last could not be stored, unless one has been since.
    failed_at: Mutex<Option<Instant>>,
    pub memory: Memory,
    counts: Arc<Mutex<Counts>>,
}

impl Spool {
    pub fn new(
        config: watch::Receiver<Arc<Config>>,
        repository: Arc<Repository>,
        handover: impl Handover + 'static,
        journal: Arc<Journal>,
    ) -> Self {
        let (handover, has_space) = (Box::new(handover), AtomicBool::new(true));
        Self {
            config,
            repository,
            handover,
            journal,
            has_space,
            failed_at: Mutex::default(),
            memory: Memory::new(),
            counts: Arc::default(),
        }
    }

    pub fn begin(&self, origin: Origin, envelope: Envelope, recipients: Vec<Recipient>) -> Submission<'_> {
        let id = QueueId::new(self.repository.clock().now());
        Submission {
            spool: self,
            config: self.config.borrow().clone(),
            upload: Upload::new(id.clone()),
            draft: Ok(Draft::begin(id.clone(), origin, envelope, recipients).counted_in(self.counts.clone())),
            id,
            received: 0,
            buffer: None,
            header_buffer: None,
        }
    }

    /// Whether a rule is sure to reject the last of `recipients`, whatever the message turns out to say.
    pub fn rejection_of_last(&self, envelope: &Envelope, recipients: &[Recipient]) -> Option<Rejection> {
        let config = Some(self.config.borrow()).filter(|config| config.rules.has_rejections)?.clone();
        // The earlier ones matter only to a limit on recipients.
        let start = if config.rules.counts_recipients { 0 } else { recipients.len().saturating_sub(1) };
        let (facts, now) = (Facts::new(envelope, None), self.repository.clock().now());
        rules::evaluate(&config.rules, &facts, &recipients[start..], &self.counts.lock(), now).rejection
    }

    /// Tells a sender who is no longer there to hear the replies. `start` is the first part of the message.
    pub async fn return_refused(
        &self,
        envelope: Envelope,
        start: &[u8],
        size: u64,
        refused: Vec<(Recipient, String)>,
    ) -> Result<(), Refusal> {
        let (config, now) = (self.config.borrow().clone(), self.repository.clock().now());
        let message = Message { size, ..Message::bare(QueueId::new(now), envelope, 0, now) };
        for report in report::of_refusal(&config, message, start, refused) {
            let id = report.message.id.clone();
            self.handover.enqueue(report).await.map_err(|error| self.refusal_for(&id, &error))?;
        }
        Ok(())
    }

    /// Takes in the counts of rules with `over` that an earlier run has saved.
    pub async fn load_counts(&self) -> repository::Result<()> {
        let stored = self.repository.counts().await?;
        self.counts.lock().adopt(stored, self.repository.clock().now());
        Ok(())
    }

    /// Saves what has been counted since, and learns what other relays have counted of the same.
    pub async fn save_counts(&self) -> repository::Result<()> {
        let unsaved = self.counts.lock().take_unsaved();
        if !unsaved.is_empty() {
            let stored = self.repository.add_counts(unsaved).await?;
            self.counts.lock().adopt(stored, self.repository.clock().now());
        }
        Ok(())
    }

    /// Whether the disk has room for new mail.
    pub fn has_space(&self) -> bool {
        self.has_space.load(Ordering::Relaxed)
    }

    pub fn failed_at(&self) -> Option<Instant> {
        *self.failed_at.lock()
    }

    pub fn note_writable(&self) {
        *self.failed_at.lock() = None;
    }

    fn refusal_for(&self, id: &QueueId, error: &repository::Error) -> Refusal {
        tracing::error!(%id, %error, "cannot store a message; the client is told to try again");
        *self.failed_at.lock() = Some(Instant::now());
        match error {
            repository::Error::Full => Refusal::DiskFull,
            _ => Refusal::CannotStore,
        }
    }

    pub fn set_has_space(&self, has_space: bool) {
        self.has_space.store(has_space, Ordering::Relaxed);
    }
}

/// If it is dropped before it is committed, what it has stored is removed.
pub struct Submission<'a> {
    spool: &'a Spool,
    config: Arc<Config>,
    id: QueueId,
    upload: Upload,
    /// Once it is refused, the rest of the message is dropped as it comes.
    draft: Result<Draft, Refusal>,
    received: u64,
    buffer: Option<OwnedSemaphorePermit>,
    header_buffer: Option<OwnedSemaphorePermit>,
}

impl Submission<'_> {
    /// Call `flush` between writes, or the whole message stays in memory.
    pub fn write(&mut self, text: &[u8]) {
        self.expect(text.len() as u64);
        self.received += text.len() as u64;
        if let Ok(draft) = &mut self.draft {
            draft.write(text);
        }
    }

    /// Refuses the message if `size` more bytes would be too many.
    pub fn expect(&mut self, size: u64) {
        if self.draft.is_ok() && self.received.saturating_add(size) > self.config.limits.message_size {
            self.draft = Err(Refusal::TooLarge);
        }
    }

    /// The most to write before the next `flush`.
    pub fn room(&self) -> usize {
        if self.buffer.is_some() { 64 * 1024 } else { OWN_SHARE }
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        self.draft.as_ref().err()
    }

    /// Stores what has been written, if that is enough to be worth it.
    pub async fn flush(&mut self) {
        if let Err(refusal) = self.store_piece().await {
            self.draft = Err(refusal);
        }
    }

    async fn store_piece(&mut self) -> Result<(), Refusal> {
        let (Ok(draft), repository) = (&mut self.draft, &self.spool.repository) else { return Ok(()) };
        if draft.pending() < OWN_SHARE / 2 {
            return Ok(());
        }
        self.buffer = self.buffer.take().or_else(|| self.spool.memory.buffer());
        if self.buffer.is_some() && draft.pending() < Upload::PIECE {
            return Ok(());
        }
        if draft.is_in_header() {
            if self.buffer.is_none() && self.header_buffer.is_none() {
                self.header_buffer = Some(self.spool.memory.header_buffer().await.ok_or(Refusal::CannotStore)?);
            }
            return Ok(());
        }
        let (lines, _header_buffer) =
            (draft.take_piece(&self.config, repository.clock().now())?, self.header_buffer.take());
        if !self.spool.has_space() {
            return Err(Refusal::DiskFull);
        }
        repository.append(&mut self.upload, lines).await.map_err(|error| self.spool.refusal_for(&self.id, &error))
    }

    /// Gives the queue id once the message is on disk.
    pub async fn commit(mut self) -> Result<QueueId, Refusal> {
        let (spool, started) = (self.spool, Instant::now());
        let draft = std::mem::replace(&mut self.draft, Err(Refusal::CannotStore))?;
        // The routes are those in force now, since a reload looks only at mail that is queued.
        let config = spool.config.borrow().clone();
        let mail = draft.finish(self.upload.clone(), &config, spool.repository.clock().now())?;
        spool.handover.enqueue(mail).await.map_err(|error| self.spool.refusal_for(&self.id, &error))?;
        spool.note_writable();
        spool.journal.metrics.accept_seconds.observe(started.elapsed().as_secs_f64());
        self.upload = Upload::new(self.id.clone());
        Ok(self.id.clone())
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        if !self.upload.is_empty() {
            let (repository, upload) = (self.spool.repository.clone(), self.upload.clone());
            // If this fails, the next start does it.
            tokio::spawn(async move { repository.discard(upload).await });
        }
    }
}
