//! Lists of networks, from the config and from list files.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use ipnet::IpNet;

use super::list_file::{self, Entry};
use super::reader::{NETWORK_FORM, Result, Table, Value, parse_network};
use super::watched::{Reading, Watched, WatchedFile};

/// The keys `X` and `X_file` together.
#[derive(Clone, Debug, Default)]
pub struct Networks {
    pub written: Vec<IpNet>,
    pub files: Vec<Arc<WatchedFile<NetworkList>>>,
}

/// A lookup takes one step for each prefix length, however many networks there are.
#[derive(Default)]
pub struct NetworkList {
    networks: HashSet<IpNet>,
    prefix_lengths: BTreeSet<u8>,
    pub digest: Vec<u8>,
}

impl Networks {
    pub fn read(table: &Table<'_>, key: &str) -> Result<Self> {
        let grants_access = key == "allow";
        let file =
            |value: &Value<'_>| value.watched(move |path, reading| NetworkList::read(path, reading, grants_access));
        Ok(Self {
            written: table.list(key, Value::network)?.unwrap_or_default(),
            files: table.list(&format!("{key}_file"), file)?.unwrap_or_default(),
        })
    }

    /// False if neither key names anything. A file that is empty is still given.
    pub fn is_given(&self) -> bool {
        !self.written.is_empty() || !self.files.is_empty()
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.written.iter().any(|network| network.contains(&ip))
            || self.files.iter().any(|file| file.contents().contains(ip))
    }

    /// Every network, with those that the files have now.
    pub fn all(&self) -> Vec<IpNet> {
        let mut all = self.written.clone();
        for file in &self.files {
            all.extend(&file.contents().networks);
        }
        all
    }

    /// Each network and each file, as `check` prints them.
    pub fn names(&self) -> Vec<String> {
        let files = self.files.iter().map(|file| format!("those in {}", file.path().display()));
        self.written.iter().map(IpNet::to_string).chain(files).collect()
    }
}

impl NetworkList {
    fn read(path: &Path, reading: &mut Reading, grants_access: bool) -> std::result::Result<Self, String> {
        let mut list = Self::default();
        let add = |entry: Entry<'_>| {
            if grants_access && entry.action.is_some_and(|action| action != "OK") {
                return Err("this file lists who may relay, so its only action can be OK".into());
            }
            let network = network_of(&entry).ok_or(NETWORK_FORM)?.trunc();
            list.prefix_lengths.insert(network.prefix_len());
            list.networks.insert(network);
            Ok(())
        };
        list.digest = list_file::read(path, reading, add)?;
        Ok(list)
    }

    fn contains(&self, ip: IpAddr) -> bool {
        let mut around = self.prefix_lengths.iter().flat_map(|length| IpNet::new(ip, *length));
        around.any(|network| self.networks.contains(&network.trunc()))
    }
}

fn network_of(entry: &Entry<'_>) -> Option<IpNet> {
    let bytes = entry.text.split('.').count();
    // In an access table, `192.168.1` stands for 192.168.1.0/24.
    if entry.action.is_some() && bytes < 4 && !entry.text.contains([':', '/']) {
        return parse_network(&format!("{}{}/{}", entry.text, ".0".repeat(4 - bytes), 8 * bytes));
    }
    parse_network(&entry.text.replace(['[', ']'], ""))
}
