//! Taking one message from standard input.

use std::io::{BufRead, Read};

use mail_builder::headers::Header as _;

use super::drop_file::{Addressed, DropRequest, Dropbox};
use super::flags::{self, Flags};
use super::{SendmailError, own_address, user_name};
use crate::format::printable;
use crate::mail::{LineMender, header};
use crate::spool::MAX_HEADER;

/// How much input is handled at once, so that a large message is never all in memory.
const PIECE: u64 = 64 * 1024;

pub fn submit(flags: &Flags, dropbox: &Dropbox, input: impl BufRead) -> Result<(), SendmailError> {
    if flags.recipients.is_empty() && !flags.takes_header_recipients {
        return Err(SendmailError::Usage("name the recipients, or give -t to take them from the header".into()));
    }
    let mut lines =
        Lines { input, ends_at_dot: !flags.ignores_dots, mender: Some(LineMender::default()), is_mid_line: false };
    let mut start = Vec::new();
    while start.len() < MAX_HEADER && !header::has_ended(&start) {
        let Some(more) = lines.next()? else { break };
        start.extend(more);
    }
    header::mend_start(&mut start);
    if header::length(&start) >= MAX_HEADER {
        return Err(SendmailError::BadMessage("the header is larger than 256 KiB".into()));
    }
    let mut writer = dropbox.begin(&request(flags, &start)?)?;
    writer.write(&named_author(flags, &start))?;
    writer.write(&start)?;
    while let Some(more) = lines.next()? {
        writer.write(&more)?;
    }
    writer.commit()
}

struct Lines<R> {
    input: R,
    ends_at_dot: bool,
    /// `None` after the end.
    mender: Option<LineMender>,
    is_mid_line: bool,
}

impl<R: BufRead> Lines<R> {
    /// Some whole lines, each with CRLF.
    fn next(&mut self) -> Result<Option<Vec<u8>>, SendmailError> {
        let Some(mender) = &mut self.mender else { return Ok(None) };
        let mut line = Vec::new();
        while (mender.ready().len() as u64) < PIECE {
            line.clear();
            self.input.by_ref().take(PIECE).read_until(b'\n', &mut line).map_err(SendmailError::Input)?;
            let is_lone_dot = !self.is_mid_line && matches!(&line[..], b"." | b".\n" | b".\r\n");
            if line.is_empty() || (self.ends_at_dot && is_lone_dot) {
                return Ok(self.mender.take().map(|mut mender| mender.finish()));
            }
            self.is_mid_line = !line.ends_with(b"\n");
            mender.push(&line);
        }
        Ok(Some(mender.take()))
    }
}

fn request(flags: &Flags, message: &[u8]) -> Result<DropRequest, SendmailError> {
    let mut addresses = flags.recipients.clone();
    if flags.takes_header_recipients {
        // Mail that is passed on must not go to its first recipients again (RFC 5322 §3.6.6).
        let resent = ["Resent-To", "Resent-Cc", "Resent-Bcc"];
        let is_resent = header::fields(message).any(|field| field.is_any(&resent));
        let names = if is_resent { resent } else { ["To", "Cc", "Bcc"] };
        for field in header::fields(message).filter(|field| field.is_any(&names)) {
            addresses.extend(flags::addresses(field.value()));
        }
    }
    let (addresses, bad_addresses): (Vec<String>, Vec<String>) =
        addresses.into_iter().partition(|text| flags::is_address(text));
    if addresses.is_empty() {
        let problem = match bad_addresses.first() {
            Some(bad) => format!("{:?} is a bad address", printable(bad, 200)),
            None => "the header names no recipient in To, Cc or Bcc".into(),
        };
        let is_in_header = flags.takes_header_recipients;
        return Err(if is_in_header { SendmailError::BadMessage(problem) } else { SendmailError::Usage(problem) });
    }
    let addressed = |address: String| Addressed { address, notify: flags.notify.clone(), orcpt: None };
    Ok(DropRequest {
        recipients: addresses.into_iter().map(addressed).collect(),
        bad_addresses,
        ..flags.request.clone()
    })
}

/// The From field that -F asks for, if the message has none.
fn named_author(flags: &Flags, message: &[u8]) -> Vec<u8> {
    let has_author = header::fields(message).any(|field| field.is("From"));
    let Some(name) = &flags.full_name else { return Vec::new() };
    if name.is_empty() || has_author {
        return Vec::new();
    }
    let sender = flags.request.sender.clone().filter(|sender| !sender.is_empty());
    let address = sender.unwrap_or_else(|| own_address(&user_name(rustix::process::geteuid().as_raw())));
    let mut field = b"From: ".to_vec();
    mail_builder::headers::address::Address::new_address(Some(printable(name, 200)), address)
        .write_header(&mut field, 6);
    // Text that begins with a space would be taken for more of this field.
    if header::length(message) == 0 && !message.starts_with(b"\r\n") {
        field.extend(b"\r\n");
    }
    field
}
