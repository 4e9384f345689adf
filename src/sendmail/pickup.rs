//! The relay's side of the drop folder: which file is next, and what becomes of it.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::drop_file::{self, Dropped};
use super::folder::{self, FileStage};
use super::handover::{DroppedMessage, Submitted};
use crate::clock::{Clock, Timestamp};
use crate::config::Config;
use crate::intake::Intake;

const LOOK_AGAIN: Duration = Duration::from_millis(200);
const TRY_AGAIN: Duration = Duration::from_secs(30);
/// So long may a rule defer a message, and so long is a refused file kept.
const LIFETIME: Duration = Duration::from_hours(5 * 24);
/// An unlocked file that is older than this will not be finished.
const ABANDONED: Duration = Duration::from_mins(10);
/// From one listing. Users take turns, so that one with a flood holds up no other.
const FILES_FOR_EACH_USER: usize = 200;
const AT_ONCE: usize = 8;

pub struct Pickup {
    config: watch::Receiver<Arc<Config>>,
    intake: Arc<Intake>,
    clock: Clock,
    access: Arc<Mutex<FolderAccess>>,
}

/// Only one relay at a time takes mail from a folder.
#[derive(Default)]
struct FolderAccess {
    lock: Option<folder::Lock>,
    is_waiting: bool,
}

impl FolderAccess {
    /// False while another relay has the folder. Blocks.
    fn gain(&mut self, folder: &Path) -> io::Result<bool> {
        if let Some(lock) = &self.lock
            && lock.is_for(folder)?
        {
            return Ok(true);
        }
        self.lock = folder::Lock::take(folder)?;
        if self.lock.is_none() && !self.is_waiting {
            tracing::warn!(folder = %folder.display(), "another relay takes mail from the sendmail folder; waiting for it to stop");
        }
        self.is_waiting = self.lock.is_none();
        Ok(self.lock.is_some())
    }
}

struct DueFile {
    path: PathBuf,
    written_at: Timestamp,
    stage: FileStage,
}

impl Pickup {
    pub fn new(config: watch::Receiver<Arc<Config>>, intake: Arc<Intake>, clock: Clock) -> Self {
        Self { config, intake, clock, access: Arc::default() }
    }

    /// Makes the folder, and gives the task that empties it. That ends when the files in hand are done with.
    pub async fn start(self, stopping: CancellationToken) -> impl Future<Output = ()> {
        // The task meets the same error, and logs it.
        let _ = self.list(false).await;
        self.run(stopping)
    }

    async fn run(self, stopping: CancellationToken) {
        let mut last_error = None;
        let mut is_first = true;
        while !stopping.is_cancelled() {
            let started = Instant::now();
            let listed = self.list(is_first).await;
            // A folder that is full of other files must not keep us busy.
            let pause = LOOK_AGAIN.max(started.elapsed() * 3);
            let (error, is_done) = match listed {
                Ok(files) if files.is_empty() => (None, true),
                Ok(files) => {
                    let files = futures_util::stream::iter(files).take_until(stopping.cancelled());
                    let results: Vec<io::Result<()>> =
                        files.map(|file| self.take(file)).buffer_unordered(AT_ONCE).collect().await;
                    let has_taken_none = results.iter().all(Result::is_err);
                    (results.into_iter().find_map(Result::err), has_taken_none)
                }
                Err(error) => (Some(error), true),
            };
            let error = error.map(|error| error.to_string());
            if error != last_error
                && let Some(error) = &error
            {
                tracing::error!(error, "cannot take mail from the sendmail folder; the relay's user must own it");
            }
            (last_error, is_first) = (error, false);
            if is_done {
                stopping.run_until_cancelled(sleep(pause)).await;
            }
        }
    }

    /// `is_first` also takes the files that the last run had begun on.
    async fn list(&self, is_first: bool) -> io::Result<Vec<DueFile>> {
        let folder = self.config.borrow().sendmail.clone();
        let now = self.clock.now();
        let has_space = self.intake.has_space();
        let access = self.access.clone();
        tokio::task::spawn_blocking(move || {
            if !folder.is_in_use() {
                *access.lock() = FolderAccess::default();
                return Ok(Vec::new());
            }
            if folder.is_written {
                folder::create(&folder.directory)?;
            }
            if !access.lock().gain(&folder.directory)? || !has_space {
                return Ok(Vec::new());
            }
            due_files(&folder.directory, now, is_first)
        })
        .await?
    }

