//! One table of access(5), as groups of lines that have the same action.

use std::net::IpAddr;

use super::clients::network;
use super::maps::{self, MapEntry};
use super::routes::reply;
use super::settings::MainCf;
use crate::import::sheet::{Sheet, TomlTable};

/// What a table is asked about.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Client,
    Sender,
    Recipient,
}

/// Among lines that cannot overlap, those that stop mail sort first, and so need no exceptions.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// With the whole SMTP reply.
    Reject(String),
    Discard,
    Hold,
    /// Ends the list of restrictions.
    Permit,
    /// Ends only the search of this table.
    Dunno,
}

/// Clients, senders or recipients, as a rule's condition names them.
#[derive(Clone, Default)]
pub struct Members {
    pub written: Vec<String>,
    pub files: Vec<String>,
}

pub struct AccessTable {
    /// The first group that matches decides.
    pub groups: Vec<(Action, Members)>,
    /// A line that lets a client through by its name is left out.
    pub lacks_exception: bool,
}

struct Line {
    /// Postfix tries the lowest rank first.
    rank: usize,
    action: Action,
    patterns: Vec<String>,
}

/// The ranks of a table with keys. Domains and networks lie between these two, the narrowest first.
const RANK_OF_ADDRESS: usize = 1000;
const RANK_OF_NAME: usize = 3000;

impl Subject {
    pub fn of_restriction(word: &str) -> Option<Self> {
        match word {
            "check_client_access" => Some(Self::Client),
            "check_sender_access" => Some(Self::Sender),
            "check_recipient_access" => Some(Self::Recipient),
            _ => None,
        }
    }

    /// The keys of a rule's condition: for what is written, and for files.
    fn keys(self) -> [&'static str; 2] {
        match self {
            Self::Client => ["client", "client_file"],
            Self::Sender => ["sender", "sender_file"],
            Self::Recipient => ["recipient", "recipient_file"],
        }
    }
}

impl Members {
    pub fn add(&mut self, other: &Self) {
        self.written.extend_from_slice(&other.written);
        self.files.extend_from_slice(&other.files);
    }

    /// Each key of the condition, with its list.
    pub fn condition(&self, subject: Subject) -> impl Iterator<Item = (&'static str, Vec<String>)> {
        subject.keys().into_iter().zip([self.written.clone(), self.files.clone()]).filter(|(_, list)| !list.is_empty())
    }
}

impl AccessTable {
    /// `None` if rules cannot do what the table does. `check` is the restriction that names the table.
    pub fn read(settings: &MainCf<'_>, check: &str, subject: Subject, table: &str, sheet: &mut Sheet) -> Option<Self> {
        let is_cidr = subject == Subject::Client && table.starts_with("cidr:");
        let table = if is_cidr { table.replacen("cidr:", "texthash:", 1) } else { table.into() };
        let tables = maps::read_named(settings, check, &[table], sheet);
        if !tables.is_whole {
            return None;
        }
        let mut lines = Vec::new();
        let mut tagged_lines = Vec::new();
        let mut lacks_exception = false;
        let mut reads_as_list = true;
        for (place, entry) in tables.entries.iter().enumerate() {
            let action = action_of(&entry.value)?;
            if subject == Subject::Sender && entry.key.contains("localhost") {
                sheet.advise(format!("Rules see a sender at localhost as one at `hostname`. Check {}.", entry.origin));
            }
            let found = match subject {
                Subject::Client if entry.is_pattern => return None,
                Subject::Client if is_cidr => network(&entry.key).map(|network| (place, vec![network.to_string()])),
                Subject::Client => client_pattern(&entry.key),
                _ if entry.is_pattern => Some((place, vec![entry.key.replace("*@*", "*")])),
                _ => address_patterns(settings, subject, &entry.key),
            };
            let Some((rank, patterns)) = found else {
                if subject == Subject::Client && action != Action::Permit {
                    return None;
                }
                let reason =
                    if subject == Subject::Client { "rules know a client by address" } else { "it matches no address" };
                sheet.leave_out(&entry.origin, reason);
                lacks_exception |= subject == Subject::Client;
                reads_as_list = false;
                continue;
            };
            // In a list file, a domain always includes its subdomains.
            reads_as_list &= subject == Subject::Client || entry.key.contains(['@', '<']) || has_subdomains(settings);
            let tagged = tagged_patterns(settings, entry);
            if !tagged.is_empty() {
                tagged_lines.push(Line { rank: rank + 1, action: action.clone(), patterns: tagged });
            }
            lines.push(Line { rank, action, patterns });
        }
        let file = tables.files.first().filter(|file| reads_as_list && is_list_file(file, subject));
        let groups = match (file, single_action(&lines)) {
            (Some(file), Some(action)) => {
                sheet.advise_to_keep(file);
                let written = tagged_lines.into_iter().flat_map(|line| line.patterns).collect();
                vec![(action, Members { written, files: vec![file.clone()] })]
            }
            _ => groups_of(lines.into_iter().chain(tagged_lines).collect()),
        };
        Some(Self { groups, lacks_exception })
    }
}

