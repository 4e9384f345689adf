//! One message in the drop folder: a line with the file's length, the envelope as a line of JSON, and the message.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::SendmailError;
use super::folder::FileStage;
use crate::format::{is_unprintable, printable};
use crate::mail::{Address, Envelope, LocalNames, Notify, Recipient, Return};

const MARK: &str = "respool-drop-1 ";
/// Bounds what the relay reads into memory from a file that any user may have written.
const MAX_ENVELOPE: u64 = 1 << 20;

/// Bounds the size of the bounce.
const MAX_BAD_ADDRESSES: usize = 100;

/// What the submitter asks for. A bare name is completed by the relay, which knows the host name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DropRequest {
    /// `None` means the file's owner, and an empty string means `<>`.
    pub sender: Option<String>,
    pub recipients: Vec<Addressed>,
    /// What was named as a recipient and is no address. The sender gets a bounce for these.
    #[serde(default)]
    pub bad_addresses: Vec<String>,
    pub ret: Option<String>,
    pub envid: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Addressed {
    pub address: String,
    pub notify: Option<String>,
    pub orcpt: Option<String>,
}

impl DropRequest {
    /// Any user can write a file by hand, so nothing in it is trusted. `None` if it is no envelope.
    pub fn envelope(&self, user: &str) -> Option<(Envelope, Vec<Recipient>)> {
        let sender = match self.sender.clone().unwrap_or_else(|| super::own_address(user)).as_str() {
            "" => None,
            text => Some(Address::parse(text, LocalNames::OF_BARE_NAME)?),
        };
        let plain = |text: &Option<String>, most: usize| {
            text.clone().filter(|text| (1..=most).contains(&text.len()) && !text.contains(is_unprintable))
        };
        let recipient = |to: &Addressed| {
            Some(Recipient {
                notify: to.notify.as_deref().and_then(Notify::parse),
                orcpt: plain(&to.orcpt, Recipient::MAX_ORCPT).filter(|orcpt| orcpt.contains(';')),
                ..Recipient::plain(Address::parse(&to.address, LocalNames::OF_BARE_NAME)?)
            })
        };
        let mut recipients: Vec<Recipient> = self.recipients.iter().map(recipient).collect::<Option<_>>()?;
        let mut named = std::collections::HashSet::new();
        recipients.retain(|to| named.insert(to.address.to_string()));
        let mut addresses = sender.iter().chain(recipients.iter().map(|to| &to.address));
        let envelope = Envelope {
            smtputf8: addresses.any(|address| address.to_ascii().is_none()),
            sender,
            ret: self.ret.as_deref().and_then(Return::parse),
            envid: plain(&self.envid, 100).filter(|id| id.is_ascii()),
            user: Some(user.into()),
            ..Envelope::default()
        };
        if recipients.is_empty() {
            return None;
        }
        Some((envelope, recipients))
    }

    /// Each bad address in quotes, so that a bounce can name it, with the reply that an SMTP client would have got.
    pub fn refusals(&self) -> Vec<(Recipient, String)> {
        let quoted = |text: &String| format!("\"{}\"", printable(text, 100).replace(['"', '\\'], ""));
        let addresses = self.bad_addresses.iter().filter_map(|text| Address::parse(&quoted(text), "invalid"));
        addresses
            .take(MAX_BAD_ADDRESSES)
            .map(|address| (Recipient::plain(address), "501 5.1.3 Bad recipient address".into()))
            .collect()
    }
}

/// Where mail is left, and how large it may be.
pub struct Dropbox {
    pub folder: PathBuf,
    pub message_size: u64,
}

/// A file that is being written. It is removed unless it is committed.
pub struct DropWriter<'a> {
    dropbox: &'a Dropbox,
    path: PathBuf,
    file: BufWriter<File>,
    message_size: u64,
}

