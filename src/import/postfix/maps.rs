//! Lookup tables, read from the text that postmap would compile.

use super::pattern;
use super::settings::{Settings, logical_lines, without_braces, words};
use crate::import::read_text;
use crate::import::sheet::Sheet;

#[derive(Clone)]
pub struct Entry {
    /// In lower case. From a table that matches whole addresses, it is a pattern.
    pub key: String,
    pub is_pattern: bool,
    pub value: String,
    /// Where it was written, for a comment. It has no value, which may be a password.
    pub origin: String,
}

/// The entries of all the tables that a setting names. Of two with one key the first counts.
pub fn read(settings: &Settings<'_>, setting: &str, sheet: &mut Sheet) -> Vec<Entry> {
    let mut tables = settings.list(setting);
    let usual = settings.path("/etc/aliases");
    if setting == "alias_maps" && !settings.is_written(setting) && usual.exists() {
        tables.push("hash:/etc/aliases".into());
    }
    let mut entries = Vec::new();
    for table in &tables {
        let (kind, name) = table.trim_start_matches("proxy:").split_once(':').unwrap_or(("unknown", ""));
        let entry = |key: &str, value: &str| {
            let key = key.trim().trim_matches('"').to_lowercase();
            let is_pattern = ["static", "regexp", "pcre"].contains(&kind);
            Entry { origin: format!("{setting}: {key}"), key, is_pattern, value: value.trim().into() }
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
                for Line { number, rule } in expressions(settings, setting, name, sheet) {
                    match rule.filter(|(_, result)| !result.contains('$')) {
                        Some((patterns, result)) => {
                            entries.extend(patterns.iter().map(|pattern| entry(pattern, &result)))
                        }
                        None => sheet
                            .leave_out(&format!("{setting}: line {number} of {name}"), "it needs a regular expression"),
                    }
                }
            }
            "hash" | "btree" | "cdb" | "dbm" | "lmdb" | "sdbm" | "texthash" => {
                for (number, line) in lines(settings, setting, name, sheet) {
                    match if setting == "alias_maps" {
                        line.split_once(':')
                    } else {
                        line.split_once(char::is_whitespace)
                    } {
                        Some((key, value)) => entries.push(entry(key, value)),
                        None => sheet.leave_out(&format!("{setting}: line {number} of {name}"), "it has no value"),
                    }
                }
            }
            _ => sheet.leave_out(&format!("{setting}: a table of type {kind}"), "it is no text file"),
        }
    }
    let mut keys = std::collections::HashSet::new();
    entries.retain(|entry| keys.insert(entry.key.clone()));
    entries
}

fn lines(settings: &Settings<'_>, setting: &str, file: &str, sheet: &mut Sheet) -> Vec<(usize, String)> {
    let text = read_text(&settings.path(file)).inspect_err(|error| sheet.leave_out(setting, &error.to_string()));
    logical_lines(&text.unwrap_or_default())
}

/// A line of a regexp or pcre table.
pub struct Line {
    pub number: usize,
    /// Its patterns and its result. `None` if patterns cannot say it.
    pub rule: Option<(Vec<String>, String)>,
}

pub fn expressions(settings: &Settings<'_>, setting: &str, file: &str, sheet: &mut Sheet) -> Vec<Line> {
    let mut open_conditions = 0;
    let read = |(number, line): (usize, String)| {
        let word = line.split_whitespace().next().unwrap_or_default().to_lowercase();
        open_conditions += i32::from(word == "if") - i32::from(word == "endif");
        let parts = pattern::split_line(&line).filter(|_| open_conditions <= 0);
        Line {
            number,
            rule: parts.and_then(|(expression, result)| Some((pattern::patterns(expression)?, result.to_owned()))),
        }
    };
    lines(settings, setting, file, sheet).into_iter().map(read).collect()
}