/// `None` for an action that no rule takes, such as FILTER or a class of restrictions.
fn action_of(value: &str) -> Option<Action> {
    let (word, text) = value.split_once(char::is_whitespace).unwrap_or((value, ""));
    let is_number = word.bytes().all(|byte| byte.is_ascii_digit());
    let refusal = |code: &str| {
        let text = if text.trim().is_empty() { "Access denied" } else { text.trim() };
        // `reply` adds a status code if the text has none, and begins with a three-digit code of its own.
        Action::Reject(format!("{code}{}", &reply(&format!("{}.7.1", &code[..1]), text)[3..]))
    };
    match word.to_uppercase().as_str() {
        "OK" | "PERMIT" => Some(Action::Permit),
        _ if is_number && text.is_empty() => Some(Action::Permit),
        "DUNNO" | "WARN" | "INFO" => Some(Action::Dunno),
        "REJECT" => Some(refusal("554")),
        "DEFER" | "DEFER_IF_PERMIT" | "421" => Some(refusal("450")),
        code if is_number && code.len() == 3 && code.starts_with(['4', '5']) => Some(refusal(code)),
        "DISCARD" => Some(Action::Discard),
        "HOLD" => Some(Action::Hold),
        _ => None,
    }
}

/// The rank and the network of a key such as `192.168.1`. `None` for a host name.
fn client_pattern(key: &str) -> Option<(usize, Vec<String>)> {
    let bytes = key.split('.').count();
    let text = match key.parse::<IpAddr>() {
        Ok(_) => key.into(),
        Err(_) if bytes < 4 => format!("{key}{}/{}", ".0".repeat(4 - bytes), 8 * bytes),
        Err(_) => return None,
    };
    Some((RANK_OF_NAME - bytes, vec![network(&text)?.to_string()]))
}

/// The rank and the patterns of a key. `None` for a key that Postfix never looks up.
fn address_patterns(settings: &MainCf<'_>, subject: Subject, key: &str) -> Option<(usize, Vec<String>)> {
    let rank_of_domain = RANK_OF_NAME.saturating_sub(key.split('.').count());
    if key == "<>" && subject == Subject::Sender {
        Some((RANK_OF_ADDRESS, vec![key.into()]))
    } else if key.contains(['*', '?', '{', '<', ',']) || key.starts_with('@') {
        None
    } else if key.ends_with('@') {
        Some((RANK_OF_NAME, vec![format!("{key}*")]))
    } else if key.contains('@') {
        Some((RANK_OF_ADDRESS, vec![key.into()]))
    } else {
        match (key.starts_with('.'), has_subdomains(settings)) {
            (true, true) => None,
            (true, false) => Some((rank_of_domain + 1, vec![format!("*@*{key}")])),
            (false, true) => Some((rank_of_domain, vec![format!("*@{key}"), format!("*@*.{key}")])),
            (false, false) => Some((RANK_OF_ADDRESS + 2, vec![format!("*@{key}")])),
        }
    }
}

fn has_subdomains(settings: &MainCf<'_>) -> bool {
    const SETTING: &str = "parent_domain_matches_subdomains";
    !settings.is_written(SETTING) || settings.list(SETTING).iter().any(|word| word == "smtpd_access_maps")
}

/// Postfix also applies the line for `ann@example.org` to `ann+tag@example.org`, and a rule does not.
fn tagged_patterns(settings: &MainCf<'_>, entry: &MapEntry) -> Vec<String> {
    let Some((name, domain)) = entry.key.rsplit_once('@') else { return Vec::new() };
    let delimiters = settings.text("recipient_delimiter");
    if entry.is_pattern || name.contains(|character| delimiters.contains(character)) {
        return Vec::new();
    }
    let domain = if domain.is_empty() { "*" } else { domain };
    delimiters.chars().map(|delimiter| format!("{name}{delimiter}*@{domain}")).collect()
}

fn is_list_file(file: &str, subject: Subject) -> bool {
    let [_, key] = subject.keys();
    TomlTable::new("[[rule]]").with(key, file).with("hold", true).load("localhost").is_ok()
}

/// The action of all the lines. Refusals that differ only in their words get the usual ones.
fn single_action(lines: &[Line]) -> Option<Action> {
    let first = &lines.first()?.action;
    let all_refuse_with = |class: char| {
        lines.iter().all(|line| matches!(&line.action, Action::Reject(reply) if reply.starts_with(class)))
    };
    if lines.iter().all(|line| line.action == *first) {
        Some(first.clone())
    } else if all_refuse_with('5') {
        action_of("REJECT")
    } else if all_refuse_with('4') {
        action_of("DEFER")
    } else {
        None
    }
}

fn groups_of(mut lines: Vec<Line>) -> Vec<(Action, Members)> {
    lines.sort_by(|a, b| (a.rank, &a.action).cmp(&(b.rank, &b.action)));
    let mut groups: Vec<(Action, Members)> = Vec::new();
    for Line { action, patterns, .. } in lines {
        match groups.last_mut() {
            Some((last, members)) if *last == action => members.written.extend(patterns),
            _ => groups.push((action, Members { written: patterns, files: Vec::new() })),
        }
    }
    groups
}
