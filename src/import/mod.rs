//! Writing a config from another server's. What cannot be carried over becomes a comment.

mod james;
mod postfix;
mod sheet;

use std::path::Path;

pub use james::james;
pub use postfix::postfix;

use crate::config::ConfigError;

/// Each file is read whole into memory, so a larger file is refused.
const MAX_FILE: u64 = 32 << 20;

/// Reads a file, and tolerates invalid UTF-8: comments are often in an old character set, and settings are ASCII.
fn read_text(path: &Path) -> Result<String, ConfigError> {
    let unread = |problem: String| ConfigError::new(format!("cannot read {}: {problem}", path.display()));
    let facts = path.metadata().map_err(|error| unread(error.to_string()))?;
    if !facts.is_file() || facts.len() > MAX_FILE {
        return Err(unread("it is not a file of at most 32 MiB".into()));
    }
    let bytes = std::fs::read(path).map_err(|error| unread(error.to_string()))?;
    if bytes.contains(&0) {
        return Err(unread("it is not text; if it is UTF-16, save it as UTF-8".into()));
    }
    let text = String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned();
    // In a file whose lines end in LF, a lone CR ends no line, and so must not end a comment.
    let has_only_cr = !text.trim_end().contains('\n');
    Ok(if has_only_cr { text.replace('\r', "\n") } else { text })
}
