//! The header checks that a rule can make.

use serde_json::json;
use wildmatch::WildMatch;

use super::maps::{self, RegexpLine};
use super::settings::MainCf;
use crate::import::sheet::{Sheet, TomlTable};

/// The actions that keep mail from its recipients.
const HARSH: [&str; 3] = ["REJECT", "DISCARD", "REDIRECT"];
/// The actions that only keep later lines from applying.
const EXCEPTIONS: [&str; 2] = ["DUNNO", "OK"];

/// For one field, only the first line that matches counts, but every rule that matches does. So
/// each line that lets mail through is an exception to the lines after it.
#[derive(Default)]
struct EarlierLines {
    /// There is an exception that no rule can express, and it may be for any field.
    has_unknown_exception: bool,
    /// The names that have a DUNNO or an OK.
    excepted_names: Vec<WildMatch>,
    /// The name and value of each other line that lets mail through.
    mild: Vec<(String, String)>,
}

impl EarlierLines {
    fn note(&mut self, name: &str, value: &str, action: &str) {
        if ["REJECT", "DISCARD"].contains(&action) {
            return;
        }
        if name.starts_with('*') {
            self.has_unknown_exception = true;
        } else if EXCEPTIONS.contains(&action) || name.contains(['*', '?']) {
            self.excepted_names.push(WildMatch::new_case_insensitive(name));
        } else {
            self.mild.push((name.into(), value.into()));
        }
    }

    /// `None` if the rule could reach mail that an earlier line let through.
    fn restrict(&self, rule: TomlTable, name: &str, action: &str) -> Option<TomlTable> {
        if self.excepted_names.iter().any(|excepted| excepted.matches(name)) {
            return None;
        }
        if !HARSH.contains(&action) {
            return Some(rule);
        }
        if self.has_unknown_exception {
            return None;
        }
        let same_field = self.mild.iter().filter(|(earlier, _)| earlier.eq_ignore_ascii_case(name));
        let values: Vec<&String> = same_field.map(|(_, value)| value).collect();
        Some(if values.is_empty() { rule } else { rule.with("unless", json!({ "header": { name: values } })) })
    }
}

pub fn add(settings: &MainCf<'_>, sheet: &mut Sheet) {
    for setting in ["header_checks", "smtp_header_checks"] {
        let mut earlier = EarlierLines::default();
        for table in settings.list(setting) {
            let Some(file) = table.strip_prefix("regexp:").or(table.strip_prefix("pcre:")) else {
                sheet.demand(format!("Replace a table of {setting} that is not regexp or pcre."));
                earlier.has_unknown_exception = true;
                continue;
            };
            let Some(lines) = maps::expressions(settings, setting, file, sheet) else {
                earlier.has_unknown_exception = true;
                continue;
            };
            for line in lines {
                add_line(setting, file, &line, &mut earlier, sheet);
            }
        }
    }
}

fn add_line(setting: &str, file: &str, line: &RegexpLine, earlier: &mut EarlierLines, sheet: &mut Sheet) {
    let origin = format!("{setting}: line {} of {file}", line.number);
    let (action, text) = line.result.split_once(char::is_whitespace).unwrap_or((&line.result, ""));
    let action = &*action.to_uppercase();
    let stops_mail = HARSH.contains(&action) || ["HOLD", "FILTER"].contains(&action);
    let leave_out = |what: &str, reason: &str, sheet: &mut Sheet| {
        if stops_mail {
            sheet.demand(format!("Replace {what}, which is not carried over ({reason})."));
        } else {
            sheet.leave_out(what, reason);
        }
    };
    let Some(patterns) = &line.patterns else {
        earlier.note("*", "*", action);
        return leave_out(&origin, "it needs a regular expression", sheet);
    };
    for pattern in patterns {
        let (name, value) = field_of(pattern);
        let what = format!("{origin}, {action} for {pattern}");
        match rule_for(name, value.trim(), action, text.trim()).map(|rule| earlier.restrict(rule, name, action)) {
            Some(Some(rule)) => sheet.add_if_valid(&rule.with("name", format!("{setting} {}", line.number)), &origin),
            Some(None) => leave_out(&what, "an earlier line may be an exception to it", sheet),
            None => leave_out(&what, "no rule does the same", sheet),
        }
        if stops_mail {
            sheet.advise(
                "Rules match decoded header fields, so they also catch encoded words that header_checks missed.",
            );
        }
        if stops_mail && setting == "header_checks" && name.to_lowercase().starts_with("content-") {
            sheet.demand(format!(
                "Scan attachments at the next hop: Postfix also applies {origin} to their headers, and a rule does not."
            ));
        }
    }
    for pattern in patterns {
        let (name, value) = field_of(pattern);
        earlier.note(name, value.trim(), action);
    }
}

/// A pattern with no colon is taken as a field's name, with any value.
fn field_of(pattern: &str) -> (&str, &str) {
    pattern.split_once(':').unwrap_or((pattern, "*"))
}

fn rule_for(name: &str, value: &str, action: &str, text: &str) -> Option<TomlTable> {
    let rule = TomlTable::new("[[rule]]");
    if name.starts_with('*') {
        return None;
    }
    if ["IGNORE", "STRIP"].contains(&action) {
        return ["*", "?*"].contains(&value).then(|| rule.with("remove_headers", name));
    }
    if name.contains(['*', '?']) || text.contains('$') {
        return None;
    }
    let rule = rule.with("header", json!({ name: value }));
    Some(match action {
        "REJECT" => rule.with(
            "reject",
            super::routes::reply("5.7.1", if text.is_empty() { "message content rejected" } else { text }),
        ),
        "DISCARD" => rule.with("discard", true),
        "HOLD" => rule.with("hold", true),
        "REDIRECT" => rule.with("redirect", text),
        "BCC" => rule.with("copy", text),
        "PREPEND" => {
            text.split_once(':').map(|(name, value)| rule.with("add_headers", json!({ name: value.trim() })))?
        }
        _ => return None,
    })
}
