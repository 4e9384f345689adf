//! Rules for what Postfix does to recipients, as far as the alias files do not do it.
//!
//! The relay applies the alias files first, and then the rules, once. A rule's own addresses are final, unless they
//! are on this machine. So a redirect is written with the addresses at which Postfix would end up.

use std::collections::{BTreeSet, HashSet};

use serde_json::json;
use wildmatch::WildMatch;

use super::addresses::Addressing;
use super::alias_files::Alias;
use super::maps::MapEntry;
use super::routes::{TransportEntry, Treatment, transport_of};
use super::rule;
use super::settings::{MainCf, match_list, words};
use crate::import::sheet::{Sheet, TomlTable};
use crate::rules::{Target, TargetKind};

/// Patterns may lead to each other without end.
const MAX_DEPTH: usize = 20;

/// Where a redirect leads.
#[derive(Default)]
struct Targets {
    addresses: Vec<String>,
    /// Postfix does not relay to one of `addresses`.
    must_hold: bool,
    /// The addresses that have been followed.
    followed: HashSet<String>,
}

impl Addressing {
    pub fn add_recipient_rules(&self, settings: &MainCf<'_>, sheet: &mut Sheet) {
        let mut redirected = self.add_virtual_rules(sheet);
        redirected.extend(self.add_local_domains(sheet));
        self.add_generic_rules(sheet);
        self.add_endings(settings, &redirected, sheet);
        if let Some(address) = settings.take("always_bcc", |text| Some(self.completed(text))) {
            let mut targets = Targets::default();
            self.follow(&address, &mut Vec::new(), &mut targets);
            if targets.must_hold || targets.addresses.is_empty() {
                sheet.demand(format!("Replace always_bcc = {address}, since Postfix does not relay all its mail."));
            } else {
                sheet.add_if_valid(&rule("always_bcc").with("copy", targets.addresses), "always_bcc");
            }
        }
    }

    /// Adds to `targets` the addresses that `address` leads to. `path` has the addresses that led to it.
    fn follow(&self, address: &str, path: &mut Vec<String>, targets: &mut Targets) {
        let key = address.to_lowercase();
        if path.contains(&key) || path.len() >= MAX_DEPTH {
            return self.settle(address, targets);
        }
        if !targets.followed.insert(key.clone()) {
            return;
        }
        let mut next = Vec::new();
        match self.virtual_entry(address) {
            Some(entry) if !self.files.has(entry) => next = self.values_of(entry, address),
            _ => {
                for Target { recipient, kind, led_by, .. } in self.files.expand(address) {
                    // A bare target with no alias must stay held, even if Postfix relays mail for `hostname`.
                    if kind != TargetKind::Mailbox && !led_by.is_empty() {
                        targets.addresses.push(self.rewritten("@localhost", recipient.address.as_str()));
                    } else {
                        next.push(recipient.address.to_string());
                    }
                }
            }
        }
        path.push(key);
        next.iter().for_each(|next| self.follow(next, path, targets));
        path.pop();
    }

    fn values_of(&self, entry: &MapEntry, address: &str) -> Vec<String> {
        words(&entry.value).iter().map(|value| self.rewritten(value, address)).collect()
    }

    /// Adds an address that leads no further.
    fn settle(&self, address: &str, targets: &mut Targets) {
        let address = if self.is_local(address) {
            // The relay holds the mail for a name at localhost that has no alias.
            self.rewritten("@localhost", address)
        } else {
            match self.treatment_of(address) {
                Treatment::Rejected(_) | Treatment::Discarded => return,
                Treatment::Held => targets.must_hold = true,
                Treatment::Usual | Treatment::Sent(_) => {}
            }
            self.as_sent(address.into())
        };
        let address = match address.rsplit_once('@') {
            Some((name, domain)) if name.contains(['*', '?']) => format!("{{local}}@{domain}"),
            _ => address,
        };
        if !targets.addresses.contains(&address) {
            targets.addresses.push(address);
        }
    }

    fn treatment_of(&self, address: &str) -> &Treatment {
        transport_of(&self.transports, address).map_or(&Treatment::Usual, |transport| &transport.treatment)
    }

