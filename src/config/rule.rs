//! `[[rule]]`.

use std::collections::{HashMap, HashSet};

use wildmatch::WildMatch;

use super::conditions::{Conditions, ENVELOPE_KEYS, Facts, HEADER_KEYS};
use super::patterns::Patterns;
use super::reader::{Result, Table, Value};
use super::retry::header_name;
use super::template::{RecipientTemplate, SenderTemplate, Template};
use crate::format::{hex, printable, sha256};
use crate::mail::Priority;
use crate::retry::{Name, Rate};

const FINAL_KEYS: &str = "final_recipient final_recipient_file";
const RECIPIENT_ACTIONS: &str = "reject discard hold redirect copy priority";
const MESSAGE_ACTIONS: &str = "rewrite_sender add_headers remove_headers";

#[derive(Debug)]
pub struct Rule {
    pub name: Name,
    pub conditions: Conditions,
    /// Unlike the condition `recipient`, it does not match the aliases on the way.
    pub final_recipient: Patterns,
    pub unless: Option<Conditions>,
    pub over: Option<Over>,
    /// The whole SMTP reply to reject with, including its code.
    pub reject: Option<String>,
    pub discard: Option<bool>,
    pub hold: Option<bool>,
    pub redirect: Vec<RecipientTemplate>,
    pub copy: Vec<RecipientTemplate>,
    pub priority: Option<Priority>,
    pub rewrite_sender: Option<SenderTemplate>,
    pub add_headers: Vec<(String, Template)>,
    pub remove_headers: Vec<WildMatch>,
}

#[derive(Debug)]
pub struct Over {
    pub rate: Rate,
    pub per: Option<Per>,
    /// The key that this limit's counts are stored under. The key stays the same when other rules come and go.
    pub key: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Per {
    User,
    Sender,
    Client,
}

/// The rules, in the order written. A rule with a condition of only plain texts is indexed by those texts, so
/// that many such rules cost no more than a few. The rest are in `others`, and are tried for every message.
#[derive(Debug, Default)]
pub struct Rules {
    pub all: Vec<Rule>,
    by_plain_text: HashMap<String, Vec<usize>>,
    others: Vec<usize>,
    /// Some rule sets a priority.
    pub has_priorities: bool,
    pub has_rejections: bool,
    has_plain_authors: bool,
}

impl Rules {
    /// The sorted indexes in `all` of the rules that may match a message, whatever its recipient.
    pub fn candidates_for_message(&self, facts: &Facts<'_>) -> Vec<usize> {
        let authors = if self.has_plain_authors { facts.authors() } else { &[] };
        let texts = facts.sender.iter().chain(&facts.user).chain(authors.iter().flatten());
        let distinct: HashSet<&String> = texts.collect();
        let mut places: Vec<usize> = distinct.into_iter().flat_map(|text| self.asking_for(text)).collect();
        places.extend(&self.others);
        places.sort_unstable();
        places.dedup();
        places
    }

    /// The indexes in `all` of the rules that are filed under this plain text.
    pub fn asking_for(&self, text: &str) -> impl Iterator<Item = usize> {
        self.by_plain_text.get(text).into_iter().flatten().copied()
    }

