//! Where mail goes: transport(5), the sender's relay, and `relayhost`, in that order.

use std::cmp::Reverse;
use std::collections::HashSet;

use wildmatch::WildMatch;

use super::hops::Hops;
use super::maps::{self, MapEntry};
use super::master::Service;
use super::settings::MainCf;
use crate::import::sheet::{Sheet, TomlTable};

/// What becomes of the recipients that match a pattern.
#[derive(Clone)]
pub struct TransportEntry {
    pub pattern: String,
    pub treatment: Treatment,
    pub origin: String,
}

#[derive(Clone, PartialEq)]
pub enum Treatment {
    /// As if there were no entry.
    Usual,
    Sent(String),
    Rejected(String),
    Discarded,
    /// Postfix delivers the mail in a way that a relay cannot.
    Held,
}

/// The first entry whose pattern matches `address`.
pub fn transport_of<'a>(transports: &'a [TransportEntry], address: &str) -> Option<&'a TransportEntry> {
    transports.iter().find(|transport| WildMatch::new_case_insensitive(&transport.pattern).matches(address))
}

pub fn reply(usual_status: &str, text: &str) -> String {
    let has_status = text
        .split(' ')
        .next()
        .is_some_and(|word| word.len() > 4 && word.chars().all(|c| c.is_ascii_digit() || c == '.'));
    let text = text.replace(|c: char| !c.is_ascii(), "?");
    if !has_status {
        format!("550 {usual_status} {text}")
    } else if text.starts_with('4') {
        format!("450 {text}")
    } else {
        format!("550 {text}")
    }
}

struct Router<'a> {
    settings: &'a MainCf<'a>,
    services: &'a [Service],
    hops: Hops,
}

/// What Postfix does to senders before it routes their mail. respool routes by the sender as it came.
pub struct SenderRewrite {
    pub patterns: Vec<String>,
    /// An address, or `@domain` to keep the name.
    pub to: String,
}

#[derive(Clone)]
struct ImportedRoute {
    sender: Option<String>,
    recipient: Option<String>,
    processor: String,
}

/// Adds the processors and the routes, and gives the entries for recipients.
pub fn add(
    settings: &MainCf<'_>,
    services: &[Service],
    rewrites: &[SenderRewrite],
    sheet: &mut Sheet,
) -> Vec<TransportEntry> {
    let mut router = Router { settings, services, hops: Hops::new(settings, sheet) };
    let usual = router.treatment_of(&settings.text("default_transport"), &settings.text("relayhost"), None, sheet);
    let outbound = Treatment::Sent("outbound".into());
    if usual != outbound {
        // Mail that is released needs a next hop.
        router.hops.processor(settings, &settings.text("relayhost"), None, sheet);
    }
    let mut transports = router.transports(sheet);
    let mut usual_routes = router.sender_routes(rewrites, sheet);
    usual_routes.push(ImportedRoute { sender: None, recipient: None, processor: "outbound".into() });
    let mut routes = Vec::new();
    for TransportEntry { pattern, treatment, .. } in &transports {
        let recipient = Some(pattern.clone());
        match treatment {
            Treatment::Sent(processor) => {
                routes.push(ImportedRoute { sender: None, recipient, processor: processor.clone() })
            }
            Treatment::Usual => routes.extend(
                usual_routes.iter().map(|usual| ImportedRoute { recipient: recipient.clone(), ..usual.clone() }),
            ),
            Treatment::Rejected(_) | Treatment::Discarded | Treatment::Held => {}
        }
    }
    routes.extend(usual_routes);
    let routes = router.with_tls_policies(routes, sheet);
    router.hops.add_to(sheet);
    for ImportedRoute { sender, recipient, processor } in routes {
        if sender.is_some() || recipient.is_some() {
            let route = TomlTable::new("[[route]]").with("sender", sender).with("recipient", recipient);
            sheet.add(&route.with("processor", processor));
        }
    }
    if usual != outbound {
        transports.push(TransportEntry {
            pattern: "*".into(),
            treatment: usual,
            origin: "default_transport and relayhost".into(),
        });
    }
    transports
}

/// Each pattern of senders as they come, with the sender that Postfix then routes by. The first that matches decides.
fn senders_as_routed(keys: &[String], rewrites: &[SenderRewrite]) -> Vec<(String, String)> {
    let mut senders = Vec::new();
    for SenderRewrite { patterns, to } in rewrites {
        for pattern in patterns {
            if !to.starts_with('@') {
                senders.push((pattern.clone(), to.clone()));
                continue;
            }
            let (name, domain) = pattern.rsplit_once('@').unwrap_or((pattern, "*"));
            // Single names at the new domain may have next hops of their own.
            let own_names = keys.iter().filter_map(|key| key.strip_suffix(to.as_str()));
            for own in own_names.filter(|own| !own.is_empty() && WildMatch::new(name).matches(own)) {
                senders.push((format!("{own}@{domain}"), format!("{own}{to}")));
            }
            senders.push((pattern.clone(), format!("{name}{to}")));
        }
    }
    for key in keys {
        let pattern = if key.starts_with('@') { format!("*{key}") } else { key.clone() };
        senders.push((pattern, key.clone()));
    }
    senders
}

fn is_sound(pattern: &str) -> bool {
    pattern.contains(['@', '*']) && !pattern.starts_with('@') && !pattern.contains('{')
}

