//! The format of list files: one entry a line, and `#` comments.
//!
//! A Postfix access table reads as a list too, provided that all its lines have the same action.

use std::path::Path;

use super::watched::{Reading, lines_of, require_utf8};
use crate::format::{printable, sha256};

pub struct Entry<'a> {
    pub text: &'a str,
    /// For a line of an access table, whose keys have Postfix's meaning.
    pub action: Option<&'static str>,
}

/// Gives each entry to `add`, and then a digest of the file.
pub fn read(
    path: &Path,
    reading: &mut Reading,
    mut add: impl FnMut(Entry<'_>) -> Result<(), String>,
) -> Result<Vec<u8>, String> {
    let text = reading.text_of(path)?;
    let mut first_action = None;
    for (number, line) in lines_of(&text) {
        let added = entry_of(line).and_then(|entry| {
            first_action = first_action.or(entry.action);
            if entry.action.is_some() && entry.action != first_action {
                return Err("its action differs from that of an earlier line; a list can have only one".into());
            }
            add(entry)
        });
        added
            .map_err(|problem| format!("{}:{number}: {:?}: {problem}", path.display(), printable(line.trim(), 100)))?;
    }
    Ok(sha256(text.as_bytes()).as_ref().to_vec())
}

fn entry_of(line: &str) -> Result<Entry<'_>, String> {
    require_utf8(line)?;
    let mut words = line.split_whitespace();
    let text = words.next().unwrap_or_default().trim_end_matches(',');
    let action = words.next().map(|word| action_of(word).ok_or("write one entry on each line")).transpose()?;
    Ok(Entry { text, action })
}

/// See access(5).
fn action_of(word: &str) -> Option<&'static str> {
    let is_code = word.len() == 3 && word.bytes().all(|byte| byte.is_ascii_digit());
    match word.to_ascii_uppercase().as_str() {
        "OK" | "PERMIT" => Some("OK"),
        "REJECT" => Some("REJECT"),
        _ if is_code && word.starts_with('5') => Some("REJECT"),
        "DEFER" => Some("DEFER"),
        _ if is_code && word.starts_with('4') => Some("DEFER"),
        "DISCARD" => Some("DISCARD"),
        "HOLD" => Some("HOLD"),
        _ => None,
    }
}
