//! Typed access to TOML that remembers where each value was written.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::ConfigError;
use super::environment::Variable;
use super::watched::{Reading, Watched, WatchedFile};
use crate::format::{nearest, printable};
use crate::mail::dns_name;
use crate::retry::delay_time::{self, SyntaxError};

pub const NETWORK_FORM: &str = "write an address or a network, such as \"10.0.0.0/8\"";

pub type Result<T> = std::result::Result<T, ConfigError>;

/// Commands that only look at the queue skip secrets, so that they work for an operator whose
/// shell lacks the service's environment.
#[derive(Clone, Copy, PartialEq)]
pub enum Secrets {
    Read,
    Skip,
}

pub struct Source<'a> {
    pub name: &'a str,
    /// The file, and then a line for each of the `variables`.
    pub text: &'a str,
    pub variables: Vec<Variable>,
    /// Relative paths start here.
    pub folder: PathBuf,
    pub secrets: Secrets,
    /// The files that secrets have been read from so far.
    pub secret_files: RefCell<Vec<PathBuf>>,
    /// The alias and list files that have been named so far.
    pub lists: RefCell<Vec<Arc<dyn Watched>>>,
    /// Those of an earlier read of the same text. They are taken over with their contents.
    pub known_lists: &'a [Arc<dyn Watched>],
}

impl Source<'_> {
    fn variable_at(&self, offset: usize) -> Option<&Variable> {
        self.variables.iter().rfind(|variable| variable.start <= offset)
    }

    pub fn place(&self, offset: usize) -> String {
        if let Some(variable) = self.variable_at(offset) {
            return variable.name.clone();
        }
        let line = 1 + self.text.bytes().take(offset).filter(|&b| b == b'\n').count();
        format!("{}:{line}", self.name)
    }
}

/// A table that was not written reads as an empty one.
#[derive(Clone)]
pub struct Table<'a> {
    source: &'a Source<'a>,
    entries: Option<&'a DeTable<'a>>,
    name: String,
    start: usize,
}

impl<'a> Table<'a> {
    pub fn root(source: &'a Source<'a>, entries: Option<&'a DeTable<'a>>) -> Self {
        Self { source, entries, name: String::new(), start: 0 }
    }

    /// The same table as if none of its keys were written.
    pub fn emptied(&self) -> Self {
        Self { entries: None, ..self.clone() }
    }

    /// Refuses any key but those in `known`, which are separated by spaces.
    pub fn only(self, known: &str) -> Result<Self> {
        let Some(unknown) = self.values().find(|value| !known.split_whitespace().any(|key| key == value.key)) else {
            return Ok(self);
        };
        let within = if self.name.is_empty() { String::new() } else { format!(" in [{}]", self.name) };
        let advice = match nearest(unknown.key, known.split_whitespace()) {
            Some(key) => format!("the nearest known key is \"{key}\""),
            None => "docs/configuration.md lists the keys of each table".into(),
        };
        // The value is left out, since the key may be a misspelt "password".
        Err(unknown.quiet_error(format!("unknown key {:?}{within}; {advice}", unknown.key)))
    }