impl Router<'_> {
    fn sender_routes(&mut self, rewrites: &[SenderRewrite], sheet: &mut Sheet) -> Vec<ImportedRoute> {
        let settings = self.settings;
        let relays = maps::read(settings, "sender_dependent_relayhost_maps", sheet);
        let own_transports = maps::read(settings, "sender_dependent_default_transport_maps", sheet);
        let mut keys: Vec<String> = relays.iter().chain(&own_transports).map(|entry| entry.key.clone()).collect();
        keys.extend(self.hops.senders(settings));
        if keys.is_empty() {
            return Vec::new();
        }
        keys.sort_by_key(|key| (key.starts_with('@'), key.contains('*')));
        let mut routes: Vec<ImportedRoute> = Vec::new();
        let mut routed = HashSet::new();
        for (pattern, sender) in senders_as_routed(&keys, rewrites) {
            if !routed.insert(pattern.clone()) {
                continue;
            }
            let own = |entries: &[MapEntry], usual: &str| {
                let found =
                    maps::find_address(entries, &sender).filter(|entry| !entry.value.eq_ignore_ascii_case("DUNNO"));
                found.map_or_else(|| settings.text(usual), |entry| entry.value.clone())
            };
            let transport = own(&own_transports, "default_transport");
            let relay = own(&relays, "relayhost");
            match self.treatment_of(&transport, &relay, Some(&sender), sheet) {
                Treatment::Sent(processor) if is_sound(&pattern) || pattern == "<>" => {
                    routes.push(ImportedRoute { sender: Some(pattern), recipient: None, processor })
                }
                Treatment::Sent(_) => {
                    sheet.leave_out(&format!("the next hop for the sender {sender}"), "a route cannot say it")
                }
                _ => {
                    sheet.advise(format!("Postfix does not relay mail from {sender}, so a rule holds it."));
                    let origin = format!("the transport for the sender {sender}");
                    let rule = TomlTable::new("[[rule]]").with("name", origin.as_str()).with("sender", pattern);
                    sheet.add_if_valid(&rule.with("hold", true), &origin);
                }
            }
        }
        routes
    }

    /// Under MX delivery, a domain's TLS policy needs a route of its own before each route that the domain's mail may take.
    fn with_tls_policies(&mut self, routes: Vec<ImportedRoute>, sheet: &mut Sheet) -> Vec<ImportedRoute> {
        let policies = self.hops.policies.of_domains();
        let mut all = Vec::new();
        for route in routes {
            let wanted = route.recipient.as_deref().unwrap_or("*");
            if self.hops.delivers_by_mx(&route.processor) {
                for (domain, level) in &policies {
                    let recipient = match domain {
                        _ if WildMatch::new(wanted).matches(domain) => domain,
                        _ if WildMatch::new(domain).matches(wanted) => wanted,
                        _ => continue,
                    };
                    let processor = self.hops.mx_processor(self.settings, level, sheet);
                    all.push(ImportedRoute {
                        sender: route.sender.clone(),
                        recipient: Some(recipient.into()),
                        processor,
                    });
                }
            }
            all.push(route);
        }
        all
    }

    /// In the order in which Postfix tries them: an address, its domain, and then ever shorter parents.
    fn transports(&mut self, sheet: &mut Sheet) -> Vec<TransportEntry> {
        let mut entries = maps::read_for_recipients(self.settings, "transport_maps", sheet).entries;
        entries.sort_by_key(|entry| {
            if entry.is_pattern || entry.key.contains('@') {
                (0, Reverse(0))
            } else {
                (1 + u8::from(entry.key.starts_with(['.', '*'])), Reverse(entry.key.len()))
            }
        });
        let has_subdomains =
            self.settings.list("parent_domain_matches_subdomains").iter().any(|word| word == "transport_maps");
        let mut transports = Vec::new();
        for MapEntry { key, is_pattern, value, origin, is_in_doubt, .. } in entries {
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
            let mut treatment = match &*value {
                ":" => Treatment::Usual,
                _ if is_pattern && value.contains('$') => Treatment::Held,
                _ => self.treatment_of(&value, "", None, sheet),
            };
            if is_in_doubt && matches!(treatment, Treatment::Rejected(_) | Treatment::Discarded) {
                treatment = Treatment::Held;
            }
            transports.extend(patterns.into_iter().map(|pattern| TransportEntry {
                pattern,
                treatment: treatment.clone(),
                origin: origin.clone(),
            }));
        }
        transports
    }

    /// `value` is `transport:nexthop`, where either may be empty.
    fn treatment_of(&mut self, value: &str, usual_hop: &str, sender: Option<&str>, sheet: &mut Sheet) -> Treatment {
        let (name, next_hop) = value.split_once(':').unwrap_or((value, ""));
        let name = if name.trim().is_empty() { "smtp" } else { name.trim() };
        let next_hop = next_hop.trim();
        let service = self.services.iter().find(|service| service.name == name && service.kind == "unix");
        let own = service.map(|service| self.settings.of_service(&service.options));
        match service.map_or(name, |service| &service.program) {
            _ if self.settings.list("defer_transports").iter().any(|deferred| deferred == name) => Treatment::Held,
            "smtp" | "relay" => {
                let next_hop = if next_hop.is_empty() { usual_hop } else { next_hop };
                let processor = self.hops.processor(own.as_ref().unwrap_or(self.settings), next_hop, sender, sheet);
                processor.map_or(Treatment::Held, Treatment::Sent)
            }
            "error" if name != "retry" => {
                Treatment::Rejected(reply("5.0.0", if next_hop.is_empty() { "not deliverable" } else { next_hop }))
            }
            "discard" => Treatment::Discarded,
            _ => Treatment::Held,
        }
    }
}
