//! Who may relay. Where that is in doubt, fewer clients may than did.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::restrictions::Restrictions;
use super::settings::{MainCf, logical_lines, match_list, words};
use crate::import::read_text;
use crate::import::sheet::{Sheet, TomlTable};

/// Files of networks may name each other in a circle, so their depth is bounded.
const MAX_NESTING: usize = 4;

/// Sets who may relay at `listener`, and gives the restrictions on them. `None` if nobody may.
pub fn allow(listener: &mut TomlTable, settings: &MainCf<'_>, name: &str, sheet: &mut Sheet) -> Option<Restrictions> {
    let mut networks = Networks::default();
    if settings.is_written("mynetworks") {
        networks.read(&settings.match_list("mynetworks"), settings, 0, sheet);
    } else {
        sheet.advise("mynetworks is not set, so only loopback may relay. Add your networks to `allow`.");
        networks.read(&words("127.0.0.0/8 [::1]/128"), settings, 0, sheet);
    }
    let allowed: Vec<String> = networks.allowed.iter().map(IpNet::to_string).collect();
    let mut restrictions = Restrictions::read(settings, sheet);
    let proxied = ["smtpd", "postscreen"].map(|program| format!("{program}_upstream_proxy_protocol"));
    if let Some(setting) = proxied.into_iter().find(|setting| !settings.text(setting).is_empty()) {
        restrictions = restrictions.and(Err(format!("{setting}, whose proxy belongs in `proxy_from`")));
    }
    if let Err(obstacle) = &restrictions {
        sheet.advise(format!(
            "Nobody may relay at {name} without a login, because of {obstacle}. mynetworks has: {}.",
            [allowed, networks.files].concat().join(", ")
        ));
        listener.set("allow", Vec::<String>::new());
        return None;
    }
    listener.set("allow", allowed);
    if !networks.files.is_empty() {
        networks.files.iter().for_each(|file| sheet.advise_to_keep(file));
        listener.set("allow_file", networks.files);
    }
    restrictions.ok()
}

/// The first item that matches a client decides.
#[derive(Default)]
struct Networks {
    allowed: Vec<IpNet>,
    /// The files that the relay reads for itself. Their networks are not in `allowed`.
    files: Vec<String>,
    excluded: Vec<IpNet>,
    /// An item that could not be read may have excluded anyone.
    is_in_doubt: bool,
}

impl Networks {
    fn read(&mut self, items: &[String], settings: &MainCf<'_>, depth: usize, sheet: &mut Sheet) {
        for item in items {
            let (text, is_excluded) = item.strip_prefix('!').map_or((&**item, false), |rest| (rest, true));
            let is_list = !is_excluded && depth < MAX_NESTING && (text.starts_with('/') || text.starts_with("cidr:/"));
            let path = settings.path(text.trim_start_matches("cidr:"));
            let listed = if is_list { read_text(&path).ok() } else { None };
            match (network(text), listed) {
                _ if self.is_in_doubt => {
                    sheet.leave_out(&format!("mynetworks: {item}"), "an item before it may exclude it")
                }
                (Some(network), _) if is_excluded => self.excluded.push(network),
                (Some(network), _) => self.allow(network),
                (None, Some(list)) => {
                    let items: Vec<String> = if text.starts_with('/') {
                        list.lines().flat_map(match_list).collect()
                    } else {
                        // A table has a result behind each network.
                        logical_lines(&list).iter().filter_map(|(_, line)| words(line).into_iter().next()).collect()
                    };
                    let first = self.allowed.len();
                    self.read(&items, settings, depth + 1, sheet);
                    let file = path.display().to_string();
                    if self.excluded.is_empty() && is_list_of(&file, &self.allowed[first..]) {
                        self.allowed.truncate(first);
                        self.files.push(file);
                    }
                }
                (None, None) => {
                    self.is_in_doubt = is_excluded || text.starts_with('/') || text == "if";
                    sheet.leave_out(&format!("mynetworks: {item}"), "it is no network, nor a readable list of them");
                }
            }
        }
    }

    fn allow(&mut self, network: IpNet) {
        if self.excluded.iter().any(|excluded| excluded.contains(&network)) {
            return;
        }
        if self.excluded.iter().any(|excluded| network.contains(excluded)) {
            network.subnets(network.prefix_len() + 1).into_iter().flatten().for_each(|half| self.allow(half));
        } else {
            self.allowed.push(network);
        }
    }
}

/// Whether the relay would find just these networks in the file.
fn is_list_of(file: &str, networks: &[IpNet]) -> bool {
    let Ok(config) = TomlTable::new("[[listener]]").with("allow_file", file).load("localhost") else { return false };
    let found: BTreeSet<IpNet> = config.listeners.iter().flat_map(|listener| listener.allow.all()).collect();
    found == networks.iter().copied().collect()
}

/// Postfix refuses a network with bits set beyond its prefix.
pub fn network(text: &str) -> Option<IpNet> {
    let text = text.replace(['[', ']'], "");
    let network: IpNet = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?;
    if network == network.trunc() { Some(network) } else { None }
}
