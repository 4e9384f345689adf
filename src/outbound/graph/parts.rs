//! Finding a large message's MIME parts as it streams by. mail-parser would need all of it in memory,
//! so it reads only their headers.
//!
//! `Scanner` takes lines in order. A boundary line ends the current leaf and, unless it closes its multipart, starts a
//! part's header. An empty line ends that header, and the part becomes an open multipart or the current leaf.

use std::ops::Range;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use mail_parser::decoders::quoted_printable::quoted_printable_decode;
use mail_parser::{MessageParser, MimeHeaders};

use crate::format::printable;

/// Bounds the scanner's memory. Later parts are not recorded, and so stay in the message.
const MAX_PARTS: usize = 1000;
/// Bounds the number of boundaries that a line is compared with.
const MAX_DEPTH: usize = 20;
/// Bounds the memory for one part's header. Later header lines are ignored.
const MAX_PART_HEADER: usize = 16 * 1024;

/// A part with no parts in it.
#[derive(Clone, Default)]
pub struct Leaf {
    /// The part with its boundary line and header. This range and `body` are offsets in the content.
    pub whole: Range<u64>,
    pub body: Range<u64>,
    /// The boundary and start offset of the enclosing multipart. `None` for the message itself.
    pub parent: Option<(String, u64)>,
    pub is_text: bool,
    pub name: String,
    pub content_type: String,
    pub content_id: Option<String>,
    pub is_inline: bool,
    pub decoder: Decoder,
}

#[derive(Default)]
pub struct Scanner {
    pub leaves: Vec<Leaf>,
    pub length: u64,
    /// The multiparts that are open, the outermost first.
    parents: Vec<(String, u64)>,
    /// The start offset, and the header so far, of the part whose header is being read.
    header: Option<(u64, Vec<u8>)>,
    leaf: Option<Leaf>,
}

impl Scanner {
    pub fn new(header: &[u8]) -> Self {
        let mut scanner = Self::default();
        // The content begins with the empty line.
        scanner.begin_part(header, 0, 2);
        scanner
    }

    /// Takes whole lines.
    pub fn scan(&mut self, lines: &[u8]) {
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            let start = self.length;
            self.length += line.len() as u64;
            if let Some((depth, is_last)) = self.boundary_in(line) {
                // The line end before a boundary belongs to it (RFC 2046 §5.1.1).
                self.end_leaf(start, start.saturating_sub(2));
                if is_last {
                    self.parents.truncate(depth);
                    self.header = None;
                } else {
                    self.parents.truncate(depth + 1);
                    self.header = Some((start, Vec::new()));
                }
            } else if line == b"\r\n"
                && let Some((start, header)) = self.header.take()
            {
                self.begin_part(&header, start, self.length);
            } else if let Some((_, header)) = &mut self.header
                && header.len() < MAX_PART_HEADER
            {
                header.extend_from_slice(line);
            }
        }
    }

    pub fn finish(&mut self) {
        self.end_leaf(self.length, self.length);
    }

    /// If `line` is a boundary: the depth of its multipart, and whether the line closes that multipart.
    fn boundary_in(&self, line: &[u8]) -> Option<(usize, bool)> {
        let text = line.strip_prefix(b"--")?.trim_ascii_end();
        for (depth, (boundary, _)) in self.parents.iter().enumerate().rev() {
            let Some(rest) = text.strip_prefix(boundary.as_bytes()) else { continue };
            if rest.is_empty() {
                return Some((depth, false));
            }
            if rest == b"--" {
                return Some((depth, true));
            }
        }
        None
    }

    fn end_leaf(&mut self, whole_end: u64, body_end: u64) {
        let Some(mut leaf) = self.leaf.take() else { return };
        if self.leaves.len() < MAX_PARTS {
            leaf.whole.end = whole_end;
            leaf.body.end = body_end.max(leaf.body.start);
            self.leaves.push(leaf);
        }
    }

    fn begin_part(&mut self, header: &[u8], start: u64, body_start: u64) {
        let header = [b"MIME-Version: 1.0\r\n", header, b"\r\n"].concat();
        let parsed = MessageParser::default().parse_headers(&header).unwrap_or_default();
        let Some(part) = parsed.parts.first() else { return };
        let written = part.content_type();
        let kind = written.map_or("text/plain".into(), |kind| {
            format!("{}/{}", kind.ctype(), kind.subtype().unwrap_or("plain")).to_lowercase()
        });
        // What is signed or encrypted cannot be taken apart, and so is no leaf.
        if ["multipart/signed", "multipart/encrypted"].contains(&&*kind)
            || (kind.contains("pkcs7-mime") && self.parents.is_empty())
        {
            return;
        }
        if kind.starts_with("multipart/")
            && let Some(boundary) = written.and_then(|kind| kind.attribute("boundary"))
        {
            if self.parents.len() < MAX_DEPTH {
                self.parents.push((boundary.to_owned(), start));
            }
            return;
        }
        let is_attachment = part.content_disposition().is_some_and(|disposition| disposition.is_attachment());
        let usual_name = match &*kind {
            "text/plain" => "message.txt",
            "text/html" => "message.html",
            "message/rfc822" => "message.eml",
            _ => "attachment",
        };
        let decoder = match part.content_transfer_encoding().unwrap_or_default().trim().to_lowercase().as_str() {
            "base64" => Decoder::Base64(Vec::new()),
            "quoted-printable" => Decoder::QuotedPrintable,
            _ => Decoder::Plain,
        };
        self.leaf = Some(Leaf {
            whole: start..start,
            body: body_start..body_start,
            parent: self.parents.last().cloned(),
            is_text: kind.starts_with("text/") && !is_attachment && part.attachment_name().is_none(),
            name: printable(part.attachment_name().unwrap_or(usual_name), 255),
            content_type: printable(&kind, 255),
            content_id: part.content_id().map(|id| printable(id, 255)),
            is_inline: part.content_id().is_some() && !is_attachment,
            decoder,
        });
    }
}

#[derive(Clone, Default)]
pub enum Decoder {
    #[default]
    Plain,
    /// With the digits that make no whole group yet.
    Base64(Vec<u8>),
    QuotedPrintable,
}

const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::RequireNone),
);

impl Decoder {
    /// Takes whole lines, and then `None` at the end.
    pub fn decode(&mut self, lines: Option<&[u8]>, output: &mut Vec<u8>) {
        match self {
            Self::Plain => output.extend_from_slice(lines.unwrap_or_default()),
            Self::QuotedPrintable => {
                for line in lines.unwrap_or_default().split_inclusive(|byte| *byte == b'\n') {
                    output.extend(quoted_printable_decode(line).unwrap_or_else(|| line.to_vec()));
                }
            }
            // Some senders pad each line by itself.
            Self::Base64(digits) => {
                for run in lines.unwrap_or(b"=").split_inclusive(|byte| *byte == b'=') {
                    digits.extend(run.iter().filter(|byte| byte.is_ascii_alphanumeric() || b"+/".contains(byte)));
                    let is_padded = run.ends_with(b"=");
                    let whole = if is_padded && digits.len() % 4 != 1 { digits.len() } else { digits.len() / 4 * 4 };
                    output.extend(LENIENT.decode(&digits[..whole]).unwrap_or_default());
                    digits.drain(..if is_padded { digits.len() } else { whole });
                }
            }
        }
    }
}
