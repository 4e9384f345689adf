//! Alias and list files, whose contents change while the config stays in force.
//!
//! A file's contents are empty until `load` succeeds, and after that always those of the last good read.
//! A file is read again once it, and every file that it includes, has stopped changing for `SETTLE`.

use std::any::Any;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

/// A script that writes a file in several steps must not be caught in the middle.
const SETTLE: Duration = Duration::from_millis(300);
/// Over a million entries. The whole file is read into memory.
const MAX_SIZE: u64 = 64 << 20;

/// Changes whenever the file does: its device, inode, size, and time of the last change. `None` if it is missing.
type Stamp = Option<(u64, u64, u64, i64, i64)>;

/// An error is one line that names the file and the line.
type Parse<T> = dyn Fn(&Path, &mut Reading) -> Result<T, String> + Send + Sync;

pub struct WatchedFile<T> {
    path: PathBuf,
    parse: Box<Parse<T>>,
    contents: RwLock<Arc<T>>,
    state: Mutex<FileState>,
}

#[derive(Default)]
struct FileState {
    /// Each file of the last read, as it was then.
    stamps: Vec<(PathBuf, Stamp)>,
    /// The stamps of a change that has not been read yet, and when they were first seen.
    change: Option<(Vec<Stamp>, Instant)>,
    error: Option<String>,
    is_loaded: bool,
}

/// One read of a file, and of the files that it includes.
#[derive(Default)]
pub struct Reading {
    stamps: Vec<(PathBuf, Stamp)>,
    pub warnings: Vec<String>,
}

/// A watched file of any kind. The methods that read the disk block.
pub trait Watched: Any + Send + Sync + fmt::Debug {
    fn path(&self) -> &Path;

    /// Reads the file unless it has been read already, and gives the warnings.
    fn load(&self) -> Result<Vec<String>, String>;

    /// As `load`, for a file that has changed and settled. `None` for any other.
    fn refresh(&self, now: Instant) -> Option<Result<Vec<String>, String>>;

    /// Why older contents are in force than the file has.
    fn error(&self) -> Option<String>;
}

impl Reading {
    /// Gives the file's text, with LF at the end of each line.
    pub fn text_of(&mut self, path: &Path) -> Result<String, String> {
        self.stamps.push((path.to_owned(), stamp_of(path)));
        let unreadable = |error: std::io::Error| format!("cannot read {}: {error}", path.display());
        let facts = path.metadata().map_err(unreadable)?;
        if !facts.is_file() || facts.len() > MAX_SIZE {
            return Err(format!("{} must be a plain file of at most 64 MiB", path.display()));
        }
        let bytes = std::fs::read(path).map_err(unreadable)?;
        Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
    }
}

/// Each line that has more than a comment, with its number. A comment begins with `#` at the start of a word.
pub fn lines_of(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(without_comment)).filter(|(_, line)| !line.is_empty())
}

fn without_comment(line: &str) -> &str {
    let mut is_quoted = false;
    let mut is_word_start = true;
    for (at, character) in line.char_indices() {
        match character {
            '#' if is_word_start && !is_quoted => return line[..at].trim_end(),
            '"' => is_quoted = !is_quoted,
            _ => {}
        }
        is_word_start = character.is_whitespace();
    }
    line.trim_end()
}

/// A comment may be in any character set, but an entry may not.
pub fn require_utf8(entry: &str) -> Result<(), String> {
    if entry.contains([char::REPLACEMENT_CHARACTER, '\0']) {
        return Err("the line is not UTF-8; save the file as UTF-8".into());
    }
    Ok(())
}

fn stamp_of(path: &Path) -> Stamp {
    let facts = path.metadata().ok()?;
    Some((facts.dev(), facts.ino(), facts.len(), facts.ctime(), facts.ctime_nsec()))
}

impl<T: Default> WatchedFile<T> {
    pub fn new(
        path: PathBuf,
        parse: impl Fn(&Path, &mut Reading) -> Result<T, String> + Send + Sync + 'static,
    ) -> Self {
        Self { path, parse: Box::new(parse), contents: RwLock::default(), state: Mutex::default() }
    }
}

impl<T> WatchedFile<T> {
    pub fn contents(&self) -> Arc<T> {
        self.contents.read().clone()
    }

    /// No lock is held while the file is parsed, so no mail waits for that.
    fn read(&self) -> Result<Vec<String>, String> {
        let mut reading = Reading::default();
        let parsed = (self.parse)(&self.path, &mut reading);
        let replaced = parsed.map(|new| std::mem::replace(&mut *self.contents.write(), Arc::new(new)));
        let error = replaced.err();
        let mut state = self.state.lock();
        state.stamps = reading.stamps;
        state.change = None;
        state.is_loaded |= error.is_none();
        state.error = error.clone();
        error.map_or(Ok(reading.warnings), Err)
    }

    fn has_settled_change(&self, now: Instant) -> bool {
        let (paths, as_read): (Vec<PathBuf>, Vec<Stamp>) = self.state.lock().stamps.iter().cloned().unzip();
        let current: Vec<Stamp> = paths.iter().map(|path| stamp_of(path)).collect();
        if current == as_read {
            return false;
        }
        let mut state = self.state.lock();
        match &state.change {
            Some((stamps, since)) if *stamps == current => now.duration_since(*since) >= SETTLE,
            _ => {
                state.change = Some((current, now));
                false
            }
        }
    }
}

impl<T: Send + Sync + 'static> Watched for WatchedFile<T> {
    fn path(&self) -> &Path {
        &self.path
    }

    fn load(&self) -> Result<Vec<String>, String> {
        let is_loaded = self.state.lock().is_loaded;
        if is_loaded { Ok(Vec::new()) } else { self.read() }
    }

    fn refresh(&self, now: Instant) -> Option<Result<Vec<String>, String>> {
        self.has_settled_change(now).then(|| self.read())
    }

    fn error(&self) -> Option<String> {
        self.state.lock().error.clone()
    }
}

impl<T> fmt::Debug for WatchedFile<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}