    /// Adds a rule for each virtual entry that is in no alias file. Gives the patterns that are redirected.
    fn add_virtual_rules(&self, sheet: &mut Sheet) -> Vec<String> {
        let mut redirected = Vec::new();
        for entry in &self.virtuals.entries {
            let mut patterns = self.patterns(entry);
            if self.files.has(entry) {
                // Postfix also looks for a bare name at a myorigin that is not local, and an alias file does not.
                patterns.retain(|pattern| !entry.key.contains('@') && self.is_at_remote_origin(pattern));
                patterns.retain(|pattern| self.virtual_entry(pattern).is_some_and(|found| found.key == entry.key));
            }
            if patterns.is_empty() || self.declares_domain(entry) {
                continue;
            }
            let origin = &entry.origin;
            let mut targets = Targets::default();
            if !(entry.is_pattern && entry.is_in_doubt) {
                for value in self.values_of(entry, &patterns[0]) {
                    self.follow(&value, &mut vec![patterns[0].clone()], &mut targets);
                }
            }
            // An entry that maps an address to itself ends Postfix's lookups.
            let is_exception = |alias: &Alias, target: &str| {
                let is_first = self.virtual_entry(&alias.address).is_some_and(|found| self.files.has(found));
                is_first && (target == alias.address || !matches_any(&patterns, target))
            };
            let matching = self.rule_beside_aliases(origin, &patterns, is_exception);
            let redirect = matching.clone().with("redirect", targets.addresses.clone());
            if targets.addresses.is_empty() || !redirect.is_valid() {
                sheet.advise(format!("A rule holds the mail for {origin}, since it leads to no sure address."));
                sheet.add_if_valid(&matching.with("hold", true), origin);
                continue;
            }
            if targets.must_hold {
                sheet.advise(format!("A rule holds the mail for {origin}, since Postfix does not relay its targets."));
            }
            sheet.add(&redirect.with("hold", targets.must_hold.then_some(true)));
            redirected.extend(patterns);
        }
        redirected
    }

    fn is_at_remote_origin(&self, address: &str) -> bool {
        self.origin != self.hostname && address.ends_with(&format!("@{}", self.origin)) && !self.is_local(address)
    }

    fn add_generic_rules(&self, sheet: &mut Sheet) {
        for entry in &self.generic.entries {
            let mut patterns = self.patterns(entry);
            patterns.retain(|pattern| !self.is_local(pattern));
            if patterns.is_empty() {
                continue;
            }
            let matching = self.rule_beside_aliases(&entry.origin, &patterns, |_, to| !matches_any(&patterns, to));
            sheet.add_if_valid(&matching.with("redirect", self.rewritten(&entry.value, "{local}")), &entry.origin);
        }
    }

    /// A rule for `patterns`, with no action yet. `is_exception` picks the targets of matching aliases to leave alone.
    fn rule_beside_aliases(
        &self,
        name: &str,
        patterns: &[String],
        is_exception: impl Fn(&Alias, &str) -> bool,
    ) -> TomlTable {
        let mut exceptions = BTreeSet::new();
        for alias in &self.files.aliases {
            if patterns.iter().any(|pattern| alias.overlaps(pattern)) {
                let targets = alias.targets.iter().map(|target| target.recipient.address.as_str().to_lowercase());
                exceptions.extend(targets.filter(|target| is_exception(alias, target)));
            }
        }
        let unless = (!exceptions.is_empty()).then(|| json!({ "recipient": exceptions }));
        rule(name).with("recipient", patterns).with("unless", unless)
    }

    /// Has the aliases of bare names apply at the other domains of `mydestination`, as they do at `hostname`.
    /// Gives the patterns that are redirected.
    fn add_local_domains(&self, sheet: &mut Sheet) -> Vec<String> {
        let named = self.files.aliases.iter().filter_map(|alias| Some((alias.bare_name.as_ref()?, &alias.targets)));
        let named: Vec<(&String, &Vec<Target>)> = named.collect();
        let mut patterns = Vec::new();
        for domain in self.local_domains().filter(|domain| **domain != self.hostname) {
            let everyone = format!("*@{domain}");
            let mut addresses = Vec::new();
            for (name, targets) in &named {
                let address = format!("{name}@{domain}");
                let has_own_entry = self.virtual_entry(&address).is_some_and(|entry| entry.key != **name);
                if !has_own_entry && targets.iter().all(|target| self.needs_no_rule(target)) {
                    addresses.push(address);
                }
            }
            if addresses.len() == named.len() && !self.files.aliases.iter().any(|alias| alias.overlaps(&everyone)) {
                patterns.push(everyone);
                continue;
            }
            sheet.advise(format!(
                "At {domain}, only the bare aliases that the rule \"local domains\" lists apply. For all of them, \
                 add the line \"@{domain} @localhost\" to an alias file."
            ));
            patterns.extend(addresses);
        }
        if !patterns.is_empty() {
            let redirect = rule("local domains").with("recipient", patterns.clone());
            sheet.add(&redirect.with("redirect", "{local}@localhost"));
        }
        patterns
    }

