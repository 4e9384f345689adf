//! The text tables of `virtual_alias_maps` and `alias_maps`, which the relay reads for itself.
//!
//! A rule's `recipient` also matches an alias that led to the recipient, and Postfix's tables do not. To write
//! rules that leave aliased mail alone, the importer asks the relay's own code where each alias leads.

use wildmatch::WildMatch;

use super::maps::MapEntry;
use crate::config::{Config, ConfigError};
use crate::import::sheet::{Sheet, TomlTable};
use crate::mail::{Address, LocalNames, Recipient};
use crate::rules::{FullName, Target, TargetKind, expand_or_hold};

pub struct AliasFiles {
    /// In the order in which Postfix tries them.
    pub paths: Vec<String>,
    pub aliases: Vec<Alias>,
    config: Config,
}

pub struct Alias {
    /// The key, if it has no domain.
    pub bare_name: Option<String>,
    /// For a whole domain, `*@domain`.
    pub address: String,
    pub targets: Vec<Target>,
}

impl AliasFiles {
    /// Takes those of `paths` that the relay can read. `entries` are the lines of all the tables.
    pub fn read(
        hostname: &str,
        mut paths: Vec<String>,
        entries: &[&MapEntry],
        sheet: &mut Sheet,
    ) -> Result<Self, ConfigError> {
        let load = |paths: &[String]| {
            let root = TomlTable::new("").with("postmaster", Vec::<String>::new()).with("recipient_delimiter", "");
            root.with("aliases", paths).load(hostname)
        };
        paths.retain(|path| match load(std::slice::from_ref(path)) {
            Ok(config) => {
                config.warnings.iter().filter(|warning| warning.contains(path)).for_each(|text| sheet.advise(text));
                sheet.advise_to_keep(path);
                true
            }
            Err(error) => {
                sheet.demand(format!("Mend {path} and import again, since respool cannot read it as aliases: {error}"));
                false
            }
        });
        let mut files = Self { config: load(&paths)?, paths, aliases: Vec::new() };
        for entry in entries {
            if !files.has(entry) {
                continue;
            }
            let (bare_name, address) = match entry.key.find('@') {
                None => (Some(entry.key.clone()), format!("{}@{hostname}", entry.key)),
                Some(0) => (None, format!("*{}", entry.key)),
                Some(_) => (None, entry.key.clone()),
            };
            let targets = files.expand(&address);
            files.aliases.push(Alias { bare_name, address, targets });
        }
        Ok(files)
    }

    pub fn names(&self) -> &LocalNames {
        &self.config.local.names
    }

    /// Whether the relay reads this entry for itself.
    pub fn has(&self, entry: &MapEntry) -> bool {
        entry.file.as_ref().is_some_and(|file| self.paths.contains(file))
    }

    /// Where the files lead `address` today. An address with no alias leads to itself.
    pub fn expand(&self, address: &str) -> Vec<Target> {
        let Some(address) = Address::parse(address, LocalNames::OF_BARE_NAME) else { return Vec::new() };
        let mut targets = expand_or_hold(&self.config.local, &Recipient::plain(address), FullName::MayBeMailbox);
        targets.retain(|target| target.kind != TargetKind::Discarded);
        targets
    }
}

impl Alias {
    pub fn overlaps(&self, pattern: &str) -> bool {
        WildMatch::new(pattern).matches(&self.address) || WildMatch::new(&self.address).matches(pattern)
    }
}
