//! The config that is being written.
//!
//! A `Sheet` collects TOML tables, and three lists of notes that become the comment at the top: first steps,
//! advice, and settings left out. A note appears once, in the list that got it first. `finish` returns only a
//! config that respool can parse.

use std::collections::HashSet;
use std::path::Path;

use serde_json::Value;

use crate::config::{Config, ConfigError, Loader, Secrets};
use crate::format::printable;

const PACKAGED_HOME: &str = "/var/lib/respool";

/// One TOML table. Its values are JSON's, whose strings, numbers and lists are written alike.
#[derive(Clone, Debug, PartialEq)]
pub struct TomlTable {
    pub heading: String,
    entries: Vec<(&'static str, Value)>,
}

impl TomlTable {
    pub fn new(heading: impl Into<String>) -> Self {
        Self { heading: heading.into(), entries: Vec::new() }
    }

    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.entries.retain(|(known, _)| *known != key);
        self.entries.push((key, value.into()));
        self.entries.retain(|(_, value)| !value.is_null());
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.iter().any(|(known, _)| *known == key)
    }

    /// `None` leaves the key out.
    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.set(key, value);
        self
    }

    /// Whether this table is a valid config by itself. The files that it names are not read.
    pub fn is_valid(&self) -> bool {
        Loader::default().parse(&self.text(), Secrets::Skip).is_ok()
    }

    /// This table as the config of a relay called `hostname`, with its alias and list files read.
    pub fn load(&self, hostname: &str) -> Result<Config, ConfigError> {
        let text = Self::new("").with("hostname", hostname).text() + &self.text();
        Loader::default().parse(&text, Secrets::Read)
    }

    fn text(&self) -> String {
        let lines = self.entries.iter().map(|(key, value)| format!("{key} = {}\n", toml(value)));
        let heading = if self.heading.is_empty() { String::new() } else { format!("\n{}\n", self.heading) };
        heading + &lines.collect::<String>()
    }
}

fn toml(value: &Value) -> String {
    match value {
        Value::String(text) => Value::from(printable(text, usize::MAX)).to_string(),
        Value::Array(items) => format!("[{}]", items.iter().map(toml).collect::<Vec<_>>().join(", ")),
        Value::Object(entries) => {
            let entry = |(key, value): (&String, &Value)| format!("{} = {}", toml(&key.as_str().into()), toml(value));
            format!("{{ {} }}", entries.iter().map(entry).collect::<Vec<_>>().join(", "))
        }
        plain => plain.to_string(),
    }
}

#[derive(Default)]
pub struct Sheet {
    tables: String,
    first_steps: Vec<String>,
    advice: Vec<String>,
    left_out: Vec<String>,
    said: HashSet<String>,
}

impl Sheet {
    pub fn add(&mut self, table: &TomlTable) {
        self.tables += &table.text();
    }

    /// Adds a table that is a valid config by itself. Otherwise lists `origin`, the table's source, as left out.
    pub fn add_if_valid(&mut self, table: &TomlTable, origin: &str) {
        match Loader::default().parse(&table.text(), Secrets::Skip) {
            Ok(_) => self.add(table),
            Err(error) => self.leave_out(origin, error.to_string().rsplit("^ ").next().unwrap_or_default()),
        }
    }

    /// For signing, scanning and filtering that would stop unless the operator acts.
    pub fn demand(&mut self, text: String) {
        if self.said.insert(text.clone()) {
            self.first_steps.push(text);
        }
    }

    /// Something that the operator has to do or to know.
    pub fn advise(&mut self, text: impl Into<String>) {
        let text: String = text.into();
        if self.said.insert(text.clone()) {
            self.advice.push(text);
        }
    }

    /// Call this wherever the config comes to name one of the old server's files.
    pub fn advise_to_keep(&mut self, file: &str) {
        self.advise(format!("respool reads {file}. Keep that file, and let the relay's user read it."));
    }

    pub fn leave_out(&mut self, setting: &str, reason: &str) {
        let text: String = if reason.is_empty() { setting.into() } else { format!("{setting} ({reason})") };
        if self.said.insert(text.clone()) {
            self.left_out.push(text);
        }
    }

    /// `[retry]`, with the repository where the service may write, if it is installed.
    pub fn retry_table(&mut self) -> TomlTable {
        let is_installed = Path::new(PACKAGED_HOME).exists();
        if !is_installed {
            self.advise(format!(
                "The repository is beside this file. For the service, set `repository` to {PACKAGED_HOME}/respool.db."
            ));
        }
        TomlTable::new("[retry]").with("repository", is_installed.then(|| format!("{PACKAGED_HOME}/respool.db")))
    }

    pub fn finish(self, source: &Path) -> Result<String, ConfigError> {
        let comment = |text: &str| format!("# {}\n", printable(text, 1000));
        let mut text = comment(&format!("Imported from {}.", source.display()));
        let sections = [
            ("To do first, or mail goes unsigned or unchecked:", &self.first_steps),
            ("Read before you start it:", &self.advice),
            ("Not carried over:", &self.left_out),
        ];
        for (title, lines) in sections {
            if !lines.is_empty() {
                text.push_str(&format!("#\n# {title}\n"));
            }
            text.extend(lines.iter().map(|line| comment(&format!("- {line}"))));
        }
        text += "\n";
        text += self.tables.trim_start();
        let unusable =
            |error: ConfigError| ConfigError::new(format!("{} gives no valid config: {error}", source.display()));
        Loader::default().parse(&text, Secrets::Skip).map_err(unusable)?;
        Ok(text)
    }
}
