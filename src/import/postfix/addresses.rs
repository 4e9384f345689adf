//! Rules for what Postfix does to addresses: virtual, aliases, generic and their like.

use std::collections::HashMap;

use serde_json::json;
use wildmatch::WildMatch;

use super::maps::{self, MapEntry};
use super::routes::{SenderRewrite, TransportEntry, Treatment, transport_of};
use super::settings::{MainCf, match_list, words};
use crate::import::read_text;
use crate::import::sheet::{Sheet, TomlTable};

/// Aliases may name each other in a circle, or many times over.
const MAX_LOOKUPS: usize = 1000;

/// A table whose keys are `user@domain`, `user` or `@domain`.
struct Map {
    entries: Vec<MapEntry>,
    places: HashMap<String, usize>,
    pattern_places: Vec<usize>,
}

/// Where an address leads once it is expanded, sorted by what Postfix's transports do there.
#[derive(Default)]
struct Targets {
    sent: Vec<String>,
    /// Postfix delivers to these in a way that a relay cannot.
    held: Vec<String>,
    /// A mailbox, a file or a command.
    has_local: bool,
    /// An address whose mail Postfix discards or rejects.
    has_dropped: bool,
}

pub struct Addressing {
    /// The domain that respool adds to a bare name.
    hostname: String,
    /// The domain that Postfix adds to a bare name: `myorigin`.
    origin: String,
    destinations: Vec<String>,
    /// Empty until the routes have been made.
    transports: Vec<TransportEntry>,
    virtuals: Map,
    aliases: Map,
    generic: Map,
    canonical: Map,
}

impl Addressing {
    pub fn read(settings: &MainCf<'_>, sheet: &mut Sheet) -> Self {
        let hostname = settings.text("myhostname").to_lowercase();
        let names = settings.match_list("mydestination").into_iter().map(|name| name.to_lowercase());
        let (destinations, tables): (Vec<String>, Vec<String>) =
            names.partition(|name| crate::mail::dns_name(name).is_some());
        tables.iter().for_each(|table| sheet.leave_out(&format!("mydestination: {table}"), "it is no domain"));
        Self {
            origin: origin(settings, sheet).unwrap_or(hostname.clone()),
            hostname,
            destinations,
            transports: Vec::new(),
            virtuals: Map::of(maps::read_for_recipients(settings, "virtual_alias_maps", sheet)),
            aliases: Map::of(maps::read(settings, "alias_maps", sheet)),
            generic: Map::of(maps::read(settings, "smtp_generic_maps", sheet)),
            canonical: Map::of(maps::read(settings, "sender_canonical_maps", sheet)),
        }
    }

    pub fn sender_rewrites(&self) -> Vec<SenderRewrite> {
        let rewrite = |entry: &MapEntry| {
            let to = if entry.value.starts_with('@') { entry.value.clone() } else { self.completed(&entry.value) };
            SenderRewrite { patterns: self.patterns(entry), to: to.to_lowercase() }
        };
        let mut rewrites: Vec<SenderRewrite> = self.canonical.entries.iter().map(rewrite).collect();
        if self.origin != self.hostname {
            let patterns = vec![format!("*@{}", self.hostname)];
            rewrites.push(SenderRewrite { patterns, to: format!("@{}", self.origin) });
        }
        rewrites
    }

    pub fn add_rules(mut self, settings: &MainCf<'_>, transports: Vec<TransportEntry>, sheet: &mut Sheet) {
        self.transports = transports;
        self.add_senders(sheet);
        let redirected = self.add_redirects(sheet);
        self.add_endings(settings, &redirected, sheet);
        if let Some(address) = settings.take("always_bcc", |text| Some(self.completed(text))) {
            let Targets { sent, held, .. } = self.targets_of(&address);
            if sent.is_empty() || !held.is_empty() {
                sheet.demand(format!("Replace always_bcc = {address}, as far as Postfix does not relay it."));
            }
            if !sent.is_empty() {
                sheet.add_if_valid(&rule("always_bcc").with("copy", sent), "always_bcc");
            }
        }
    }
}

/// The domain in `myorigin`. Debian's Postfix also takes the name of a file that holds the domain.
fn origin(settings: &MainCf<'_>, sheet: &mut Sheet) -> Option<String> {
    let written = settings.text("myorigin");
    let text = if written.starts_with('/') {
        read_text(&settings.path(&written)).unwrap_or_default()
    } else {
        written.clone()
    };
    let origin = crate::mail::dns_name(text.trim());
    if origin.is_none() {
        sheet.leave_out(&format!("myorigin = {written}"), "it gives no domain");
    }
    origin
}

