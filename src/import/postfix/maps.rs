//! Lookup tables, read from the text that postmap would compile.

use std::cell::Cell;

use wildmatch::WildMatch;

use super::pattern;
use super::settings::{MainCf, logical_lines, without_braces, words};
use crate::import::read_text;
use crate::import::sheet::Sheet;

#[derive(Clone)]
pub struct MapEntry {
    /// The key, in lower case. In a static, regexp or pcre table, the key is a wildcard pattern.
    pub key: String,
    pub is_pattern: bool,
    pub value: String,
    /// The setting and the key, for a comment. The value is left out, because it may be a password.
    pub origin: String,
    /// An earlier table or line could not be read, and may be an exception to this entry.
    pub is_in_doubt: bool,
    /// The entry's file, if that is one of `Tables::files`.
    pub file: Option<String>,
}

impl MapEntry {
    /// `key` is in lower case.
    pub fn matches(&self, key: &str) -> bool {
        self.key == key || (self.is_pattern && (self.key == "*@*" || WildMatch::new(&self.key).matches(key)))
    }
}

/// As Postfix looks up `whole` and then each of its `parts`: every table in order, and patterns only for the whole.
pub fn find<'a>(entries: &'a [MapEntry], whole: &str, parts: &[&str]) -> Option<&'a MapEntry> {
    let whole = whole.to_lowercase();
    let by_part = |part: &&str| entries.iter().find(|entry| !entry.is_pattern && entry.key.eq_ignore_ascii_case(part));
    entries.iter().find(|entry| entry.matches(&whole)).or_else(|| parts.iter().find_map(by_part))
}

/// By the whole address, and then by `@domain`.
pub fn find_address<'a>(entries: &'a [MapEntry], address: &str) -> Option<&'a MapEntry> {
    let domain = address.rfind('@').map(|at| &address[at..]);
    find(entries, address, domain.as_slice())
}

/// The kinds of table whose text has a key and a value on each line.
const TEXT_KINDS: [&str; 7] = ["hash", "btree", "cdb", "dbm", "lmdb", "sdbm", "texthash"];

/// The tables of one setting.
pub struct Tables {
    pub entries: Vec<MapEntry>,
    /// The path of each readable table that is one of `TEXT_KINDS`.
    pub files: Vec<String>,
    /// False if a table or a line could not be read.
    pub is_whole: bool,
}

/// The entries of all the tables that a setting names. Of two entries with the same key, the first counts.
pub fn read(settings: &MainCf<'_>, setting: &str, sheet: &mut Sheet) -> Vec<MapEntry> {
    read_tables(settings, setting, sheet).entries
}

/// For a table that says where mail goes. If part of it cannot be read, mail may go where it did not before.
pub fn read_for_recipients(settings: &MainCf<'_>, setting: &str, sheet: &mut Sheet) -> Tables {
    let tables = read_tables(settings, setting, sheet);
    if !tables.is_whole {
        sheet
            .demand(format!("Replace the part of {setting} that is not carried over, or its mail goes the usual way."));
    }
    tables
}

pub fn read_tables(settings: &MainCf<'_>, setting: &str, sheet: &mut Sheet) -> Tables {
    let mut tables = settings.list(setting);
    let usual = settings.path("/etc/aliases");
    if setting == "alias_maps" && !settings.is_written(setting) && usual.exists() {
        tables.push("hash:/etc/aliases".into());
    }
    read_named(settings, setting, &tables, sheet)
}

