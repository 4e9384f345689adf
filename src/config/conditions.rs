//! What routes and rules ask of mail.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fmt;

use ipnet::IpNet;
use wildmatch::WildMatch;

use super::reader::{Result, Table, Value};
use super::template::Template;
use crate::mail::{Address, Envelope, address_list, header};

pub const ENVELOPE_KEYS: &str = "sender recipient user client";
pub const HEADER_KEYS: &str = "from header";

/// Mail meets the conditions if every list that is not empty has a matching item.
#[derive(Debug, Default, PartialEq)]
pub struct Conditions {
    pub sender: Vec<Pattern>,
    pub recipient: Vec<Pattern>,
    pub user: Vec<Pattern>,
    pub client: Vec<IpNet>,
    pub from: Vec<Pattern>,
    pub header: Vec<(String, Vec<Pattern>)>,
}

/// One item of a condition, in lower case.
#[derive(Debug, PartialEq)]
pub enum Pattern {
    Plain(String),
    Wild(WildMatch),
    Filled(Template),
}

/// One message as its client sent it, with each text made ready for matching once.
pub struct Facts<'a> {
    pub envelope: &'a Envelope,
    pub sender: Vec<String>,
    pub user: Vec<String>,
    /// The header, and the host name that completes a bare author. `None` until the header has arrived.
    header: Option<(&'a [u8], &'a str)>,
    authors: OnceCell<Vec<Vec<String>>>,
    /// By name: the text of each such field, once a condition has asked for it.
    fields: RefCell<HashMap<String, Vec<String>>>,
}

/// Which of a message's authors `from` must hold for.
#[derive(Clone, Copy, PartialEq)]
pub enum Authors {
    Any,
    All,
}

impl<'a> Facts<'a> {
    pub fn new(envelope: &'a Envelope, header: Option<(&'a [u8], &'a str)>) -> Self {
        let sender = envelope.sender.as_ref().map_or_else(|| vec![String::new()], Address::forms);
        let user = envelope.user.iter().map(|user| user.to_lowercase()).collect();
        Self { envelope, sender, user, header, authors: OnceCell::new(), fields: RefCell::default() }
    }

    fn has_field(&self, name: &str, patterns: &[Pattern]) -> bool {
        let (header, _) = self.header.unwrap_or_default();
        let mut fields = self.fields.borrow_mut();
        let texts = fields.entry(name.to_ascii_lowercase()).or_insert_with(|| {
            header::fields(header).filter(|field| field.is(name)).map(|field| field.text().to_lowercase()).collect()
        });
        self.any_matches(patterns, texts)
    }

    fn any_matches(&self, patterns: &[Pattern], texts: &[String]) -> bool {
        texts.iter().any(|text| patterns.iter().any(|pattern| pattern.matches(text, self.envelope)))
    }

    /// The forms of each From address. An unreadable address has no forms, and so matches nothing.
    pub fn authors(&self) -> &[Vec<String>] {
        self.authors.get_or_init(|| {
            let (header, hostname) = self.header.unwrap_or_default();
            let fields = header::fields(header).filter(|field| field.is("From"));
            let authors = fields.flat_map(|field| address_list::claimed_addresses(field.value(), hostname));
            authors.map(|author| author.as_ref().map(Address::forms).unwrap_or_default()).collect()
        })
    }
}

impl Pattern {
    fn matches(&self, text: &str, envelope: &Envelope) -> bool {
        // A user called * must not become a wildcard, so replace `*` and `?` in both the value and the text.
        let disarmed = |text: &str| text.replace('*', "\u{1}").replace('?', "\u{2}");
        match self {
            Self::Plain(plain) => plain == text,
            Self::Wild(pattern) => pattern.matches(text),
            Self::Filled(template) => template
                .fill(envelope, |value| Some(disarmed(&value?.to_lowercase())))
                .is_some_and(|pattern| WildMatch::new(&pattern).matches(&disarmed(text))),
        }
    }

    fn read(value: &Value<'_>, text: &str) -> Result<Self> {
        let template = Template::read(value, text);
        Ok(match template {
            Ok(template) if template.has_placeholder() => Self::Filled(template),
            Err(error) if value.key != "recipient" && text.contains('@') => return Err(error),
            _ if text.contains(['*', '?']) => Self::Wild(WildMatch::new(text)),
            _ => Self::Plain(text.into()),
        })
    }

    /// Whether this pattern is sure to match all that `other` does.
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Wild(pattern), Self::Plain(text)) => pattern.matches(text),
            (Self::Wild(pattern), Self::Wild(narrow)) if !pattern.pattern().contains('?') => {
                pattern.matches(&narrow.pattern())
            }
            _ => self == other,
        }
    }
}