fn rule(name: &str) -> TomlTable {
    TomlTable::new("[[rule]]").with("name", name)
}

impl Map {
    /// In the order in which Postfix tries them: every table for the whole address, then for the name, then for the domain.
    fn of(mut entries: Vec<MapEntry>) -> Self {
        entries.sort_by_key(|entry| {
            if entry.is_pattern { 0 } else { entry.key.find('@').map_or(2, |at| if at == 0 { 3 } else { 0 }) }
        });
        let places = entries.iter().zip(0..).map(|(entry, place)| (entry.key.clone(), place)).collect();
        let pattern_places = (0..entries.len()).filter(|place| entries[*place].is_pattern).collect();
        Self { entries, places, pattern_places }
    }

    /// The first entry that has this address, or a pattern for it.
    fn for_whole(&self, address: &str) -> Option<&MapEntry> {
        let by_pattern = self.pattern_places.iter().find(|place| self.entries[**place].matches(address));
        self.entries.get(*self.places.get(address).into_iter().chain(by_pattern).min()?)
    }

    fn get(&self, key: &str) -> Option<&MapEntry> {
        self.entries.get(*self.places.get(key)?)
    }
}

impl Addressing {
    fn completed(&self, address: &str) -> String {
        let address = address.trim_matches(['<', '>', '\\']);
        if address.contains('@') { address.into() } else { format!("{address}@{}", self.origin) }
    }

    fn own_domains(&self) -> Vec<&String> {
        let mut domains: Vec<&String> = self.destinations.iter().chain([&self.origin]).collect();
        domains.sort();
        domains.dedup();
        domains
    }

