//! The drop folder. A file's name says how far it has got, and names that are not ours are left alone.

use std::fs::{self, DirEntry, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::clock::Timestamp;
use crate::text::hex;

/// Anyone may add a file, and nobody may list them or remove another's. Files get the folder's group.
const MODE: u32 = 0o3733;
const MAX_COUNTED: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Being written, or left by a command that was killed.
    Partial,
    Fresh,
    /// The relay has begun on it, and tries again at this time if it is still there.
    Taken(Timestamp),
    Refused,
}

impl Stage {
    /// Nobody can guess it, and so nobody can put something else in its place.
    pub fn new_name(self) -> io::Result<String> {
        let mut random = [0; 12];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| io::Error::other("no random numbers"))?;
        let prefix = match self {
            Self::Partial => "part".into(),
            Self::Fresh => "mail".into(),
            Self::Taken(again_at) => format!("taken.{}", again_at.millis()),
            Self::Refused => "refused".into(),
        };
        Ok(format!("{prefix}.{}", hex(&random)))
    }

    fn of(entry: &DirEntry) -> Option<Self> {
        match entry.file_name().to_str()?.split_once('.')? {
            ("part", _) => Some(Self::Partial),
            ("mail", _) => Some(Self::Fresh),
            ("taken", rest) => Some(Self::Taken(Timestamp::from_millis(rest.split_once('.')?.0.parse().ok()?))),
            ("refused", _) => Some(Self::Refused),
            _ => None,
        }
    }

    pub fn is_waiting(self) -> bool {
        matches!(self, Self::Fresh | Self::Taken(_))
    }
}

/// A folder that is there keeps its mode.
pub fn create(folder: &Path) -> io::Result<()> {
    if !folder.try_exists()? {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(MODE))?;
    }
    Ok(())
}

pub fn entries(folder: &Path) -> io::Result<impl Iterator<Item = (Stage, DirEntry)>> {
    Ok(fs::read_dir(folder)?.flatten().filter_map(|entry| Some((Stage::of(&entry)?, entry))))
}

/// Of the entry itself, if it is a link.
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
        backlog.refused += u64::from(stage == Stage::Refused);
        if stage.is_waiting() && entry.file_type().is_ok_and(|kind| kind.is_file()) {
            backlog.waiting += 1;
            backlog.oldest_at = crate::clock::earliest(backlog.oldest_at, written_at(&entry));
        }
    }
    Ok(backlog)
}
