//! Which processor takes a recipient.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;
use wildmatch::WildMatch;

use super::reader::{Result, Table, Value};
use super::retry::processor_name;
use super::{Config, ConfigError, Smtp};

use crate::mail::{Address, Envelope};
use crate::retry::{Destination, Name, Policy};

/// Each condition that is not empty must have a match.
#[derive(Debug)]
pub struct Route {
    sender: Vec<WildMatch>,
    recipient: Vec<WildMatch>,
    user: Vec<WildMatch>,
    client: Vec<IpNet>,
    pub processor: Name,
}

pub fn read(table: Table<'_>, smtp: &BTreeMap<Name, Arc<Smtp>>) -> Result<Route> {
    let table = table.only("sender recipient user client processor")?;
    let patterns = |key: &str| -> Result<Vec<WildMatch>> {
        let pattern = |value: &Value<'_>| match value.exact_text()?.trim().to_lowercase().as_str() {
            "" | "<>" if key == "sender" => Ok(WildMatch::new("")),
            text if key != "user" && (text.starts_with('@') || !text.contains(['@', '*'])) => Err(value.error(
                format!("no address looks like that; for a whole domain write \"*@{}\"", text.trim_start_matches('@')),
            )),
            text => Ok(WildMatch::new(text)),
        };
        Ok(table.list(key, pattern)?.unwrap_or_default())
    };
    let names: Vec<(Name, bool)> = smtp.keys().map(|name| (name.clone(), true)).collect();
    let processor = |value: &Value<'_>| {
        processor_name(value, &names, true).map_err(|_| {
            let names: Vec<&str> = smtp.keys().map(|name| &**name).collect();
            value.error(format!("a route needs a processor of type \"smtp\"; those defined are: {}", names.join(", ")))
        })
    };
    Ok(Route {
        sender: patterns("sender")?,
        recipient: patterns("recipient")?,
        user: patterns("user")?,
        client: table.list("client", Value::network)?.unwrap_or_default(),
        processor: table.need("processor", processor)?,
    })
}

impl Route {
    fn matches(&self, envelope: &Envelope, recipient: &Address) -> bool {
        let holds = |patterns: &[WildMatch], text: Option<&str>| {
            patterns.is_empty()
                || text.map(str::to_lowercase).is_some_and(|text| patterns.iter().any(|pattern| pattern.matches(&text)))
        };
        let holds_for = |patterns: &[WildMatch], address: Option<&Address>| {
            holds(patterns, Some(address.map_or("", Address::as_str)))
                || address.and_then(Address::spellings).into_iter().flatten().any(|text| holds(patterns, Some(&text)))
        };
        holds_for(&self.sender, envelope.sender.as_ref())
            && holds_for(&self.recipient, Some(recipient))
            && holds(&self.user, envelope.user.as_deref())
            && (self.client.is_empty()
                || envelope.client.is_some_and(|ip| self.client.iter().any(|network| network.contains(&ip))))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn condition(name: &str, choices: &[impl ToString]) -> Option<String> {
            let shown = |text: String| if text.is_empty() { "<>".into() } else { text };
            let choices: Vec<String> = choices.iter().map(|choice| shown(choice.to_string())).collect();
            (!choices.is_empty()).then(|| format!("{name} {}", choices.join(" or ")))
        }
        let all = [
            condition("sender", &self.sender),
            condition("recipient", &self.recipient),
            condition("user", &self.user),
            condition("client", &self.client),
        ];
        let conditions = all.into_iter().flatten().collect::<Vec<_>>().join(", ");
        write!(f, "{} -> {}", if conditions.is_empty() { "all mail" } else { &conditions }, self.processor)
    }
}

impl Smtp {
    /// False for mail that was queued before this processor got, or lost, its gateway.
    pub fn serves(&self, destination: &Destination) -> bool {
        self.gateways.is_empty() != destination.is_gateway()
    }

    pub fn destination_of(&self, recipient: &Address) -> Destination {
        let domain = if self.gateways.is_empty() { recipient.dns_domain().into() } else { Name::default() };
        Destination { processor: self.name().clone(), domain }
    }
}

impl Config {
    /// Mail whose processor has left the config is governed by `outbound` until it is routed again.
    pub fn smtp_or_outbound(&self, name: &str) -> &Arc<Smtp> {
        self.smtp.get(name).unwrap_or(&self.outbound)
    }

    /// For a name that the operator typed.
    pub fn smtp_named(&self, name: &str) -> Result<&Arc<Smtp>> {
        let found =
            self.smtp.get(name).or_else(|| self.smtp.values().find(|smtp| smtp.name().eq_ignore_ascii_case(name)));
        found.ok_or_else(|| {
            let names: Vec<&str> = self.smtp.keys().map(|name| &**name).collect();
            ConfigError::new(format!(
                "no processor of type \"smtp\" is called {name:?}; the config has: {}",
                names.join(", ")
            ))
        })
    }

    pub fn policy(&self, name: &str) -> &Policy {
        &self.smtp_or_outbound(name).policy
    }

    pub fn route(&self, envelope: &Envelope, recipient: &Address) -> &Arc<Smtp> {
        let route = self.routes.iter().find(|route| route.matches(envelope, recipient));
        route.map_or(&self.outbound, |route| self.smtp_or_outbound(&route.processor))
    }
}