/// Each of `tables` is written `kind:name`. `setting` is where they are named.
pub fn read_named(settings: &MainCf<'_>, setting: &str, tables: &[String], sheet: &mut Sheet) -> Tables {
    let mut entries = Vec::new();
    let mut files = Vec::new();
    let is_in_doubt = Cell::new(false);
    for table in tables {
        let (kind, name) = table.trim_start_matches("proxy:").split_once(':').unwrap_or(("unknown", ""));
        let file = TEXT_KINDS.contains(&kind).then(|| settings.path(name).display().to_string());
        let entry = |key: &str, value: &str| {
            let key = key.trim().trim_matches('"').to_lowercase();
            let is_pattern = ["static", "regexp", "pcre"].contains(&kind);
            MapEntry {
                origin: format!("{setting}: {key}"),
                key,
                is_pattern,
                value: value.trim().into(),
                is_in_doubt: is_in_doubt.get(),
                file: file.clone(),
            }
        };
        match kind {
            "static" => entries.push(entry("*@*", without_braces(name))),
            "inline" => {
                let pairs = words(without_braces(name));
                entries.extend(
                    pairs
                        .iter()
                        .filter_map(|pair| without_braces(pair).split_once('='))
                        .map(|(key, value)| entry(key, value)),
                );
            }
            "regexp" | "pcre" => {
                let Some(lines) = expressions(settings, setting, name, sheet) else {
                    is_in_doubt.set(true);
                    continue;
                };
                for RegexpLine { number, patterns, result } in lines {
                    match patterns {
                        Some(patterns) if !result.contains('$') => {
                            entries.extend(patterns.iter().map(|pattern| entry(pattern, &result)))
                        }
                        patterns => {
                            is_in_doubt.set(true);
                            // Whose mail the line is for is known, so that mail can be held.
                            if ["virtual_alias_maps", "transport_maps"].contains(&setting) {
                                entries.extend(patterns.iter().flatten().map(|pattern| entry(pattern, &result)));
                            }
                            sheet.leave_out(
                                &format!("{setting}: line {number} of {name}"),
                                "it needs a regular expression",
                            );
                        }
                    }
                }
            }
            _ if file.is_some() => {
                let Some(lines) = lines(settings, setting, name, sheet) else {
                    is_in_doubt.set(true);
                    continue;
                };
                files.extend(file.clone());
                for (number, line) in lines {
                    let key_and_value = if setting == "alias_maps" {
                        line.split_once(':')
                    } else {
                        line.split_once(char::is_whitespace)
                    };
                    match key_and_value {
                        Some((key, value)) => entries.push(entry(key, value)),
                        None => sheet.leave_out(&format!("{setting}: line {number} of {name}"), "it has no value"),
                    }
                }
            }
            _ => {
                is_in_doubt.set(true);
                sheet.leave_out(&format!("{setting}: a table of type {kind}"), "it is no text file");
            }
        }
    }
    let mut keys = std::collections::HashSet::new();
    entries.retain(|entry| keys.insert(entry.key.clone()));
    Tables { entries, files, is_whole: !is_in_doubt.get() }
}

fn lines(settings: &MainCf<'_>, setting: &str, file: &str, sheet: &mut Sheet) -> Option<Vec<(usize, String)>> {
    let text = read_text(&settings.path(file)).inspect_err(|error| sheet.leave_out(setting, &error.to_string()));
    Some(logical_lines(&text.ok()?))
}

/// A line of a regexp or pcre table.
pub struct RegexpLine {
    pub number: usize,
    /// `None` if wildcard patterns cannot express the line's regular expression.
    pub patterns: Option<Vec<String>>,
    /// Empty if the line cannot be read at all.
    pub result: String,
}

/// `None` if the file cannot be read. The lines of an `if` have no patterns.
pub fn expressions(settings: &MainCf<'_>, setting: &str, file: &str, sheet: &mut Sheet) -> Option<Vec<RegexpLine>> {
    let mut open_conditions = 0;
    let mut found = Vec::new();
    for (number, line) in lines(settings, setting, file, sheet)? {
        match &*line.split_whitespace().next().unwrap_or_default().to_lowercase() {
            "if" => open_conditions += 1,
            "endif" => open_conditions -= 1,
            _ => {
                let (expression, flags, result) = pattern::split_line(line.trim_start_matches('!')).unwrap_or_default();
                let is_plain = open_conditions <= 0 && flags.is_empty() && !line.starts_with('!') && !result.is_empty();
                let patterns = if is_plain { pattern::patterns(expression) } else { None };
                found.push(RegexpLine { number, patterns, result: result.into() });
            }
        }
    }
    Some(found)
}
