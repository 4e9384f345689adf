//! How Postfix finds an address in its tables, and which addresses are its own.
//!
//! `senders` and `recipients` write the rules that follow from this.

use std::collections::HashMap;

use super::alias_files::AliasFiles;
use super::maps::{self, MapEntry};
use super::routes::{TransportEntry, Treatment, transport_of};
use super::settings::MainCf;
use crate::config::ConfigError;
use crate::import::read_text;
use crate::import::sheet::{Sheet, TomlTable};
use crate::mail::dns_name;

/// A table whose keys are `user@domain`, `user` or `@domain`.
pub struct Map {
    pub entries: Vec<MapEntry>,
    places: HashMap<String, usize>,
    pattern_places: Vec<usize>,
}

pub struct Addressing {
    /// The domain that respool adds to a bare name.
    pub hostname: String,
    /// The domain that Postfix adds to a bare name: `myorigin`.
    pub origin: String,
    destinations: Vec<String>,
    /// Empty until the routes have been made.
    pub transports: Vec<TransportEntry>,
    pub files: AliasFiles,
    /// All of `virtual_alias_maps`, including the entries that are in `files`.
    pub virtuals: Map,
    pub generic: Map,
    pub canonical: Map,
}

impl Addressing {
    pub fn read(settings: &MainCf<'_>, sheet: &mut Sheet) -> Result<Self, ConfigError> {
        let hostname = settings.take("myhostname", dns_name).or_else(|| dns_name(&settings.default_hostname()));
        let hostname = hostname.unwrap_or_else(|| "localhost".into());
        let names = settings.match_list("mydestination").into_iter().map(|name| name.to_lowercase());
        let (mut destinations, tables): (Vec<String>, Vec<String>) = names.partition(|name| dns_name(name).is_some());
        destinations.sort();
        destinations.dedup();
        tables.iter().for_each(|table| sheet.leave_out(&format!("mydestination: {table}"), "it is no domain"));

        let virtuals = maps::read_for_recipients(settings, "virtual_alias_maps", sheet);
        let aliases = maps::read_tables(settings, "alias_maps", sheet);
        let mut paths = virtuals.files.clone();
        if destinations.is_empty() {
            aliases.files.iter().for_each(|file| sheet.leave_out(&format!("alias_maps: {file}"), "no mail is local"));
        } else {
            paths.extend(aliases.files);
        }
        for entry in aliases.entries.iter().filter(|entry| entry.file.is_none()) {
            sheet.leave_out(&entry.origin, "write it in an alias file");
        }
        let entries: Vec<&MapEntry> = virtuals.entries.iter().chain(&aliases.entries).collect();
        Ok(Self {
            files: AliasFiles::read(&hostname, paths, &entries, sheet)?,
            origin: origin(settings, sheet).unwrap_or(hostname.clone()),
            hostname,
            destinations,
            transports: Vec::new(),
            virtuals: Map::of(virtuals.entries),
            generic: Map::of(maps::read(settings, "smtp_generic_maps", sheet)),
            canonical: Map::of(maps::read(settings, "sender_canonical_maps", sheet)),
        })
    }

    /// Adds the keys that stand before the config's first table.
    pub fn add_top_keys(&self, settings: &MainCf<'_>, sheet: &mut Sheet) {
        let mut top = TomlTable::new("").with("hostname", self.hostname.as_str());
        // Otherwise Postfix relays root's mail to root@hostname, as respool does without `postmaster`.
        if !self.destinations.is_empty() || self.origin != self.hostname {
            sheet.advise(
                "Mail for this machine that has no alias is held. Give it an alias or set `postmaster`, \
                 and then release what a rule still holds.",
            );
            top.set("postmaster", Vec::<String>::new());
        }
        if !self.files.paths.is_empty() {
            top.set("aliases", self.files.paths.clone());
        }
        if self.files.paths.len() > 1 && self.virtuals.get(&format!("@{}", self.hostname)).is_some() {
            sheet.advise(format!("A name in alias_maps now comes before @{} in virtual_alias_maps.", self.hostname));
        }
        let delimiters = settings.take("recipient_delimiter", |text| {
            let is_valid = TomlTable::new("").with("recipient_delimiter", text).is_valid();
            is_valid.then(|| text.to_owned())
        });
        sheet.add(&top.with("recipient_delimiter", delimiters.unwrap_or_default()));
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
    let origin = dns_name(text.trim());
    if origin.is_none() {
        sheet.leave_out(&format!("myorigin = {written}"), "it gives no domain");
    }
    origin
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
    pub fn completed(&self, address: &str) -> String {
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

    pub fn virtual_entry(&self, address: &str) -> Option<&MapEntry> {
        self.look_up(&self.virtuals, address)
    }

    /// The addresses that a key stands for. The relay puts its host name in the place of `localhost`, and gives it
    /// to a bare name where Postfix gave myorigin.
    pub fn patterns(&self, entry: &MapEntry) -> Vec<String> {
        let mut patterns = match entry.key.find('@') {
            _ if entry.is_pattern => return vec![if entry.key == "*" { "*@*".into() } else { entry.key.clone() }],
            Some(0) => vec![format!("*{}", entry.key)],
            Some(_) => vec![entry.key.clone()],
            None => self.own_domains().iter().map(|domain| format!("{}@{domain}", entry.key)).collect(),
        };
        let mut parts = patterns.iter().filter_map(|pattern| pattern.rsplit_once('@'));
        let completed = parts.find(|(_, domain)| *domain == self.origin || self.files.names().is_short_form(domain));
        if let Some(pattern) = completed.map(|(name, _)| format!("{name}@{}", self.hostname))
            && !patterns.contains(&pattern)
        {
            patterns.push(pattern);
        }
        patterns
    }

    /// `@domain` keeps the name and changes the domain.
    pub fn rewritten(&self, value: &str, address: &str) -> String {
        let local = address.rsplit_once('@').map_or(address, |(local, _)| local);
        if value.starts_with('@') { format!("{local}{value}") } else { self.completed(value) }
    }

    pub fn as_sent(&self, address: String) -> String {
        self.look_up(&self.generic, &address).map_or(address.clone(), |entry| self.rewritten(&entry.value, &address))
    }

    /// Whether Postfix delivers to this address on this machine.
    pub fn is_local(&self, address: &str) -> bool {
        let is_own =
            address.rsplit_once('@').is_some_and(|(_, domain)| self.destinations.contains(&domain.to_lowercase()));
        let is_taken = |transport: &TransportEntry| {
            !matches!(transport.treatment, Treatment::Usual | Treatment::Held)
                && transport.origin.starts_with("transport_maps")
        };
        is_own && !transport_of(&self.transports, address).is_some_and(is_taken)
    }

    /// The domains that Postfix delivers on this machine. `postmaster` takes care of `localhost` and its like.
    pub fn local_domains(&self) -> impl Iterator<Item = &String> {
        let is_short_form = |domain: &str| self.files.names().is_short_form(domain);
        self.destinations.iter().filter(move |domain| !is_short_form(domain) && self.is_local(&format!("*@{domain}")))
    }
}
