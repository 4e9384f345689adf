//! Text with `{user}`, `{local}` or `{domain}` in it.

use std::fmt;

use super::reader::{Result, Value};
use crate::mail::{Address, Envelope, is_atom_char};

const PLACEHOLDERS: [&str; 3] = ["user", "local", "domain"];

#[derive(Clone, Debug, PartialEq)]
pub struct Template(String);

/// An address to send as.
#[derive(Clone, PartialEq)]
pub struct SenderTemplate(Template);

impl Template {
    pub fn read(value: &Value<'_>, text: &str) -> Result<Self> {
        Self::parse(text).map_err(|advice| value.error(advice))
    }

    pub fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        let names = text.split('{').skip(1).filter_map(|rest| rest.split_once('}'));
        if names.into_iter().any(|(name, _)| !PLACEHOLDERS.contains(&name)) {
            return Err("the placeholders are {user}, {local} and {domain}");
        }
        Ok(Self(text.into()))
    }

    pub fn has_placeholder(&self) -> bool {
        PLACEHOLDERS.iter().any(|name| self.0.contains(&format!("{{{name}}}")))
    }

    /// Fills in the placeholders. Each value goes through `make_safe`, and is not searched for further placeholders.
    /// `None` if `make_safe` gives `None` for a value.
    pub fn fill(&self, envelope: &Envelope, make_safe: impl Fn(Option<&str>) -> Option<String>) -> Option<String> {
        let mut parts = self.0.split('{');
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let Some((name, rest)) = part.split_once('}') else {
                text.extend(["{", part]);
                continue;
            };
            let value = match name {
                "user" => envelope.user.as_deref(),
                "local" => Some(envelope.sender.as_ref().map_or("mailer-daemon", Address::local_part)),
                _ => envelope.sender.as_ref().map(Address::domain),
            };
            text += &make_safe(value)?;
            text += rest;
        }
        Some(text)
    }
}

impl SenderTemplate {
    pub fn read(value: &Value<'_>) -> Result<Self> {
        let text = value.text()?;
        if text.contains('*') {
            return Err(value.error("a * stands for nothing here; for the sender's own name write {local}"));
        }
        let template = Self(Template::read(value, text)?);
        let user = if text.contains('@') { "user" } else { "user@example.org" };
        let example =
            Envelope { sender: Address::parse("a@example.org", ""), user: Some(user.into()), ..Envelope::default() };
        template.fill(&example).ok_or_else(|| value.error("write an address such as \"relay@example.org\""))?;
        Ok(template)
    }

    /// `None` if a placeholder has no value, or one that makes no address.
    pub fn fill(&self, envelope: &Envelope) -> Option<Address> {
        let as_it_is = |value: Option<&str>| value.map(str::to_owned);
        let Some((local, domain)) = self.0.0.rsplit_once('@') else {
            return Address::parse(&self.0.fill(envelope, as_it_is)?, "");
        };
        let in_local_part =
            |value: Option<&str>| Some(value?.trim_matches('"').replace(|c: char| c != '.' && !is_atom_char(c), "_"));
        let in_domain = |value: Option<&str>| as_it_is(value).filter(|value| !value.contains('@'));
        let local = Template(local.into()).fill(envelope, in_local_part)?;
        Address::parse(&format!("{local}@{}", Template(domain.into()).fill(envelope, in_domain)?), "")
    }
}

/// An address to redirect or copy mail to. `{local}` and `{domain}` are the recipient's parts.
#[derive(Debug)]
pub struct RecipientTemplate(Template);

impl RecipientTemplate {
    pub fn read(value: &Value<'_>) -> Result<Self> {
        let text = value.text()?;
        let template = Self(Template::read(value, text)?);
        let example = template.try_fill(&Address::stored("a@example.org".into()));
        if example.is_none_or(|address| address.as_str().contains(['*', '{'])) {
            return Err(value.error(
                "write a whole address, such as \"admins@example.org\" or \"{local}@example.org\", with no * or {user}",
            ));
        }
        Ok(template)
    }

    /// If the recipient's parts make no address, as when they are too long, the mail goes to the postmaster.
    pub fn fill(&self, recipient: &Address) -> Address {
        self.try_fill(recipient).unwrap_or_else(|| Address::stored("postmaster@localhost".into()))
    }

    fn try_fill(&self, recipient: &Address) -> Option<Address> {
        SenderTemplate(self.0.clone()).fill(&Envelope { sender: Some(recipient.clone()), ..Envelope::default() })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for SenderTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Prints as an `Address` does, because processors' stored signatures are made from this output.
impl fmt::Debug for SenderTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Address").field(&self.0.0).finish()
    }
}
