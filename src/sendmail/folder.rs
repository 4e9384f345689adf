//! The drop folder. A file's name says how far it has got, and names that are not ours are left alone.

use std::fs::{self, DirEntry, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::clock::Timestamp;
use crate::format::hex;

/// Anyone may add a file, and nobody may list them or remove another's. Files get the folder's group.
const MODE: u32 = 0o3733;
/// Bounds the time that `backlog` takes on a flooded folder.
const MAX_COUNTED: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileStage {
    /// Being written, or left by a command that was killed.
    Partial,
    Fresh,
    /// The relay has begun on the file, and has finished `done` recipients. It tries again at `again_at` if the file
    /// stays.
    Taken {
        again_at: Timestamp,
        done: usize,
    },
    Refused,
}

impl FileStage {
    /// A random file name for this stage. Nobody can guess the name, so nobody can put another file in its place.
    pub fn new_name(self) -> io::Result<String> {
        let mut random = [0; 12];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| io::Error::other("no random numbers"))?;
        let prefix = match self {
            Self::Partial => "part".into(),
            Self::Fresh => "mail".into(),
            Self::Taken { again_at, done } => format!("taken.{}.{done}", again_at.millis()),
            Self::Refused => "refused".into(),
        };
        Ok(format!("{prefix}.{}", hex(&random)))
    }

    fn of(entry: &DirEntry) -> Option<Self> {
        match entry.file_name().to_str()?.split_once('.')? {
            ("part", _) => Some(Self::Partial),
            ("mail", _) => Some(Self::Fresh),
            ("taken", rest) => {
                let (numbers, _random) = rest.rsplit_once('.')?;
                let (millis, done) = numbers.split_once('.').unwrap_or((numbers, "0"));
                Some(Self::Taken { again_at: Timestamp::from_millis(millis.parse().ok()?), done: done.parse().ok()? })
            }
            ("refused", _) => Some(Self::Refused),
            _ => None,
        }
    }

    pub fn is_waiting(self) -> bool {
        matches!(self, Self::Fresh | Self::Taken { .. })
    }

    pub fn recipients_done(self) -> usize {
        if let Self::Taken { done, .. } = self { done } else { 0 }
    }
}

/// Creates the drop folder. An existing folder keeps its mode.
pub fn create(folder: &Path) -> io::Result<()> {
    if !folder.try_exists()? {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(MODE))?;
    }
    Ok(())
}

/// Held by the one relay that takes mail from a folder.
pub struct Lock {
    folder: fs::File,
}

impl Lock {
    /// `None` while another relay holds the lock.
    pub fn take(folder: &Path) -> io::Result<Option<Self>> {
        let folder = fs::File::open(folder)?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(Self { folder })),
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    /// False once a reload has named another folder, or this one has been made anew.
    pub fn is_for(&self, folder: &Path) -> io::Result<bool> {
        let identity = |facts: fs::Metadata| (facts.dev(), facts.ino());
        Ok(identity(self.folder.metadata()?) == identity(folder.metadata()?))
    }
}

pub fn entries(folder: &Path) -> io::Result<impl Iterator<Item = (FileStage, DirEntry)>> {
    Ok(fs::read_dir(folder)?.flatten().filter_map(|entry| Some((FileStage::of(&entry)?, entry))))
}

/// When the entry was last modified. A link is not followed.
pub fn written_at(entry: &DirEntry) -> Option<Timestamp> {
    Some(Timestamp::of(entry.metadata().ok()?.modified().ok()?))
}

#[derive(Clone, Copy, Default)]
pub struct Backlog {
    pub waiting: u64,
    pub oldest_at: Option<Timestamp>,
    pub refused: u64,
}

/// Stops counting at 10,000. Blocks.
pub fn backlog(folder: &Path) -> io::Result<Backlog> {
    let mut backlog = Backlog::default();
    for (stage, entry) in entries(folder)?.take(MAX_COUNTED) {
        backlog.refused += u64::from(stage == FileStage::Refused);
        if stage.is_waiting() && entry.file_type().is_ok_and(|kind| kind.is_file()) {
            backlog.waiting += 1;
            backlog.oldest_at = crate::clock::earliest(backlog.oldest_at, written_at(&entry));
        }
    }
    Ok(backlog)
}