    async fn take(&self, file: DueFile) -> io::Result<()> {
        let now = self.clock.now();
        // Before anything is stored, since a file that we could not remove would be sent for ever.
        let done = file.stage.recipients_done();
        let mut path = match move_to(&file.path, FileStage::Taken { again_at: now + TRY_AGAIN, done }).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            moved => moved?,
        };
        let may_wait = now.since(file.written_at) < LIFETIME;
        let outcome = self.submit(&mut path, done, may_wait).await;
        match outcome {
            Ok(Submitted::Done) => tokio::fs::remove_file(path).await,
            Ok(Submitted::Deferred(reply)) if file.stage == FileStage::Fresh => {
                tracing::info!(reply, "a message from sendmail waits in its folder");
                Ok(())
            }
            Ok(Submitted::Deferred(_)) => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::InvalidData || !may_wait => {
                let kept = move_to(&path, FileStage::Refused).await?;
                tracing::warn!(file = %kept.display(), %error, "a file in the sendmail folder is not sent");
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// Goes on after the first `done` recipients. The file's name keeps count, so that none gets the mail twice.
    async fn submit(&self, path: &mut PathBuf, mut done: usize, may_wait: bool) -> io::Result<Submitted> {
        let config = self.config.borrow().clone();
        let read = {
            let path = path.clone();
            move || {
                let dropped = Dropped::read(&path)?;
                let envelope = dropped.request.envelope(&super::user_name(dropped.owner));
                let bad_address = || io::Error::new(io::ErrorKind::InvalidData, "its envelope has a bad address");
                io::Result::Ok((envelope.ok_or_else(bad_address)?, dropped))
            }
        };
        let ((envelope, recipients), dropped) = tokio::task::spawn_blocking(read).await??;
        let mut refused = if done == 0 { dropped.request.refusals() } else { Vec::new() };
        let mut message = DroppedMessage::new(&self.intake, dropped, envelope, may_wait);
        for group in recipients.get(done..).unwrap_or_default().chunks(config.limits.recipients) {
            if let Submitted::Deferred(reply) = message.submit(group, std::mem::take(&mut refused)).await? {
                return Ok(Submitted::Deferred(reply));
            }
            done += group.len();
            if done < recipients.len() {
                *path = move_to(path, FileStage::Taken { again_at: self.clock.now() + TRY_AGAIN, done }).await?;
            }
        }
        Ok(Submitted::Done)
    }
}

async fn move_to(path: &Path, stage: FileStage) -> io::Result<PathBuf> {
    let new = path.with_file_name(stage.new_name()?);
    tokio::fs::rename(path, &new).await.map(|()| new)
}

/// Also removes what has been left behind.
fn due_files(folder: &Path, now: Timestamp, takes_all: bool) -> io::Result<Vec<DueFile>> {
    let mut by_owner: BTreeMap<u32, BTreeMap<(Timestamp, PathBuf), FileStage>> = BTreeMap::new();
    for (stage, entry) in folder::entries(folder)? {
        let Ok(facts) = entry.metadata() else { continue };
        let written_at = facts.modified().map_or(now, Timestamp::of);
        let is_unlocked = || drop_file::open(&entry.path()).is_ok_and(|file| file.try_lock().is_ok());
        match stage {
            FileStage::Partial if now.since(written_at) > ABANDONED && is_unlocked() => {
                drop(fs::remove_file(entry.path()))
            }
            FileStage::Refused if now.since(Timestamp::from_millis(facts.ctime() * 1000)) > LIFETIME => {
                drop(fs::remove_file(entry.path()))
            }
            FileStage::Partial | FileStage::Refused => {}
            // A later time than we ever write means that the clock has gone back.
            FileStage::Taken { again_at, .. } if again_at > now && again_at <= now + TRY_AGAIN && !takes_all => {}
            FileStage::Fresh | FileStage::Taken { .. } => {
                let oldest = by_owner.entry(facts.uid()).or_default();
                oldest.insert((written_at, entry.path()), stage);
                if oldest.len() > FILES_FOR_EACH_USER {
                    oldest.pop_last();
                }
            }
        }
    }
    let mut files: Vec<_> = by_owner.into_values().flat_map(|oldest| oldest.into_iter().enumerate()).collect();
    files.sort_by(|(turn, (key, _)), (other_turn, (other_key, _))| (turn, key).cmp(&(other_turn, other_key)));
    Ok(files.into_iter().map(|(_, ((written_at, path), stage))| DueFile { path, written_at, stage }).collect())
}