    /// Whether the relay does with this target what Postfix does, even if no rule sees the target.
    fn needs_no_rule(&self, target: &Target) -> bool {
        let address = target.recipient.address.as_str();
        let is_relayed = matches!(self.treatment_of(address), Treatment::Usual | Treatment::Sent(_));
        let is_changed = self.as_sent(address.into()) != address
            || self.virtual_entry(address).is_some_and(|entry| !self.files.has(entry));
        target.kind != TargetKind::Mailbox || (is_relayed && !is_changed && !self.is_local(address))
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

    /// What becomes of recipients that have no alias, in the order in which Postfix decides it.
    fn endings(&self, settings: &MainCf<'_>) -> Vec<TransportEntry> {
        let of_domain = |domain: &String, treatment: Treatment, origin: &str| TransportEntry {
            pattern: format!("*@{domain}"),
            treatment,
            origin: origin.into(),
        };
        let unknown = Treatment::Rejected("550 5.1.1 User unknown in virtual alias table".into());
        let declared = self.virtuals.entries.iter().filter(|entry| self.declares_domain(entry)).map(|entry| &entry.key);
        let listed = settings.take("virtual_alias_domains", |text| {
            if text.contains([':', '/']) { None } else { Some(match_list(text)) }
        });
        let (mapped, default): (Vec<TransportEntry>, Vec<TransportEntry>) =
            self.transports.iter().cloned().partition(|transport| transport.origin.starts_with("transport_maps"));
        let aliased = declared.chain(listed.iter().flatten());
        let mut endings: Vec<TransportEntry> =
            aliased.map(|domain| of_domain(domain, unknown.clone(), "virtual_alias_domains")).collect();
        endings.extend(mapped.into_iter().filter(|one| one.treatment != Treatment::Usual || one.pattern != "*"));
        endings.extend(self.local_domains().map(|domain| of_domain(domain, Treatment::Held, "mydestination")));
        endings.extend(default);
        endings
    }

    /// Adds rules that reject, discard or hold for the recipients whose mail Postfix does not relay.
    fn add_endings(&self, settings: &MainCf<'_>, redirected: &[String], sheet: &mut Sheet) {
        let mut earlier = redirected.to_vec();
        // An address with an alias is decided by where the alias leads.
        let key = if self.files.paths.is_empty() { "recipient" } else { "final_recipient" };
        for TransportEntry { pattern, treatment, origin } in self.endings(settings) {
            if earlier.contains(&pattern) {
                continue;
            }
            let wide = WildMatch::new(&pattern);
            let exceptions: Vec<&String> =
                earlier.iter().filter(|other| wide.matches(other) || other.starts_with("*@*")).collect();
            let unless = (!exceptions.is_empty()).then(|| json!({ "recipient": exceptions }));
            let ending = rule(&origin).with(key, pattern.as_str()).with("unless", unless);
            earlier.push(pattern.clone());
            let ending = match treatment {
                Treatment::Usual | Treatment::Sent(_) => continue,
                Treatment::Rejected(reply) => ending.with("reject", reply),
                Treatment::Discarded => ending.with("discard", true),
                Treatment::Held => {
                    sheet.advise(format!(
                        "Postfix does not relay mail for {pattern} ({origin}), so a rule holds what has no alias."
                    ));
                    ending.with("hold", true)
                }
            };
            sheet.add_if_valid(&ending, &origin);
        }
    }
}

fn matches_any(patterns: &[String], address: &str) -> bool {
    patterns.iter().any(|pattern| WildMatch::new(pattern).matches(address))
}
