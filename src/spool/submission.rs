//! Storing a draft as it arrives, so that only a piece of it is ever in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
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
use crate::rules::{self, Charges, Counts, Rejection};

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
        let handover = Box::new(handover);
        let has_space = AtomicBool::new(true);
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
            bounces: Vec::new(),
        }
    }

    /// Whether a rule is sure to reject this recipient, whatever the message turns out to say.
    /// `charges` keeps count of the envelope's recipients that were accepted.
    pub fn screen(&self, envelope: &Envelope, recipient: &Recipient, charges: &mut Charges) -> Option<Rejection> {
        let config = Some(self.config.borrow()).filter(|config| config.rules.has_rejections)?.clone();
        let facts = Facts::new(envelope, None);
        let matched = rules::match_all(&config.rules, &facts, std::slice::from_ref(recipient)).pop()?;
        rules::screen(matched, &facts, charges, &self.counts.lock(), self.repository.clock().now())
    }

    /// For a sender who is no longer there to hear the replies. `start` is the first part of the message.
    /// `None` if nobody is to be told.
    pub async fn write_bounce(
        &self,
        envelope: Envelope,
        start: Vec<u8>,
        size: u64,
        refused: Vec<(Recipient, String)>,
    ) -> Result<Option<NewMail>, Refusal> {
        let config = self.config.borrow().clone();
        let now = self.repository.clock().now();
        let message = Message { size, ..Message::bare(QueueId::new(now), envelope, 0, now) };
        compute(true, move || Ok(report::of_refusal(&config, message, &start, refused).pop())).await
    }

    pub async fn store_bounce(&self, bounce: NewMail) -> Result<(), Refusal> {
        let id = bounce.message.id.clone();
        self.handover.enqueue(bounce).await.map_err(|error| self.refusal_for(&id, &error))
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
    bounces: Vec<NewMail>,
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
        let repository = &self.spool.repository;
        let Ok(draft) = &self.draft else { return Ok(()) };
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
        let lines = self.take_piece().await?;
        let _header_buffer = self.header_buffer.take();
        if !self.spool.has_space() {
            return Err(Refusal::DiskFull);
        }
        repository.append(&mut self.upload, lines).await.map_err(|error| self.spool.refusal_for(&self.id, &error))
    }

    async fn take_piece(&mut self) -> Result<Bytes, Refusal> {
        let mut draft = std::mem::replace(&mut self.draft, Err(Refusal::CannotStore))?;
        let config = self.config.clone();
        let now = self.spool.repository.clock().now();
        let is_long = draft.has_long_work_ahead();
        let (lines, draft) = compute(is_long, move || Ok((draft.take_piece(&config, now)?, draft))).await?;
        self.draft = Ok(draft);
        Ok(lines)
    }

    /// Has a bounce for other recipients of this message stored in the same transaction.
    pub fn add_bounce(&mut self, bounce: NewMail) {
        self.bounces.push(bounce);
    }

    /// Gives the queue id once the message is on disk.
    pub async fn commit(mut self) -> Result<QueueId, Refusal> {
        let spool = self.spool;
        let started = Instant::now();
        let draft = std::mem::replace(&mut self.draft, Err(Refusal::CannotStore))?;
        // The routes are those in force now, since a reload looks only at mail that is queued.
        let config = spool.config.borrow().clone();
        let upload = self.upload.clone();
        let now = spool.repository.clock().now();
        let mut mail = compute(draft.has_long_work_ahead(), move || draft.finish(upload, &config, now)).await?;
        mail.bounces = std::mem::take(&mut self.bounces);
        spool.handover.enqueue(mail).await.map_err(|error| self.spool.refusal_for(&self.id, &error))?;
        spool.note_writable();
        spool.journal.metrics.accept_seconds.observe(started.elapsed().as_secs_f64());
        self.upload = Upload::new(self.id.clone());
        Ok(self.id.clone())
    }
}

/// Long work goes to another thread, so that no other client waits for it.
async fn compute<T: Send + 'static>(
    is_long: bool,
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    if !is_long {
        return work();
    }
    tokio::task::spawn_blocking(work).await.unwrap_or(Err(Refusal::CannotStore))
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        if !self.upload.is_empty() {
            let repository = self.spool.repository.clone();
            let upload = self.upload.clone();
            // If this fails, the next start does it.
            tokio::spawn(async move { repository.discard(upload).await });
        }
    }
}
