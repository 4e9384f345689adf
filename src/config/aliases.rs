//! Alias files, in the format of aliases(5) or of Postfix's virtual(5).

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::watched::{Reading, lines_of, require_utf8};
use crate::format::printable;
use crate::mail::{Address, LocalNames, address_list, dns_name};

const INCLUDE: &str = ":include:";
/// Bounds the stack. Real lists nest two or three deep.
const MAX_INCLUDE_DEPTH: usize = 10;
/// A generated file may have the same flaw on each of its lines.
const MAX_WARNINGS: usize = 20;

/// The keys are in lower case: `name` for a local address, `name@domain`, or `@domain`.
#[derive(Default)]
pub struct AliasTable(HashMap<String, Arc<[AliasTarget]>>);

#[derive(Debug)]
pub enum AliasTarget {
    Address(Address),
    /// Written `\name`, which is not looked up again.
    Final(Address),
    /// The recipient's own name, at this domain.
    Domain(String),
    /// The contents of an included file.
    List(Arc<[AliasTarget]>),
    /// Written `/dev/null`.
    Discard,
    /// A program or a mailbox file. A relay delivers to neither.
    Unsupported(String),
}

struct Parser<'a> {
    local: &'a LocalNames,
    reading: &'a mut Reading,
    /// A file that is still being read is here as an empty list, which ends a loop of includes.
    included: HashMap<PathBuf, Arc<[AliasTarget]>>,
    depth: usize,
}

/// A line of a file.
#[derive(Clone, Copy)]
struct Place<'a> {
    path: &'a Path,
    number: usize,
}

impl AliasTable {
    pub fn read(path: &Path, reading: &mut Reading, local: &LocalNames) -> Result<Self, String> {
        let text = reading.text_of(path)?;
        let mut parser = Parser { local, reading, included: HashMap::new(), depth: 0 };
        let mut table = Self::default();
        for (number, line) in joined_lines(&text) {
            let place = Place { path, number };
            let (key, targets) = parser.entry(&line, place).map_err(|problem| place.with(&problem))?;
            match table.0.entry(key) {
                Entry::Vacant(free) => drop(free.insert(targets.into())),
                Entry::Occupied(taken) => {
                    parser.warn(place, &format!("{} has an earlier entry, so this one is not used", taken.key()))
                }
            }
        }
        Ok(table)
    }

    pub fn get(&self, key: &str) -> Option<Arc<[AliasTarget]>> {
        self.0.get(key).cloned()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// Each entry with the number of its first line. A line that begins with a space continues the entry before it.
fn joined_lines(text: &str) -> Vec<(usize, String)> {
    let mut entries: Vec<(usize, String)> = Vec::new();
    for (number, line) in lines_of(text) {
        // No target ends in a colon, so `  name: ...` is an entry that was indented by mistake.
        let has_name = line.split_whitespace().next().is_some_and(|word| word.ends_with(':') && !word.starts_with(':'));
        match entries.last_mut() {
            Some((_, entry)) if line.starts_with(char::is_whitespace) && !has_name => entry.push_str(line),
            _ => entries.push((number, line.trim_start().to_owned())),
        }
    }
    entries
}

/// Splits `text` at each separator that is outside quotes and parentheses, and leaves out the empty parts.
fn split_outside_quotes(text: &str, is_separator: impl Fn(char) -> bool) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let mut is_comment = false;
    let parts = text.split(move |character: char| {
        match character {
            '"' => is_quoted = !is_quoted,
            '(' | ')' if !is_quoted => is_comment = character == '(',
            _ => {}
        }
        !is_quoted && !is_comment && is_separator(character)
    });
    parts.map(str::trim).filter(|part| !part.is_empty())
}

fn include_of(text: &str) -> Option<&str> {
    let (start, file) = text.split_at_checked(INCLUDE.len())?;
    start.eq_ignore_ascii_case(INCLUDE).then(|| file.trim())
}

fn address_of(text: &str) -> Result<Address, String> {
    Address::parse(text, LocalNames::OF_BARE_NAME)
        .ok_or_else(|| format!("{:?} is not a name or an address", printable(text, 100)))
}

fn domain_of(text: &str) -> Result<String, String> {
    dns_name(text).ok_or_else(|| format!("{:?} is not a domain", printable(text, 100)))
}

impl Parser<'_> {
    fn entry(&mut self, line: &str, place: Place<'_>) -> Result<(String, Vec<AliasTarget>), String> {
        const FORM: &str = "write a name and where its mail goes, such as \"root: admins@example.org\"";
        require_utf8(line)?;
        let name = split_outside_quotes(line, |character| character == ':' || character.is_whitespace()).next();
        let name = name.ok_or(FORM)?;
        let rest = line.strip_prefix(name).ok_or(FORM)?.trim_start();
        let rest = if include_of(rest).is_some() { rest } else { rest.strip_prefix(':').unwrap_or(rest) };
        let targets = self.targets(rest, place)?;
        if targets.is_empty() {
            return Err(FORM.into());
        }
        if name.starts_with("*@") {
            self.warn(place, "a * is no wildcard here; for a whole domain write @example.org");
        }
        Ok((self.key_of(name)?, targets))
    }