impl Conditions {
    pub fn read(table: &Table<'_>) -> Result<Self> {
        let patterns = |key: &str| -> Result<Vec<Pattern>> {
            let pattern = |value: &Value<'_>| match value.exact_text()?.trim().to_lowercase().as_str() {
                "" | "<>" if key == "sender" => Ok(Pattern::Plain(String::new())),
                text if key != "user" && (text.starts_with('@') || !text.contains(['@', '*', '{'])) => {
                    let word = text.trim_start_matches('@');
                    Err(value.error(format!(
                        "no address looks like that; for a whole domain write \"*@{word}\", and for a name at any \"{word}@*\""
                    )))
                }
                text => Pattern::read(value, text),
            };
            Ok(table.list(key, pattern)?.unwrap_or_default())
        };
        let words = |value: &Value<'_>| {
            Pattern::read(value, &value.exact_text()?.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase())
        };
        let field = |value: Value<'_>| {
            Ok((super::retry::header_name(&value, value.key)?, value.items().iter().map(words).collect::<Result<_>>()?))
        };
        Ok(Self {
            sender: patterns("sender")?,
            recipient: patterns("recipient")?,
            user: patterns("user")?,
            client: table.list("client", Value::network)?.unwrap_or_default(),
            from: patterns("from")?,
            header: table.table("header")?.values().map(field).collect::<Result<_>>()?,
        })
    }

    /// `recipient` holds the forms of one address, from `Address::forms`.
    pub fn hold_for_recipient(&self, facts: &Facts<'_>, recipient: &[String]) -> bool {
        self.recipient.is_empty() || facts.any_matches(&self.recipient, recipient)
    }

    /// All conditions but `recipient`. `None` if only the header can tell, and it has not come.
    pub fn hold_for_message(&self, facts: &Facts<'_>, authors: Authors) -> Option<bool> {
        let holds = |patterns: &[Pattern], texts: &[String]| patterns.is_empty() || facts.any_matches(patterns, texts);
        let is_client = |network: &IpNet| facts.envelope.client.is_some_and(|ip| network.contains(&ip));
        let envelope_holds = holds(&self.sender, &facts.sender)
            && holds(&self.user, &facts.user)
            && (self.client.is_empty() || self.client.iter().any(is_client));
        if !envelope_holds || !self.need_header() {
            return Some(envelope_holds);
        }
        // The remaining conditions cannot be decided without the header.
        facts.header?;
        let is_author = |forms: &Vec<String>| facts.any_matches(&self.from, forms);
        let from_holds = match authors {
            _ if self.from.is_empty() => true,
            Authors::Any => facts.authors().iter().any(is_author),
            Authors::All => !facts.authors().is_empty() && facts.authors().iter().all(is_author),
        };
        Some(from_holds && self.header.iter().all(|(name, patterns)| facts.has_field(name, patterns)))
    }

    pub fn need_header(&self) -> bool {
        !self.from.is_empty() || !self.header.is_empty()
    }

    /// Whether these conditions are sure to hold for all mail that `other` does.
    pub fn cover(&self, other: &Self) -> bool {
        let covers = |wide: &[Pattern], narrow: &[Pattern], always_has_one: bool| {
            let is_everything = always_has_one && wide.contains(&Pattern::Wild(WildMatch::new("*")));
            let has_each = narrow.iter().all(|narrow| wide.iter().any(|wide| wide.covers(narrow)));
            wide.is_empty() || is_everything || (!narrow.is_empty() && has_each)
        };
        let has_network = |narrow: &IpNet| self.client.iter().any(|wide| wide.contains(narrow));
        covers(&self.sender, &other.sender, true)
            && covers(&self.recipient, &other.recipient, true)
            && covers(&self.user, &other.user, false)
            && covers(&self.from, &other.from, false)
            && (self.client.is_empty() || (!other.client.is_empty() && other.client.iter().all(has_network)))
            && self.header.iter().all(|field| other.header.contains(field))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(text) if text.is_empty() => f.write_str("<>"),
            Self::Plain(text) => f.write_str(text),
            Self::Wild(pattern) => pattern.fmt(f),
            Self::Filled(template) => template.fmt(f),
        }
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn condition(name: &str, choices: &[impl ToString]) -> Option<String> {
            let choices: Vec<String> = choices.iter().map(ToString::to_string).collect();
            (!choices.is_empty()).then(|| format!("{name} {}", choices.join(" or ")))
        }
        let all = [
            condition("sender", &self.sender),
            condition("recipient", &self.recipient),
            condition("user", &self.user),
            condition("client", &self.client),
            condition("from", &self.from),
        ];
        let fields = self.header.iter().map(|(name, patterns)| condition(&format!("{name}:"), patterns));
        let text = all.into_iter().chain(fields).flatten().collect::<Vec<_>>().join(", ");
        f.write_str(if text.is_empty() { "all mail" } else { &text })
    }
}
