//! Where mail goes: transport(5), the sender's relay, and `relayhost`, in that order.

use std::cmp::Reverse;

use wildmatch::WildMatch;

use super::hops::Hops;
use super::maps::{self, Entry};
use super::master::Service;
use super::settings::Settings;
use crate::import::sheet::{Sheet, Table};

/// What becomes of the recipients that match a pattern.
pub struct Transport {
    pub pattern: String,
    pub fate: Fate,
    pub origin: String,
}

#[derive(Clone, PartialEq)]
pub enum Fate {
    /// As if there were no entry.
    Usual,
    Sent(String),
    Rejected(String),
    Discarded,
    /// Postfix delivers it in a way that a relay cannot.
    Held,
}

/// The first that matches decides.
pub fn transport_of<'a>(transports: &'a [Transport], address: &str) -> Option<&'a Transport> {
    transports.iter().find(|transport| WildMatch::new_case_insensitive(&transport.pattern).matches(address))
}

pub fn reply(usual_status: &str, text: &str) -> String {
    let has_status = text
        .split(' ')
        .next()
        .is_some_and(|word| word.len() > 4 && word.chars().all(|c| c.is_ascii_digit() || c == '.'));
    let text = text.replace(|c: char| !c.is_ascii(), "?");
    match has_status {
        true if text.starts_with('4') => format!("450 {text}"),
        true => format!("550 {text}"),
        false => format!("550 {usual_status} {text}"),
    }
}

struct Router<'a> {
    settings: &'a Settings<'a>,
    services: &'a [Service],
    hops: Hops,
}

/// Adds the processors and the routes, and gives the entries for recipients.
pub fn add(settings: &Settings<'_>, services: &[Service], sheet: &mut Sheet) -> Vec<Transport> {
    let mut router = Router { settings, services, hops: Hops::new(settings, sheet) };
    let (default, relayhost) = (settings.text("default_transport"), settings.text("relayhost"));
    let usual = router.fate(&default, &relayhost, None, sheet);
    let outbound = Fate::Sent("outbound".into());
    if usual != outbound {
        router.fate("smtp:", "", None, sheet);
    }
    let mut transports = router.transports(sheet);
    let route = |key: &'static str, pattern: &str, processor: &str| {
        Table::new("[[route]]").with(key, pattern).with("processor", processor)
    };
    let mut routes = Vec::new();
    for Transport { pattern, fate, .. } in &transports {
        match fate {
            Fate::Sent(processor) => routes.push(route("recipient", pattern, processor)),
            Fate::Usual => routes.push(route("recipient", pattern, "outbound")),
            _ => {}
        }
    }
    let relays = maps::read(settings, "sender_dependent_relayhost_maps", sheet);
    let own_transports = maps::read(settings, "sender_dependent_default_transport_maps", sheet);
    let mut senders: Vec<String> = relays
        .iter()
        .chain(&own_transports)
        .map(|entry| entry.key.clone())
        .chain(router.hops.senders(settings))
        .collect();
    senders.sort_by_key(|key| (key.contains('*'), key.starts_with('@'), key.clone()));
    senders.dedup();
    for sender in &senders {
        let own = |entries: &[Entry]| {
            let find = |key: &str| entries.iter().find(|entry| entry.key == key);
            let found = find(sender).or_else(|| find(&sender[sender.find('@')?..]));
            found.map(|entry| entry.value.clone()).filter(|value| !value.eq_ignore_ascii_case("DUNNO"))
        };
        let fate = router.fate(
            &own(&own_transports).unwrap_or(default.clone()),
            &own(&relays).unwrap_or(relayhost.clone()),
            Some(sender),
            sheet,
        );
        let pattern = if sender.starts_with('@') { format!("*{sender}") } else { sender.clone() };
        match fate {
            Fate::Sent(processor) if is_sound(&pattern) || pattern == "<>" => {
                routes.push(route("sender", &pattern, &processor))
            }
            _ => sheet.leave_out(&format!("the next hop for the sender {sender}"), "a route cannot say it"),
        }
    }
    router.hops.add_to(sheet);
    routes.iter().for_each(|route| sheet.add(route));
    if usual != outbound {
        transports.push(Transport {
            pattern: "*".into(),
            fate: usual,
            origin: "default_transport and relayhost".into(),
        });
    }
    transports
}

fn is_sound(pattern: &str) -> bool {
    pattern.contains(['@', '*']) && !pattern.starts_with('@') && !pattern.contains('{')
}

impl Router<'_> {
    /// In the order in which Postfix tries them: an address, its domain, and then ever shorter parents.
    fn transports(&mut self, sheet: &mut Sheet) -> Vec<Transport> {
        let mut entries = maps::read(self.settings, "transport_maps", sheet);
        entries.sort_by_key(|entry| match entry.is_pattern || entry.key.contains('@') {
            true => (0, Reverse(0)),
            false => (1 + u8::from(entry.key.starts_with(['.', '*'])), Reverse(entry.key.len())),
        });
        let has_subdomains =
            self.settings.list("parent_domain_matches_subdomains").iter().any(|word| word == "transport_maps");
        let mut transports = Vec::new();
        for Entry { key, is_pattern, value, origin } in entries {
            let patterns = match &*key {
                _ if is_pattern || key == "*" || key.contains('@') => vec![key.clone()],
                _ if key.starts_with('.') => vec![format!("*@*{key}")],
                _ if has_subdomains => vec![format!("*@{key}"), format!("*@*.{key}")],
                _ => vec![format!("*@{key}")],
            };
            if !patterns.iter().all(|pattern| is_sound(pattern)) {
                sheet.leave_out(&origin, "no recipient looks like that");
                continue;
            }
            let fate = if value == ":" { Fate::Usual } else { self.fate(&value, "", None, sheet) };
            transports.extend(patterns.into_iter().map(|pattern| Transport {
                pattern,
                fate: fate.clone(),
                origin: origin.clone(),
            }));
        }
        transports
    }

    /// `value` is `transport:nexthop`, where either may be empty.
    fn fate(&mut self, value: &str, usual_hop: &str, sender: Option<&str>, sheet: &mut Sheet) -> Fate {
        let (name, next_hop) = value.split_once(':').unwrap_or((value, ""));
        let (name, next_hop) = (if name.trim().is_empty() { "smtp" } else { name.trim() }, next_hop.trim());
        let service = self.services.iter().find(|service| service.name == name && service.kind == "unix");
        let own = service.map(|service| self.settings.of_service(&service.options));
        match service.map_or(name, |service| &service.program) {
            "smtp" | "relay" => {
                let next_hop = if next_hop.is_empty() { usual_hop } else { next_hop };
                let processor = self.hops.processor(own.as_ref().unwrap_or(self.settings), next_hop, sender, sheet);
                processor.map_or(Fate::Held, Fate::Sent)
            }
            "error" if name != "retry" => {
                Fate::Rejected(reply("5.0.0", if next_hop.is_empty() { "not deliverable" } else { next_hop }))
            }
            "discard" => Fate::Discarded,
            _ => Fate::Held,
        }
    }
}
