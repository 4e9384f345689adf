//! A whole message as a mail program would show it: its header fields, text, HTML and attachments.

use std::borrow::Cow;

use mail_parser::decoders::base64::base64_decode;
use mail_parser::decoders::quoted_printable::quoted_printable_decode;
use mail_parser::{Encoding, MessageParser, MessagePart, MimeHeaders, PartType};
use serde::Serialize;

use super::header;

/// The parser keeps about 100 bytes for each header line of a part. 50 MB of base64 has 700,000 lines.
const MAX_LINES: usize = 1_000_000;
/// Each level of nesting needs a Content-Type field, and takes stack.
const MAX_PARTS: usize = 500;

#[derive(Debug, thiserror::Error)]
#[error("the message has over a million lines or 500 parts, which is too much to show; download it instead")]
pub struct TooComplex;

#[derive(Serialize)]
pub struct Parts {
    pub headers: Vec<DecodedField>,
    pub text: Option<String>,
    /// As the sender wrote it, so it may be hostile.
    pub html: Option<String>,
    pub attachments: Vec<Attachment>,
}

#[derive(Serialize)]
pub struct DecodedField {
    pub name: String,
    pub value: String,
}

#[derive(Serialize)]
pub struct Attachment {
    /// Its place among the attachments.
    pub number: usize,
    pub name: Option<String>,
    pub content_type: String,
    /// What the HTML calls it, if it is an inline image.
    pub content_id: Option<String>,
    pub size: usize,
}

pub fn parts(message: &[u8]) -> Result<Parts, TooComplex> {
    let parsed = parse(message)?;
    let decoded = |field: header::Field<'_>| DecodedField { name: field.name().into(), value: field.text() };
    let plain = parsed
        .text_bodies()
        .filter_map(|part| if let PartType::Text(text) = &part.body { Some(&**text) } else { None });
    let html = parsed
        .html_bodies()
        .filter_map(|part| if let PartType::Html(html) = &part.body { Some(&**html) } else { None });
    Ok(Parts {
        headers: header::fields(message).map(decoded).collect(),
        text: joined(plain.collect()),
        html: joined(html.collect()),
        attachments: parsed.attachments().enumerate().map(|(number, part)| describe(number, part, message)).collect(),
    })
}

/// The decoded bytes of the attachment with this number.
pub fn attachment(message: &[u8], number: usize) -> Result<Option<Vec<u8>>, TooComplex> {
    Ok(parse(message)?.attachments().nth(number).map(|part| bytes_of(part, message).into_owned()))
}

fn parse(message: &[u8]) -> Result<mail_parser::Message<'_>, TooComplex> {
    let lines = || message.split(|byte| *byte == b'\n');

    if lines().count() > MAX_LINES || lines().filter(|line| is_content_type(line)).count() > MAX_PARTS {
        return Err(TooComplex);
    }
    let parsed = MessageParser::new().with_mime_headers().default_header_ignore().parse(message).unwrap_or_default();
    if parsed.parts.len() > MAX_PARTS { Err(TooComplex) } else { Ok(parsed) }
}

/// The parser converts text to UTF-8, but a text file must be saved in the character set that it was sent in.
fn bytes_of<'a>(part: &'a MessagePart<'_>, message: &'a [u8]) -> Cow<'a, [u8]> {
    let raw = message.get(part.offset_body as usize..part.offset_end as usize);
    let as_sent = match (raw, part.encoding) {
        _ if !part.is_text() => None,
        (raw, Encoding::None) => raw.map(Cow::Borrowed),
        (raw, Encoding::Base64) => raw.and_then(base64_decode).map(Cow::Owned),
        (raw, Encoding::QuotedPrintable) => raw.and_then(quoted_printable_decode).map(Cow::Owned),
    };
    as_sent.unwrap_or(Cow::Borrowed(part.contents()))
}

/// The parser skips white space within a field's name, and so must this.
fn is_content_type(line: &[u8]) -> bool {
    const NAME: &[u8] = b"content-type";
    let letters = line.iter().filter(|byte| !byte.is_ascii_whitespace() && **byte != b':');
    letters.map(u8::to_ascii_lowercase).take(NAME.len()).eq(NAME.iter().copied())
}

fn joined(texts: Vec<&str>) -> Option<String> {
    (!texts.is_empty()).then(|| texts.join("\n"))
}

fn describe(number: usize, part: &MessagePart<'_>, message: &[u8]) -> Attachment {
    let content_type = part.content_type().and_then(|kind| Some(format!("{}/{}", kind.ctype(), kind.subtype()?)));
    Attachment {
        number,
        name: part.attachment_name().map(str::to_owned),
        content_type: content_type.unwrap_or_else(|| "application/octet-stream".into()),
        content_id: part.content_id().map(str::to_owned),
        size: bytes_of(part, message).len(),
    }
}
