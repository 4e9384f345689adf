//! The header checks that a rule can make.

use serde_json::json;
use wildmatch::WildMatch;

use super::maps::{self, Line};
use super::settings::Settings;
use crate::import::sheet::{Sheet, Table};

pub fn add(settings: &Settings<'_>, sheet: &mut Sheet) {
    for setting in ["header_checks", "smtp_header_checks"] {
        // For a field, only the first line that matches counts. These names have an exception.
        let mut excepted: Vec<WildMatch> = Vec::new();
        for table in settings.list(setting) {
            let Some(file) = table.strip_prefix("regexp:").or(table.strip_prefix("pcre:")) else {
                sheet.leave_out(&format!("{setting}: a table that is not regexp or pcre"), "");
                continue;
            };
            for Line { number, rule } in maps::expressions(settings, setting, file, sheet) {
                let origin = format!("{setting}: line {number} of {file}");
                let Some((patterns, result)) = rule else {
                    sheet.leave_out(&origin, "it needs a regular expression");
                    continue;
                };
                let (action, text) = result.split_once(char::is_whitespace).unwrap_or((&result, ""));
                for pattern in &patterns {
                    let (name, value) = field_of(pattern);
                    let rule = rule_for(name, value.trim(), &action.to_uppercase(), text.trim());
                    match rule.filter(|_| !excepted.iter().any(|exception| exception.matches(name))) {
                        Some(rule) => sheet.add_if_valid(&rule.with("name", format!("{setting} {number}")), &origin),
                        None => sheet.leave_out(&format!("{origin}, {action} for {pattern}"), "no rule does the same"),
                    }
                    excepted.extend(
                        ["DUNNO", "OK"]
                            .contains(&&*action.to_uppercase())
                            .then(|| WildMatch::new_case_insensitive(name)),
                    );
                }
            }
        }
    }
}

/// A pattern with no colon can only be told to be about names.
fn field_of(pattern: &str) -> (&str, &str) {
    pattern.split_once(':').unwrap_or((pattern, "*"))
}

fn rule_for(name: &str, value: &str, action: &str, text: &str) -> Option<Table> {
    let rule = Table::new("[[rule]]");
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