    pub fn values(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        let source = self.source;
        let table = self.name.clone();
        self.entries.into_iter().flatten().map(move |(key, value)| Value {
            source,
            table: table.clone(),
            key: key.get_ref(),
            key_start: key.span().start,
            value,
        })
    }

    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        self.values().find(|value| value.key == key)
    }

    /// The value written under one of several names for the same setting.
    pub fn one_of(&self, keys: &[&str]) -> Result<Option<Value<'a>>> {
        let mut found: Vec<Value<'a>> = keys.iter().filter_map(|key| self.get(key)).collect();
        if found.iter().any(Value::is_from_environment) {
            found.retain(Value::is_from_environment);
        }
        let mut found = found.into_iter();
        match (found.next(), found.next()) {
            (Some(first), Some(second)) => {
                Err(second.quiet_error(format!("both {} and {} are given; keep one", first.key, second.key)))
            }
            (first, _) => Ok(first),
        }
    }

    pub fn read<T>(&self, key: &str, read: impl FnOnce(&Value<'a>) -> Result<T>) -> Result<Option<T>> {
        self.get(key).as_ref().map(read).transpose()
    }

    pub fn need<T>(&self, key: &str, read: impl FnOnce(&Value<'a>) -> Result<T>) -> Result<T> {
        self.read(key, read)?.ok_or_else(|| self.error(format!("needs the key \"{key}\"")))
    }

    pub fn list<T>(&self, key: &str, read: impl FnMut(&Value<'a>) -> Result<T>) -> Result<Option<Vec<T>>> {
        self.read(key, |value| value.items().iter().map(read).collect())
    }

    pub fn table(&self, key: &str) -> Result<Self> {
        let name = format!("{}.{key}", self.name).trim_start_matches('.').to_owned();
        Ok(self.read(key, Value::table)?.unwrap_or(Self { entries: None, name, ..*self }))
    }

    /// Refuses these keys, which are separated by spaces, with the reason why they do not belong here.
    pub fn refuse(&self, keys: &str, reason: &str) -> Result<()> {
        match keys.split_whitespace().find_map(|key| self.get(key)) {
            Some(misplaced) => Err(misplaced.quiet_error(format!("{} {reason}", misplaced.key))),
            None => Ok(()),
        }
    }

    pub fn certificate_and_key(&self) -> Result<Option<(PathBuf, PathBuf)>> {
        match (self.read("certificate", Value::path)?, self.read("key", Value::path)?) {
            (Some(certificate), Some(key)) => Ok(Some((certificate, key))),
            (None, None) => Ok(None),
            _ => Err(self.error("needs both certificate and key")),
        }
    }

    pub fn is_written(&self) -> bool {
        self.entries.is_some()
    }

    pub fn error(&self, problem: impl fmt::Display) -> ConfigError {
        ConfigError::new(format!("{}: [{}] {problem}", self.source.place(self.start), self.name))
    }
}

#[derive(Clone)]
pub struct Value<'a> {
    pub source: &'a Source<'a>,
    pub key: &'a str,
    table: String,
    key_start: usize,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Value<'a> {
    fn is_from_environment(&self) -> bool {
        self.source.variable_at(self.key_start).is_some()
    }

    /// A list of one may be written without brackets.
    pub fn items(&self) -> Vec<Self> {
        match self.value.get_ref().as_array() {
            Some(items) => items.iter().map(|value| Self { value, ..self.clone() }).collect(),
            None => vec![self.clone()],
        }
    }

    pub fn table(&self) -> Result<Table<'a>> {
        let name = format!("{}.{}", self.table, self.key).trim_start_matches('.').to_owned();
        let Some(entries) = self.value.get_ref().as_table() else {
            return Err(self.quiet_error(format!("{} must be a table; write [{name}] and its keys below", self.key)));
        };
        Ok(Table { source: self.source, entries: Some(entries), name, start: self.value.span().start })
    }

    /// Numbers and booleans read as text too: James's settings come from XML, where all is text.
    pub fn exact_text(&self) -> Result<&'a str> {
        match self.value.get_ref() {
            DeValue::String(text) => Ok(text),
            DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str()),
            DeValue::Float(number) => Ok(number.as_str()),
            DeValue::Boolean(flag) => Ok(if *flag { "true" } else { "false" }),
            // A password may happen to look like a list.
            _ if self.is_from_environment() && self.source.text[self.value.span()].starts_with(['[', '{']) => {
                Ok(&self.source.text[self.value.span()])
            }
            _ => Err(self.quiet_error(format!("{} must be one value, such as text in quotes", self.key))),
        }
    }

    pub fn text(&self) -> Result<&'a str> {
        match self.exact_text()?.trim() {
            "" => Err(self.quiet_error(format!("{} is empty; give it a value or remove it", self.key))),
            text => Ok(text),
        }
    }

    pub fn string(&self) -> Result<String> {
        self.text().map(str::to_owned)
    }

    pub fn path(&self) -> Result<PathBuf> {
        Ok(self.folder().join(self.text()?))
    }

    /// Where a relative path starts: the config file's folder, or the working directory for a variable.
    pub fn folder(&self) -> &Path {
        if self.is_from_environment() { Path::new("") } else { &self.source.folder }
    }

    pub fn parsed<T: FromStr<Err: fmt::Display>>(&self) -> Result<T> {
        self.text()?.parse().map_err(|advice| self.error(advice))
    }

    pub fn flag(&self) -> Result<bool> {
        self.word(&[("true", true), ("false", false)])
    }

    pub fn word<T: Copy>(&self, words: &[(&str, T)]) -> Result<T> {
        let text = self.text()?;
        let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        found.map(|(_, meaning)| *meaning).ok_or_else(|| {
            let words: Vec<&str> = words.iter().map(|(word, _)| *word).collect();
            self.error(format!("write one of: {}", words.join(", ")))
        })
    }

    pub fn number<T: FromStr + PartialOrd + fmt::Display>(&self, range: RangeInclusive<T>) -> Result<T> {
        let number = self.text()?.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| self.error(format!("write a number from {} to {}", range.start(), range.end())))
    }

    pub fn size(&self) -> Result<u64> {
        let text = self.text()?;
        // Whoever writes 50 means megabytes, and a limit of 50 bytes would refuse all mail.
        if text.parse::<f64>().is_ok_and(|number| number > 0.0 && number < 1024.0) {
            return Err(self.error(format!("with no unit it means bytes; write the unit, such as \"{text} MiB\"")));
        }
        let size = text.parse::<bytesize::ByteSize>();
        size.map(|size| size.as_u64()).map_err(|_| self.error("write a size such as \"50 MiB\""))
    }

    pub fn duration(&self) -> Result<Duration> {
        delay_time::parse_duration(self.exact_text()?).map_err(|error| self.syntax_error(error))
    }

    pub fn positive_duration(&self) -> Result<Duration> {
        let duration = self.duration()?;
        if duration.is_zero() {
            return Err(self.error("it must be more than zero"));
        }
        Ok(duration)
    }

    pub fn duration_or_never(&self) -> Result<Option<Duration>> {
        if self.text()?.eq_ignore_ascii_case("never") { Ok(None) } else { self.positive_duration().map(Some) }
    }

    pub fn host_name(&self) -> Result<String> {
        dns_name(self.text()?)
            .ok_or_else(|| self.error("write a name as DNS has it: letters, digits, hyphens and dots"))
    }

    pub fn socket(&self) -> Result<SocketAddr> {
        parse_socket(self.text()?).map_err(|advice| self.error(advice))
    }

    pub fn network(&self) -> Result<IpNet> {
        parse_network(self.text()?).ok_or_else(|| self.error(NETWORK_FORM))
    }

    /// The alias or list file that this value names. It is not read yet.
    pub fn watched<T: Default + Send + Sync + 'static>(
        &self,
        parse: impl Fn(&Path, &mut Reading) -> std::result::Result<T, String> + Send + Sync + 'static,
    ) -> Result<Arc<WatchedFile<T>>> {
        let mut lists = self.source.lists.borrow_mut();
        let known = self.source.known_lists.get(lists.len()).cloned();
        let file = match known.and_then(|known| (known as Arc<dyn Any + Send + Sync>).downcast().ok()) {
            Some(known) => known,
            None => Arc::new(WatchedFile::new(self.path()?, parse)),
        };
        lists.push(file.clone());
        Ok(file)
    }

    pub fn error(&self, advice: impl fmt::Display) -> ConfigError {
        self.pointing(&format!("bad value for {}", self.key), self.value.span(), &advice.to_string())
    }

    /// An error that does not show the value.
    pub fn quiet_error(&self, problem: impl fmt::Display) -> ConfigError {
        ConfigError::new(format!("{}: {problem}", self.source.place(self.key_start)))
    }

    pub fn syntax_error(&self, error: SyntaxError) -> ConfigError {
        let whole = self.value.span();
        let text = self.exact_text().unwrap_or_default();
        let written = &self.source.text[whole.clone()];
        // Escapes and line ends shift the offsets, so look for the offending part itself.
        let part = text.get(error.span.clone()).unwrap_or_default();
        let found = written.match_indices(part).find(|(at, _)| *at >= error.span.start);
        let span = found.map_or(whole.clone(), |(at, _)| whole.start + at..whole.start + at + part.len());
        self.pointing(&format!("{} in {}", error.problem, self.key), span, &error.advice)
    }

    /// Quotes only this key and its value, since a secret may share their line.
    fn pointing(&self, problem: &str, span: Range<usize>, advice: &str) -> ConfigError {
        let text = self.source.text;
        // One variable may set a whole table, with a secret in it.
        if self.is_from_environment() {
            let shown = printable(self.exact_text().unwrap_or_default(), 200);
            return self.quiet_error(format!("{problem}, {shown:?}; {advice}"));
        }
        let start = text[..span.start].rfind('\n').map_or(0, |at| at + 1).max(self.key_start);
        let line = text.get(start..self.value.span().end).and_then(|rest| rest.lines().next()).unwrap_or_default();
        let headline = format!("{}: {problem}", self.source.place(span.start));
        ConfigError::pointing(&headline, line, span.start - start..span.end - start, advice)
    }
}

pub fn parse_network(text: &str) -> Option<IpNet> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?;
    // Clients are compared in their IPv4 form, so a mapped network must be too.
    match (network.addr().to_canonical(), network) {
        (ip @ IpAddr::V4(_), IpNet::V6(mapped)) if mapped.prefix_len() >= 96 => {
            IpNet::new(ip, mapped.prefix_len() - 96).ok()
        }
        _ => Some(network),
    }
}

pub fn parse_socket(text: &str) -> std::result::Result<SocketAddr, &'static str> {
    let addresses = text.trim().to_socket_addrs().into_iter().flatten();
    addresses
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or("write an address and a port, such as \"127.0.0.1:2525\" or \"[::]:25\"")
}