    fn look_up<'m>(&self, map: &'m Map, address: &str) -> Option<&'m MapEntry> {
        let address = address.to_lowercase();
        let (local, domain) = address.rsplit_once('@')?;
        let by_name = || {
            let entry = map.get(local)?;
            let is_own_domain = self.own_domains().iter().any(|own| *own == domain);
            if is_own_domain { Some(entry) } else { None }
        };
        map.for_whole(&address).or_else(by_name).or_else(|| map.get(&format!("@{domain}")))
    }

    /// The addresses that a key stands for. A bare name gets our host name where Postfix's got myorigin.
    fn patterns(&self, entry: &MapEntry) -> Vec<String> {
        let mut patterns = match entry.key.find('@') {
            _ if entry.is_pattern => return vec![if entry.key == "*" { "*@*".into() } else { entry.key.clone() }],
            Some(0) => vec![format!("*{}", entry.key)],
            Some(_) => vec![entry.key.clone()],
            None => self.own_domains().iter().map(|domain| format!("{}@{domain}", entry.key)).collect(),
        };
        let as_bare = patterns.iter().find_map(|pattern| {
            Some(format!("{}@{}", pattern.strip_suffix(&self.origin)?.strip_suffix('@')?, self.hostname))
        });
        if let Some(pattern) = as_bare
            && !patterns.contains(&pattern)
        {
            patterns.push(pattern);
        }
        patterns
    }

    /// `@domain` keeps the name and changes the domain.
    fn rewritten(&self, value: &str, address: &str) -> String {
        let local = address.rsplit_once('@').map_or(address, |(local, _)| local);
        if value.starts_with('@') { format!("{local}{value}") } else { self.completed(value) }
    }

    fn as_sent(&self, address: String) -> String {
        self.look_up(&self.generic, &address).map_or(address.clone(), |entry| self.rewritten(&entry.value, &address))
    }

    fn add_senders(&self, sheet: &mut Sheet) {
        let canonical = self.canonical.entries.iter().map(|entry| (entry, false));
        let generic = self.generic.entries.iter().map(|entry| (entry, true));
        for (entry, is_final) in canonical.chain(generic) {
            let address = self.rewritten(&entry.value, "{local}");
            let address = if is_final { address } else { self.as_sent(address) };
            sheet.add_if_valid(
                &rule(&entry.origin).with("sender", self.patterns(entry)).with("rewrite_sender", address),
                &entry.origin,
            );
        }
        if self.origin != self.hostname {
            sheet.advise(format!(
                "A bare name gets @{}, not myorigin. A rule gives senders there @{}; bare recipients need an alias.",
                self.hostname, self.origin
            ));
            let to_origin = rule("myorigin").with("sender", format!("*@{}", self.hostname));
            sheet.add_if_valid(&to_origin.with("rewrite_sender", format!("{{local}}@{}", self.origin)), "myorigin");
        }
    }

    fn is_local(&self, address: &str) -> bool {
        let is_own =
            address.rsplit_once('@').is_some_and(|(_, domain)| self.destinations.contains(&domain.to_lowercase()));
        let is_taken = |transport: &TransportEntry| {
            !matches!(transport.treatment, Treatment::Usual | Treatment::Held)
                && transport.origin.starts_with("transport_maps")
        };
        is_own && !transport_of(&self.transports, address).is_some_and(is_taken)
    }

    /// A rule applies once, so all of Postfix's steps are taken here. Mailboxes, commands and files stay as they are.
    fn expand(&self, address: &str) -> Vec<String> {
        let mut pending = vec![address.to_owned()];
        let mut seen = Vec::new();
        let mut found = Vec::new();
        while let Some(address) = pending.pop() {
            if seen.len() >= MAX_LOOKUPS {
                break;
            }
            let times = seen.iter().filter(|known: &&String| known.eq_ignore_ascii_case(&address)).count();
            seen.push(address.clone());
            match self.expansion_of(&address, times) {
                Some(entry) => {
                    pending.extend(targets(&entry.value).iter().rev().map(|target| {
                        if is_program(target) { target.clone() } else { self.rewritten(target, &address) }
                    }))
                }
                None if !found.contains(&address) => found.push(address),
                None => {}
            }
        }
        found
    }

    /// The entry that expands `address`, which has been looked up `times` times before. An address that names
    /// itself is not looked up in the same table again: the virtual table comes first, and then the aliases.
    fn expansion_of(&self, address: &str, times: usize) -> Option<&MapEntry> {
        if is_program(address) {
            return None;
        }
        let in_virtuals = self.look_up(&self.virtuals, address);
        let in_aliases = match address.rsplit_once('@') {
            Some((local, _)) if self.is_local(address) => self.aliases.get(&local.to_lowercase()),
            _ => None,
        };
        [in_virtuals, in_aliases].into_iter().flatten().nth(times)
    }

    fn targets_of(&self, address: &str) -> Targets {
        let mut targets = Targets::default();
        for target in self.expand(address) {
            if is_program(&target) || self.is_local(&target) {
                targets.has_local = true;
                continue;
            }
            match transport_of(&self.transports, &target).map(|transport| &transport.treatment) {
                Some(Treatment::Rejected(_) | Treatment::Discarded) => targets.has_dropped = true,
                Some(Treatment::Held) => targets.held.push(self.as_sent(target)),
                Some(Treatment::Usual | Treatment::Sent(_)) | None => targets.sent.push(self.as_sent(target)),
            }
        }
        targets
    }

    /// Gives the patterns of the recipients that are redirected.
    fn add_redirects(&self, sheet: &mut Sheet) -> Vec<String> {
        let mut redirected: Vec<String> = Vec::new();
        let mut given = std::collections::HashSet::new();
        let all = [(&self.virtuals, false), (&self.aliases, true), (&self.generic, false)];
        for (entry, is_alias) in
            all.into_iter().flat_map(|(map, is_alias)| map.entries.iter().map(move |entry| (entry, is_alias)))
        {
            let mut patterns = self.patterns(entry);
            let is_generic = entry.origin.starts_with("smtp_generic_maps");
            // Our own name stands for myorigin only if Postfix would not deliver it here.
            patterns.retain(|pattern| {
                if is_alias {
                    self.is_local(pattern) || self.is_bare_alias(pattern)
                } else {
                    !is_generic || !self.is_local(pattern)
                }
            });
            patterns.retain(|pattern| !given.contains(pattern));
            if self.declares_domain(entry) && !is_alias && !is_generic {
                continue;
            }
            let Some(first) = patterns.first() else {
                if !is_generic {
                    sheet.leave_out(&entry.origin, "no mail reaches it");
                }
                continue;
            };
            let example = match first.rsplit_once('@') {
                Some((local, _)) if is_alias && !self.is_local(first) => format!("{local}@{}", self.origin),
                _ => first.clone(),
            };
            let Targets { sent, held, has_local, has_dropped } = self.targets_of(&example);
            let must_hold = !held.is_empty() || (has_dropped && sent.is_empty());
            let recipients = [sent, held].concat();
            if has_local {
                sheet.leave_out(&format!("{}, as far as it leads to a mailbox, a file or a command", entry.origin), "");
            }
            if entry.is_pattern && entry.is_in_doubt {
                sheet.advise(format!(
                    "A rule holds the mail for {}, since it or a line before it cannot be read.",
                    entry.origin
                ));
                sheet.add_if_valid(
                    &rule(&entry.origin).with("recipient", patterns.clone()).with("hold", true),
                    &entry.origin,
                );
                continue;
            }
            let mut redirect = rule(&entry.origin).with("recipient", patterns.clone());
            if !recipients.is_empty() {
                redirect.set("redirect", recipients.clone());
            }
            if must_hold {
                let origin = &entry.origin;
                sheet.advise(format!("A rule holds the mail for {origin}, since Postfix does not relay its targets."));
                redirect.set("hold", true);
            }
            if must_hold || !recipients.is_empty() {
                sheet.add_if_valid(&redirect, &entry.origin);
            }
            if recipients.iter().any(|recipient| !recipient.contains(['*', '?'])) {
                given.extend(patterns.clone());
                redirected.extend(patterns);
            }
        }
        redirected
    }

    fn is_bare_alias(&self, pattern: &str) -> bool {
        pattern.ends_with(&format!("@{}", self.hostname)) && self.destinations.contains(&self.origin)
    }

    /// In virtual(5), a domain by itself says that it has no other addresses than those listed.
    fn declares_domain(&self, entry: &MapEntry) -> bool {
        let has_addresses =
            || self.virtuals.entries.iter().any(|other| other.key.ends_with(&format!("@{}", entry.key)));
        !entry.is_pattern
            && !entry.key.contains('@')
            && entry.key.contains('.')
            && (!entry.value.contains('@') || has_addresses())
    }

    /// Adds rules that reject, discard or hold for the recipients whose mail Postfix does not relay.
    fn add_endings(&self, settings: &MainCf<'_>, redirected: &[String], sheet: &mut Sheet) {
        let unknown = Treatment::Rejected("550 5.1.1 User unknown in virtual alias table".into());
        let declared =
            self.virtuals.entries.iter().filter(|entry| self.declares_domain(entry)).map(|entry| entry.key.clone());
        let listed = settings.take("virtual_alias_domains", |text| {
            if text.contains([':', '/']) { None } else { Some(match_list(text)) }
        });
        let of_domain = |domain: String, treatment: &Treatment, origin: &str| TransportEntry {
            pattern: format!("*@{domain}"),
            treatment: treatment.clone(),
            origin: origin.into(),
        };
        let aliased: Vec<TransportEntry> = declared
            .chain(listed.unwrap_or_default())
            .map(|domain| of_domain(domain, &unknown, "virtual_alias_domains"))
            .collect();
        let local = self.destinations.iter().filter(|domain| self.is_local(&format!("*@{domain}")));
        let local: Vec<TransportEntry> =
            local.map(|domain| of_domain(domain.clone(), &Treatment::Held, "mydestination")).collect();
        let (mapped, default): (Vec<&TransportEntry>, Vec<&TransportEntry>) =
            self.transports.iter().partition(|transport| transport.origin.starts_with("transport_maps"));
        let mut earlier: Vec<&String> = redirected.iter().collect();
        for TransportEntry { pattern, treatment, origin } in aliased
            .iter()
            .chain(mapped.iter().copied().filter(|one| one.treatment != Treatment::Usual || one.pattern != "*"))
            .chain(&local)
            .chain(default)
        {
            let wide = WildMatch::new(pattern);
            let ending = match treatment {
                Treatment::Rejected(reply) => Some(rule(origin).with("reject", reply.as_str())),
                Treatment::Discarded => Some(rule(origin).with("discard", true)),
                Treatment::Held => Some(rule(origin).with("hold", true)),
                Treatment::Usual | Treatment::Sent(_) => None,
            };
            if let Some(ending) = ending
                && !earlier.contains(&pattern)
            {
                let exceptions: Vec<&&String> =
                    earlier.iter().filter(|other| wide.matches(other) || other.starts_with("*@*")).collect();
                let unless = (!exceptions.is_empty()).then(|| json!({ "recipient": exceptions }));
                sheet.add_if_valid(&ending.with("recipient", pattern.as_str()).with("unless", unless), origin);
            }
            if *treatment == Treatment::Held {
                sheet.advise(format!("Postfix does not relay mail for {pattern} ({origin}), so a rule holds it. Redirect it instead, if you can."));
            }
            earlier.push(pattern);
        }
    }
}

fn targets(value: &str) -> Vec<String> {
    let split = |part: &str| if is_program(part.trim()) { vec![part.trim().to_owned()] } else { words(part) };
    value.split(',').flat_map(split).collect()
}

/// Whether an alias's target is a command, a file or an `:include:` list, and so no address.
fn is_program(target: &str) -> bool {
    target.trim_start_matches('"').starts_with(['|', '/', ':'])
}
