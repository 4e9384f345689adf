//! Opening the files of a SQLite repository. Root runs commands on them, and whoever can write
//! their folder must not be able to lead root to another file.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

/// Refuses a link of either kind, a pipe and a device. A new file is private.
pub fn open_plain(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let not_plain = || io::Error::other(format!("{} is a link, or not a plain file; remove it", path.display()));
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = match options.mode(0o600).custom_flags(flags.bits().cast_signed()).open(path) {
        Err(_) if path.is_symlink() => return Err(not_plain()),
        opened => opened?,
    };
    let facts = file.metadata()?;
    if !facts.is_file() || facts.nlink() > 1 {
        return Err(not_plain());
    }
    Ok(file)
}

/// The database itself may be behind a link. Another user's link is followed only to that user's own file.
pub fn follow_safe_link(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    // As many as Linux follows.
    for _ in 0..40 {
        let Ok(target) = path.read_link() else { break };
        let owner = path.symlink_metadata()?.uid();
        let is_trusted = [0, rustix::process::geteuid().as_raw()].contains(&owner);
        if !is_trusted && !path.metadata().is_ok_and(|file| file.uid() == owner) {
            return Err(io::Error::other("it is a link whose owner does not own the file that it leads to"));
        }
        path = path.parent().unwrap_or(Path::new("")).join(target);
    }
    Ok(path)
}
