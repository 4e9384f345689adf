//! Values that are never printed.

use std::fmt;

use super::reader::{Result, Secrets, Table, Value};

#[derive(Clone, Default, PartialEq, serde::Deserialize)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

/// Reads `key`, `key_file` or `key_env`.
pub fn read(table: &Table<'_>, key: &str) -> Result<Option<Secret>> {
    match table.one_of(&[key, &format!("{key}_file"), &format!("{key}_env")])? {
        Some(value) if value.source.secrets == Secrets::Skip => Ok(Some(Secret::default())),
        value => value.as_ref().map(fetch).transpose(),
    }
}

/// Reads a secret's file, and records the path so that the relay watches the file for changes.
pub fn read_file(value: &Value<'_>) -> Result<String> {
    let path = value.path()?;
    value.source.secret_files.borrow_mut().push(path.clone());
    let text = std::fs::read_to_string(&path)
        .map_err(|error| value.quiet_error(format!("cannot read {} {}: {error}", value.key, path.display())))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn fetch(value: &Value<'_>) -> Result<Secret> {
    let key = value.key;
    let text = if key.ends_with("_file") {
        read_file(value)?.trim_end_matches(['\r', '\n']).to_owned()
    } else if key.ends_with("_env") {
        let name = value.text()?;
        std::env::var(name)
            .map_err(|_| value.quiet_error(format!("{key} names {name}, which is not set in the environment")))?
    } else {
        value.exact_text()?.to_owned()
    };
    if text.is_empty() || text.contains(['\r', '\n', '\0']) {
        return Err(value.quiet_error(format!("{key} must give one line of text, and not an empty one")));
    }
    Ok(Secret(text))
}