impl Dropbox {
    pub fn begin(&self, request: &DropRequest) -> Result<DropWriter<'_>, SendmailError> {
        let envelope = serde_json::to_string(request).map_err(|error| self.failure(error.into()))?;
        if envelope.len() as u64 >= MAX_ENVELOPE {
            return Err(SendmailError::BadMessage("there are too many recipients; send it to fewer at a time".into()));
        }
        self.create(&envelope).map_err(|error| self.failure(error))
    }

    fn create(&self, envelope: &str) -> io::Result<DropWriter<'_>> {
        let path = self.folder.join(FileStage::Partial.new_name()?);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        // Cron may take days to finish a message. The lock tells the relay that it is not abandoned.
        file.lock()?;
        // The relay reads it as a member of the folder's group, whatever the caller's umask is.
        file.set_permissions(Permissions::from_mode(0o640))?;
        let mut writer = DropWriter { dropbox: self, path, file: BufWriter::new(file), message_size: 0 };
        writeln!(writer.file, "{}{envelope}", first_line(0))?;
        Ok(writer)
    }

    fn failure(&self, error: io::Error) -> SendmailError {
        let advice = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
                "; it must be the relay's `[sendmail] directory`, with mode 3733"
            }
            io::ErrorKind::ReadOnlyFilesystem => {
                "; if systemd sandboxes the caller, add it to that unit's ReadWritePaths"
            }
            _ => "",
        };
        SendmailError::NotStored(format!("cannot write in {}: {error}{advice}", self.folder.display()))
    }
}

fn first_line(length: u64) -> String {
    format!("{MARK}{length:020}\n")
}

impl DropWriter<'_> {
    pub fn write(&mut self, text: &[u8]) -> Result<(), SendmailError> {
        self.message_size += text.len() as u64;
        if self.message_size > self.dropbox.message_size {
            let limit = bytesize::ByteSize(self.dropbox.message_size);
            return Err(SendmailError::BadMessage(format!("the message is larger than the limit of {limit}")));
        }
        self.file.write_all(text).map_err(|error| self.dropbox.failure(error))
    }

    /// Returns once the message is on disk.
    pub fn commit(mut self) -> Result<(), SendmailError> {
        self.publish().map_err(|error| self.dropbox.failure(error))
    }

    fn publish(&mut self) -> io::Result<()> {
        self.file.flush()?;
        let file = self.file.get_ref();
        let folder = &self.dropbox.folder;
        file.write_all_at(first_line(file.metadata()?.len()).as_bytes(), 0)?;
        file.sync_all()?;
        fs::rename(&self.path, folder.join(FileStage::Fresh.new_name()?))?;
        // Only its owner can open the folder. On ext4, XFS and btrfs a file's sync covers its new name too.
        File::open(folder).as_ref().unwrap_or(file).sync_all()
    }
}

impl Drop for DropWriter<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A whole file, as the relay finds it.
pub struct Dropped {
    pub owner: u32,
    pub request: DropRequest,
    pub file: File,
    /// Where in the file the message is.
    pub message: std::ops::Range<u64>,
}

/// Neither follows a link nor waits for a pipe.
pub fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

impl Dropped {
    /// Reads a drop file. An error of the kind `InvalidData` means that the file is not valid mail.
    pub fn read(path: &Path) -> io::Result<Self> {
        let require = |holds: bool, problem: &str| {
            if holds { Ok(()) } else { Err(io::Error::new(io::ErrorKind::InvalidData, problem)) }
        };
        require(path.symlink_metadata()?.is_file(), "it is not a plain file")?;
        let file = open(path)?;
        let facts = file.metadata()?;
        // A hard link, or a file that others can write, would let one user send mail in another's name.
        require(facts.is_file() && facts.nlink() == 1, "it is a link")?;
        require(facts.mode() & 0o022 == 0, "others than its owner can write it")?;
        let mut reader = BufReader::new(file).take(MAX_ENVELOPE + 64);
        let mut start = Vec::new();
        let first = reader.read_until(b'\n', &mut start)?;
        require(start.starts_with(MARK.as_bytes()), "sendmail did not write it")?;
        require(start == first_line(facts.len()).as_bytes(), "it is not whole")?;
        reader.read_until(b'\n', &mut start)?;
        let request = serde_json::from_slice(&start[first..]);
        require(request.is_ok(), "it has no envelope")?;
        let message = facts.len().min(start.len() as u64)..facts.len();
        Ok(Self { owner: facts.uid(), request: request?, file: reader.into_inner().into_inner(), message })
    }
}
