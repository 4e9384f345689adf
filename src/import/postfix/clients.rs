//! Who may relay. Where that is in doubt, fewer clients may than did.

use std::net::IpAddr;

use ipnet::IpNet;

use super::settings::{MainCf, logical_lines, match_list, words};
use crate::import::read_text;
use crate::import::sheet::Sheet;

const STAGES: [&str; 7] = ["client", "helo", "sender", "relay", "recipient", "data", "end_of_data"];
/// Restrictions that look only at the mail or its syntax, and so keep no client out.
const ABOUT_MAIL: [&str; 8] = [
    "reject_non_fqdn",
    "reject_invalid",
    "reject_unknown_sender",
    "reject_unknown_recipient",
    "reject_unlisted",
    "reject_unauth_pipelining",
    "reject_multi_recipient_bounce",
    "reject_unverified",
];
/// Files of networks may name each other in a circle, so their depth is bounded.
const MAX_NESTING: usize = 4;

pub fn allowed(settings: &MainCf<'_>, listener: &str, sheet: &mut Sheet) -> Vec<String> {
    let mut networks = Networks::default();
    if settings.is_written("mynetworks") {
        networks.read(&settings.match_list("mynetworks"), settings, 0, sheet);
    } else {
        sheet.advise("mynetworks is not set, so only loopback may relay. Add your networks to `allow`.");
        networks.read(&words("127.0.0.0/8 [::1]/128"), settings, 0, sheet);
    }
    let allowed: Vec<String> = networks.allowed.iter().map(IpNet::to_string).collect();
    let obstacles: Vec<String> = STAGES.iter().filter_map(|stage| obstacle(settings, stage, sheet)).collect();
    let proxied = ["smtpd", "postscreen"].map(|program| format!("{program}_upstream_proxy_protocol"));
    let proxied = proxied.into_iter().find(|name| !settings.text(name).is_empty());
    match obstacles.into_iter().next().or(proxied.map(|name| format!("{name}, whose proxy belongs in `proxy_from`"))) {
        Some(obstacle) => {
            sheet.advise(format!(
                "Nobody may relay at {listener} without a login, because of {obstacle}. mynetworks has: {}.",
                allowed.join(", ")
            ));
            Vec::new()
        }
        None => allowed,
    }
}

/// The restriction that keeps some or all of mynetworks from relaying, if one may.
fn obstacle(settings: &MainCf<'_>, stage: &str, sheet: &mut Sheet) -> Option<String> {
    let name = format!("smtpd_{stage}_restrictions");
    let restrictions = settings.list(&name);
    let usual = [
        "permit_mynetworks",
        "permit_sasl_authenticated",
        "reject_unauth_destination",
        "defer_unauth_destination",
        "reject",
        "permit",
    ];
    let others: Vec<&str> = restrictions.iter().map(String::as_str).filter(|word| !usual.contains(word)).collect();
    if !others.is_empty() {
        sheet.leave_out(&format!("{name}: {}", others.join(" ")), "");
    }
    let is_harmless =
        |word: &&String| word.starts_with("permit_") || ABOUT_MAIL.iter().any(|start| word.starts_with(start));
    let mut before_permit =
        restrictions.iter().take_while(|word| !["permit_mynetworks", "permit"].contains(&word.as_str()));
    before_permit.find(|word| !is_harmless(word)).map(|word| format!("{word} in {name}"))
}

/// The first item that matches a client decides.
#[derive(Default)]
struct Networks {
    allowed: Vec<IpNet>,
    excluded: Vec<IpNet>,
    /// An item that could not be read may have excluded anyone.
    is_in_doubt: bool,
}

impl Networks {
    fn read(&mut self, items: &[String], settings: &MainCf<'_>, depth: usize, sheet: &mut Sheet) {
        for item in items {
            let (text, is_excluded) = item.strip_prefix('!').map_or((&**item, false), |rest| (rest, true));
            let is_list = !is_excluded && depth < MAX_NESTING && (text.starts_with('/') || text.starts_with("cidr:/"));
            let listed = if is_list { read_text(&settings.path(text.trim_start_matches("cidr:"))).ok() } else { None };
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
                    self.read(&items, settings, depth + 1, sheet);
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

/// Postfix refuses a network with bits set beyond its prefix.
fn network(text: &str) -> Option<IpNet> {
    let text = text.replace(['[', ']'], "");
    let network: IpNet = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?;
    if network == network.trunc() { Some(network) } else { None }
}
