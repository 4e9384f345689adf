//! `[[hook]]`.

use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use reqwest::Url;

use super::reader::{Result, Table, Value};
use super::{Config, Secret, secret};
use crate::format::{hex, sha256};
use crate::retry::Name;
use crate::string_enum::string_enum;

const URL_KEYS: [&str; 3] = ["url", "url_file", "url_env"];

string_enum! {
    pub enum HookEvent {
        Accepted = "accepted",
        Deferred = "deferred",
        Delivered = "delivered",
        Failed = "failed",
        Alert = "alert",
    }
}

string_enum! {
    pub enum HookFormat {
        Event = "event",
        /// Only the text, for a chat that refuses fields which it does not know.
        Chat = "chat",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hook {
    /// The hook's place in the config, from 1.
    pub number: u32,
    /// The key that the hook's events are stored under. The key is a hash of the target as written, so that
    /// commands, which read no secrets, compute the same key.
    pub key: Name,
    pub target: Target,
    secret: Option<Secret>,
    pub events: Vec<HookEvent>,
    pub after: Duration,
    pub format: HookFormat,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// The URL is a secret, because anyone who knows a chat service's webhook URL can post there.
    Url(Secret),
    Command {
        program: PathBuf,
        args: Vec<Secret>,
    },
}

impl Hook {
    /// A name for messages, which holds no secret.
    pub fn name(&self) -> String {
        let target = match &self.target {
            Target::Url(url) => Url::parse(url.reveal()).ok().and_then(|url| url.host_str().map(str::to_owned)),
            Target::Command { program, .. } => Some(program.display().to_string()),
        };
        format!("hook {} ({})", self.number, target.unwrap_or_default())
    }

    pub fn signing_key(&self) -> Option<Vec<u8>> {
        let text = self.secret.as_ref()?.reveal().trim();
        let text = text.strip_prefix("whsec_").unwrap_or(text);
        BASE64_STANDARD.decode(text).or_else(|_| BASE64_STANDARD_NO_PAD.decode(text)).ok()
    }
}

impl Config {
    /// The keys of the hooks that want this event.
    pub fn hooks_for(&self, event: HookEvent) -> impl Iterator<Item = &Name> {
        self.hooks.iter().filter(move |hook| hook.events.contains(&event)).map(|hook| &hook.key)
    }
}

pub fn read_all(root: &Table<'_>) -> Result<Vec<Hook>> {
    let mut hooks: Vec<Hook> = Vec::new();
    for (number, table) in (1..).zip(root.list("hook", Value::table)?.unwrap_or_default()) {
        let mut hook = read(number, table)?;
        if hooks.iter().any(|other| other.key == hook.key) {
            hook.key = format!("{}.{number}", hook.key).into();
        }
        hooks.push(hook);
    }
    Ok(hooks)
}

fn read(number: u32, table: Table<'_>) -> Result<Hook> {
    let table = table.only("url url_file url_env command secret secret_file secret_env events after format")?;
    let written = table.one_of(&[&URL_KEYS[..], &["command"]].concat())?;
    let written = written.ok_or_else(|| table.error("needs a url or a command"))?;
    let words = written.items().iter().map(Value::exact_text).collect::<Result<Vec<_>>>()?;
    let event = |value: &Value<'_>| {
        let event = HookEvent::named(&value.text()?.to_lowercase());
        event.ok_or_else(|| value.error("write accepted, deferred, delivered, failed or alert"))
    };
    let events = table.list("events", event)?.unwrap_or(vec![HookEvent::Alert]);
    if events.is_empty() {
        return Err(table.error("has no events; name some, or remove it"));
    }
    if !events.contains(&HookEvent::Alert) {
        table.refuse("after", "is only for a hook whose events include \"alert\"")?;
    }
    let hook = Hook {
        number,
        key: hex(&sha256(words.join("\0").as_bytes()).as_ref()[..6]).into(),
        target: if written.key == "command" { command(&written, &words)? } else { url(&table, &written)? },
        secret: secret::read(&table, "secret")?,
        events,
        after: table.read("after", Value::duration)?.unwrap_or(Duration::from_mins(5)),
        format: table.read("format", format)?.unwrap_or(HookFormat::Event),
    };
    if hook.secret.is_some() && hook.signing_key().is_none() {
        return Err(
            table.error("has a secret that is not \"whsec_\" and base64; `openssl rand -base64 32` makes the rest")
        );
    }
    Ok(hook)
}

fn url(table: &Table<'_>, written: &Value<'_>) -> Result<Target> {
    let url = secret::read(table, "url")?.unwrap_or_default();
    let is_web = Url::parse(url.reveal()).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
    let is_unread = url.reveal().is_empty();
    if !is_web && !is_unread {
        return Err(written.quiet_error("a hook's url must begin with https:// or http://"));
    }
    Ok(Target::Url(url))
}

fn command(written: &Value<'_>, words: &[&str]) -> Result<Target> {
    let (program, args) = words.split_first().map_or(("", words), |(program, args)| (program.trim(), args));
    let path = if program.contains('/') { written.source.folder.join(program) } else { program.into() };
    if program.is_empty() || (program.contains(' ') && !path.exists()) {
        return Err(
            written.quiet_error("no shell runs a command; write it as a list, such as [\"/bin/page\", \"oncall\"]")
        );
    }
    Ok(Target::Command { program: path, args: args.iter().map(|arg| Secret::new(*arg)).collect() })
}

fn format(value: &Value<'_>) -> Result<HookFormat> {
    HookFormat::named(&value.text()?.to_lowercase()).ok_or_else(|| value.error("write event or chat"))
}
