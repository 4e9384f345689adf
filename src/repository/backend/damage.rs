//! What is known to be unreadable, so that the rest of the mail can go on.
//!
//! It is noted in a file beside the repository, which may itself no longer take a write.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result, blocking};
use super::files::open_plain;
use crate::clock::{Clock, Timestamp};
use crate::mail::QueueId;

/// With more than this, the damage is not that of a few pages.
const MAX_SET_ASIDE: usize = 10_000;

/// One line of the file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Note {
    Found(String),
    SetAside(String),
    /// A recipient has its mail, but its row could not be removed.
    Delivered(String, u32),
    Crippled,
}

#[derive(Debug, Default)]
pub struct DamageReport {
    pub error: Option<String>,
    pub set_aside: BTreeSet<String>,
    pub delivered: BTreeSet<(String, u32)>,
    /// New mail is refused.
    pub is_crippled: bool,
}

impl DamageReport {
    /// Blocks.
    pub fn read(path: &Path) -> Self {
        let mut report = Self::default();
        let text = open_plain(path, File::options().read(true)).and_then(io::read_to_string);
        for note in text.unwrap_or_default().lines().flat_map(serde_json::from_str) {
            match note {
                Note::Found(error) => report.error = Some(error),
                Note::SetAside(id) => drop(report.set_aside.insert(id)),
                Note::Delivered(id, ordinal) => drop(report.delivered.insert((id, ordinal))),
                Note::Crippled => report.is_crippled = true,
            }
        }
        report
    }
}

pub struct Damage {
    /// Only a relay writes it.
    pub file: Option<PathBuf>,
    clock: Clock,
    known: Mutex<KnownDamage>,
    is_crippled: AtomicBool,
}

#[derive(Default)]
struct KnownDamage {
    since: Option<Timestamp>,
    set_aside: BTreeSet<QueueId>,
    exclusion: Arc<str>,
}

impl Damage {
    pub fn new(file: Option<PathBuf>, clock: Clock) -> Self {
        Self { file, clock, known: Mutex::default(), is_crippled: AtomicBool::new(false) }
    }

    /// SQL that leaves out the messages that are set aside, for the end of a condition. Nearly always empty.
    pub fn exclusion(&self) -> Arc<str> {
        self.known.lock().exclusion.clone()
    }

    /// Passes a result on, and notes it if it is the first sign of damage.
    pub async fn watch<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(error @ Error::Damaged(detail)) = &result
            && self.is_news()
        {
            tracing::error!(%error, "found damage; mail that can be read still goes");
            let _ = self.write(vec![Note::Found(detail.clone())]).await;
        }
        result
    }

    fn is_news(&self) -> bool {
        let since = &mut self.known.lock().since;
        let is_news = since.is_none();
        since.get_or_insert(self.clock.now());
        is_news
    }

    /// Leaves a message out of all further work. `delivered` are the ordinals of those who have it already.
    pub async fn set_aside(&self, id: &QueueId, delivered: &[u32]) -> Result<()> {
        let (is_full, since) = {
            let known = self.known.lock();
            (known.set_aside.len() >= MAX_SET_ASIDE, known.since)
        };
        // If it came after the damage was found, so might any mail that we still accept.
        if is_full || since.is_some_and(|since| *id >= QueueId::floor(since)) {
            self.cripple().await;
        }
        if is_full {
            return Err(Error::Damaged("too much mail is unreadable".into()));
        }
        let is_new = self.exclude(id);
        let mut notes: Vec<Note> = delivered.iter().map(|ordinal| Note::Delivered(id.to_string(), *ordinal)).collect();
        if is_new {
            tracing::error!(%id, "set aside, since the repository is damaged there; run `respool salvage`");
            notes.push(Note::SetAside(id.to_string()));
        }
        self.write(notes).await
    }

    fn exclude(&self, id: &QueueId) -> bool {
        let mut known = self.known.lock();
        let is_new = known.set_aside.insert(id.clone());
        let quoted = |id: &QueueId| format!("'{}'", id.as_str().replace(|c: char| !c.is_ascii_alphanumeric(), ""));
        let ids: Vec<String> = known.set_aside.iter().map(quoted).collect();
        known.exclusion = format!(" AND id NOT IN ({})", ids.join(", ")).into();
        is_new
    }

    pub fn is_crippled(&self) -> bool {
        self.is_crippled.load(Ordering::Relaxed)
    }

    pub async fn cripple(&self) {
        if !self.is_crippled.swap(true, Ordering::Relaxed) {
            tracing::error!("the damage keeps mail from being sent, so new mail gets 451; run `respool salvage`");
            let _ = self.write(vec![Note::Crippled]).await;
        }
    }

    async fn write(&self, notes: Vec<Note>) -> Result<()> {
        let Some(path) = self.file.clone() else { return Ok(()) };
        blocking(move || append(&path, &notes).map_err(|error| Error::Failed(format!("{}: {error}", path.display()))))
            .await
    }
}

fn append(path: &Path, notes: &[Note]) -> io::Result<()> {
    let mut file = open_plain(path, File::options().append(true).create(true))?;
    for note in notes {
        file.write_all((serde_json::to_string(note)? + "\n").as_bytes())?;
    }
    file.sync_data()
}