    fn add(&mut self, rule: Rule) {
        let Conditions { sender, recipient, user, from, .. } = &rule.conditions;
        match [recipient, sender, user, from].into_iter().find_map(|patterns| patterns.plain_texts()) {
            Some(texts) => {
                for text in texts {
                    self.by_plain_text.entry(text).or_default().push(self.all.len());
                }
            }
            None => self.others.push(self.all.len()),
        }
        self.has_plain_authors |= from.is_given();
        self.has_priorities |= rule.priority.is_some();
        self.has_rejections |= rule.reject.is_some();
        self.all.push(rule);
    }
}

pub fn read_all(root: &Table<'_>) -> Result<Rules> {
    let mut rules = Rules::default();
    for (number, table) in (1..).zip(root.list("rule", Value::table)?.unwrap_or_default()) {
        rules.add(read(number, table)?);
    }
    Ok(rules)
}

fn read(number: u32, table: Table<'_>) -> Result<Rule> {
    let table = table.only(&format!(
        "name {ENVELOPE_KEYS} {FINAL_KEYS} {HEADER_KEYS} over per unless {RECIPIENT_ACTIONS} {MESSAGE_ACTIONS}"
    ))?;
    let unless = table.table("unless")?.only(&format!("{ENVELOPE_KEYS} {HEADER_KEYS}"))?;
    let unless = if unless.is_written() { Some(unless) } else { None };
    check_shape(&table, unless.as_ref())?;
    let conditions = Conditions::read(&table)?;
    let unless = unless.as_ref().map(Conditions::read).transpose()?;
    let per = table
        .read("per", |value| value.word(&[("user", Per::User), ("sender", Per::Sender), ("client", Per::Client)]))?;
    let over = table.read("over", Value::parsed::<Rate>)?.map(|rate| {
        let identity = format!("{conditions} {:?} {rate} {per:?}", unless.as_ref().map(Conditions::to_string));
        Over { rate, per, key: hex(&sha256(identity.as_bytes()).as_ref()[..6]) }
    });
    let priority = |value: &Value<'_>| value.word(&Priority::ALL.map(|priority| (priority.as_str(), priority)));
    let removed = |value: &Value<'_>| Ok(WildMatch::new_case_insensitive(&header_name(value, value.text()?)?));
    Ok(Rule {
        name: table.read("name", Value::text)?.map_or_else(|| number.to_string(), |name| printable(name, 100)).into(),
        conditions,
        final_recipient: Patterns::read(&table, "final_recipient")?,
        unless,
        over,
        reject: table.read("reject", reply)?,
        discard: table.read("discard", Value::flag)?,
        hold: table.read("hold", Value::flag)?,
        redirect: table.list("redirect", RecipientTemplate::read)?.unwrap_or_default(),
        copy: table.list("copy", RecipientTemplate::read)?.unwrap_or_default(),
        priority: table.read("priority", priority)?,
        rewrite_sender: table.read("rewrite_sender", SenderTemplate::read)?,
        add_headers: table.table("add_headers")?.values().map(added_header).collect::<Result<_>>()?,
        remove_headers: table.list("remove_headers", removed)?.unwrap_or_default(),
    })
}

fn check_shape(table: &Table<'_>, unless: Option<&Table<'_>>) -> Result<()> {
    if RECIPIENT_ACTIONS.split(' ').chain(MESSAGE_ACTIONS.split(' ')).all(|key| table.get(key).is_none()) {
        return Err(table.error("does nothing; give it an action, such as reject, hold or redirect"));
    }
    for part in [table].into_iter().chain(unless) {
        // An empty list would match all mail, where none may have been meant.
        if let Some(empty) = part.values().find(|value| value.items().is_empty()) {
            return Err(empty.error("the list is empty; fill it, or remove it"));
        }
        if part.values().any(|value| value.key.contains("recipient")) {
            table.refuse(
                MESSAGE_ACTIONS,
                "changes the message for all its recipients, so its rule may have no recipient condition",
            )?;
        }
    }
    if table.get("over").is_none() {
        table.refuse("per", "says how `over` counts, and this rule has no `over`")?;
    }
    Ok(())
}

fn reply(value: &Value<'_>) -> Result<String> {
    let text = value.text()?;
    let (code, words) = text.split_once(' ').unwrap_or((text, "Refused by this relay's rules"));
    let is_refusal = code.len() == 3 && code.parse().is_ok_and(|code: u16| (400..600).contains(&code) && code != 421);
    if !is_refusal || text.len() > 400 || !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err(value.error("write one line of ASCII that begins with a 4xx or 5xx code other than 421, such as \"550 5.7.1 not allowed\""));
    }
    Ok(format!("{code} {words}"))
}

fn added_header(value: Value<'_>) -> Result<(String, Template)> {
    if value.text()?.contains(char::is_control) {
        return Err(value.error("a header's value must be one line"));
    }
    Ok((header_name(&value, value.key)?, Template::read(&value, value.text()?)?))
}