    fn key_of(&self, name: &str) -> Result<String, String> {
        if let Some(domain) = name.strip_prefix('@') {
            let domain = domain_of(domain)?;
            let domain = if self.local.is_short_form(&domain) { self.local.hostname() } else { &domain };
            return Ok(format!("@{domain}"));
        }
        let address = address_of(name)?;
        let name = address.plain_name();
        Ok(if self.local.is_local(&address) { name } else { format!("{name}@{}", address.dns_domain()) })
    }

    fn targets(&mut self, list: &str, place: Place<'_>) -> Result<Vec<AliasTarget>, String> {
        let mut targets = Vec::new();
        for item in split_outside_quotes(list, |character| character == ',') {
            let unquoted = item.trim_matches('"');
            if unquoted.starts_with('|') || include_of(unquoted).is_some() {
                targets.push(self.target(item, place)?);
            } else if item.contains(['<', '(']) {
                for mailbox in address_list::mailboxes(item.as_bytes()) {
                    let address = address_list::bare(&item.as_bytes()[mailbox.address]).unwrap_or_default();
                    targets.push(self.target(&address, place)?);
                }
            } else {
                for word in split_outside_quotes(item, char::is_whitespace) {
                    targets.push(self.target(word, place)?);
                }
            }
        }
        Ok(targets)
    }

    fn target(&mut self, text: &str, place: Place<'_>) -> Result<AliasTarget, String> {
        let unquoted = text.trim_matches('"');
        if let Some(file) = include_of(unquoted) {
            let folder = place.path.parent().unwrap_or(Path::new(""));
            return self.include(&folder.join(file)).map(AliasTarget::List);
        }
        if unquoted == "/dev/null" {
            return Ok(AliasTarget::Discard);
        }
        if unquoted.starts_with(['|', '/']) {
            // A program's arguments may hold a password.
            let shown = printable(unquoted.trim_start_matches(['|', ' ']).split(' ').next().unwrap_or_default(), 100);
            let kind = if unquoted.starts_with('|') { "program" } else { "mailbox file" };
            self.warn(place, &format!("respool cannot deliver to the {kind} {shown}, so that mail is held"));
            return Ok(AliasTarget::Unsupported(format!("the {kind} {shown}")));
        }
        if let Some(domain) = text.strip_prefix('@') {
            return domain_of(domain).map(AliasTarget::Domain);
        }
        match text.strip_prefix('\\') {
            Some(name) => address_of(name).map(AliasTarget::Final),
            None => address_of(text).map(AliasTarget::Address),
        }
    }

    fn include(&mut self, path: &Path) -> Result<Arc<[AliasTarget]>, String> {
        if let Some(known) = self.included.get(path) {
            return Ok(known.clone());
        }
        if self.depth == MAX_INCLUDE_DEPTH {
            return Err(format!("files include each other more than {MAX_INCLUDE_DEPTH} deep"));
        }
        self.included.insert(path.to_owned(), Arc::default());
        self.depth += 1;
        let mut targets = Vec::new();
        for (number, line) in lines_of(&self.reading.text_of(path)?) {
            let place = Place { path, number };
            let of_line = require_utf8(line).and_then(|()| self.targets(line, place));
            targets.extend(of_line.map_err(|problem| place.with(&problem))?);
        }
        self.depth -= 1;
        let targets: Arc<[AliasTarget]> = targets.into();
        self.included.insert(path.to_owned(), targets.clone());
        Ok(targets)
    }

    fn warn(&mut self, place: Place<'_>, warning: &str) {
        if self.reading.warnings.len() < MAX_WARNINGS {
            self.reading.warnings.push(place.with(warning));
        }
    }
}

impl Place<'_> {
    fn with(self, problem: &str) -> String {
        format!("{}:{}: {problem}", self.path.display(), self.number)
    }
}
