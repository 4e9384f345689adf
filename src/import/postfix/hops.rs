//! A processor for each next hop, with the login and the TLS that Postfix would use there.
//!
//! Hops with the same settings and login share a processor. The first processor that is no fallback is `outbound`.
//! A login that no processor has used by the end is listed as left out.

use std::collections::BTreeSet;

use super::listeners::port;
use super::maps::{self, MapEntry};
use super::settings::{MainCf, words};
use super::tls::{self, TlsPolicies};
use crate::config::{Gateway, PASSWORD_PLACEHOLDER, provider_at};
use crate::import::sheet::{Sheet, TomlTable};
use crate::mail::dns_name;

pub struct Hops {
    logins: Vec<MapEntry>,
    used_logins: BTreeSet<String>,
    pub policies: TlsPolicies,
    processors: Vec<ImportedProcessor>,
}

struct ImportedProcessor {
    name: String,
    table: TomlTable,
    login_key: Option<String>,
}

/// Hosts that come one after another, and can share a processor since they share a login and a level of TLS.
struct HostGroup {
    gateways: Vec<Gateway>,
    login: Option<MapEntry>,
    tls_level: String,
}

impl Hops {
    pub fn new(settings: &MainCf<'_>, sheet: &mut Sheet) -> Self {
        Self {
            logins: maps::read(settings, "smtp_sasl_password_maps", sheet),
            used_logins: BTreeSet::new(),
            policies: TlsPolicies::read(settings, sheet),
            processors: Vec::new(),
        }
    }

    /// The keys of the logins that belong to a sender.
    pub fn senders(&self, settings: &MainCf<'_>) -> Vec<String> {
        let is_on = settings.is_yes("smtp_sender_dependent_authentication");
        self.logins
            .iter()
            .filter(|login| is_on && !login.is_pattern && login.key.contains('@'))
            .map(|login| login.key.clone())
            .collect()
    }

    /// Gives the processor's name, or `None` for a next hop that is no host. An empty hop means delivery by MX.
    pub fn processor(
        &mut self,
        settings: &MainCf<'_>,
        next_hop: &str,
        sender: Option<&str>,
        sheet: &mut Sheet,
    ) -> Option<String> {
        let mut hops = words(next_hop);
        if !hops.is_empty() {
            hops.extend(settings.list("smtp_fallback_relay"));
        }
        let mut groups: Vec<HostGroup> = Vec::new();
        for hop in &hops {
            let gateway = gateway(hop, sheet)?;
            let login = self.login(settings, sender, &gateway.host, hop);
            let tls_level = self.policies.level(settings, hop);
            let value_of = |login: &Option<MapEntry>| login.as_ref().map(|login| login.value.clone());
            match groups.last_mut() {
                Some(last) if value_of(&last.login) == value_of(&login) && last.tls_level == tls_level => {
                    last.gateways.push(gateway)
                }
                _ => groups.push(HostGroup { gateways: vec![gateway], login, tls_level }),
            }
        }
        let Some(first) = groups.first() else {
            let level = self.policies.level(settings, "");
            return Some(self.mx_processor(settings, &level, sheet));
        };
        let fallback = groups.get(1).map(|second| self.add(second.table(settings, sheet), second, "fallback", sheet));
        if let Some(name) = &fallback {
            sheet.advise(format!(
                "The hosts of processor {name} have a login or TLS of their own. It makes all retries of the mail that it gets."
            ));
        }
        for gateway in groups.iter().skip(2).flat_map(|group| &group.gateways) {
            sheet.leave_out(&format!("the fallback host {gateway}"), "it would need a third login or level of TLS");
        }
        Some(self.add(first.table(settings, sheet).with("retry.retry_processor", fallback), first, "hop", sheet))
    }

    /// Gives the name of a processor that delivers by MX at this security level.
    pub fn mx_processor(&mut self, settings: &MainCf<'_>, tls_level: &str, sheet: &mut Sheet) -> String {
        let group = HostGroup { gateways: Vec::new(), login: None, tls_level: tls_level.into() };
        self.add(group.table(settings, sheet), &group, "hop", sheet)
    }

    pub fn delivers_by_mx(&self, name: &str) -> bool {
        self.processors.iter().any(|processor| processor.name == name && !processor.table.has("gateway"))
    }

    /// Adds a processor unless an equal one exists, and gives its name. The first of `kind` "hop" is `outbound`.
    fn add(&mut self, table: TomlTable, group: &HostGroup, kind: &str, sheet: &mut Sheet) -> String {
        let login_key = group.login.as_ref().map(|login| login.key.clone());
        if let Some(same) = self.processors.iter().find(|known| known.table == table && known.login_key == login_key) {
            return same.name.clone();
        }
        let is_outbound = kind == "hop" && self.processors.iter().all(|known| known.name != "outbound");
        let name = if is_outbound { "outbound".into() } else { format!("{kind}{}", self.processors.len().max(1)) };
        if let Some(key) = &login_key {
            sheet.advise(format!(
                "Replace the password of processor {name} with that of {key} in smtp_sasl_password_maps."
            ));
            self.used_logins.insert(key.clone());
        }
        group.suggest_preset(&name, sheet);
        self.processors.push(ImportedProcessor { name: name.clone(), table, login_key });
        name
    }

    fn login(&self, settings: &MainCf<'_>, sender: Option<&str>, host: &str, hop: &str) -> Option<MapEntry> {
        let by_sender = match sender {
            Some(sender) if settings.is_yes("smtp_sender_dependent_authentication") => {
                maps::find_address(&self.logins, sender)
            }
            _ => None,
        };
        let found =
            by_sender.or_else(|| maps::find(&self.logins, host, &[])).or_else(|| maps::find(&self.logins, hop, &[]));
        // With no colon there is no telling a name from a password.
        let has_name = |login: &&MapEntry| login.value.find(':').is_some_and(|colon| colon > 0);
        let login = found.filter(has_name)?;
        if settings.is_yes("smtp_sasl_auth_enable") { Some(login.clone()) } else { None }
    }

    pub fn add_to(self, sheet: &mut Sheet) {
        for ImportedProcessor { name, mut table, .. } in self.processors {
            table.heading = format!("[processor.{name}]");
            sheet.add(&table);
        }
        for login in self.logins.iter().filter(|login| !self.used_logins.contains(&login.key)) {
            sheet.leave_out(&login.origin, "Postfix uses it for none of these hops");
        }
    }
}

impl HostGroup {
    fn suggest_preset(&self, processor: &str, sheet: &mut Sheet) {
        let Some(gateway) = self.gateways.first() else { return };
        let host = gateway.host.trim_end_matches('.');
        let Some((preset, _)) = provider_at(gateway) else { return };
        let region = match host.split('.').nth(1) {
            Some(region) if preset == "ses" => format!(" and region = \"{region}\""),
            _ => String::new(),
        };
        sheet.advise(format!(
            "{host} has a preset with the provider's limits. To use it, add provider = \"{preset}\"{region} \
             to processor {processor}."
        ));
    }

    fn table(&self, settings: &MainCf<'_>, sheet: &mut Sheet) -> TomlTable {
        let mut table = TomlTable::new("").with("type", "smtp");
        if !self.gateways.is_empty() {
            table.set("gateway", self.gateways.iter().map(Gateway::to_string).collect::<Vec<_>>());
        }
        if let Some(login) = &self.login {
            table.set("username", login.value.split(':').next());
            table.set("password", PASSWORD_PLACEHOLDER);
        }
        tuned(tls::secured(table, &self.tls_level, settings, sheet), settings)
    }
}

fn gateway(hop: &str, sheet: &mut Sheet) -> Option<Gateway> {
    let (host, service) = match hop.rsplit_once(':') {
        Some(parts) if !hop.ends_with(']') => parts,
        _ => (hop, "smtp"),
    };
    let gateway: Gateway = format!("{}:{}", host.to_lowercase().replace("[ipv6:", "["), port(service)?).parse().ok()?;
    if !host.starts_with('[') && gateway.host.parse::<std::net::IpAddr>().is_err() {
        sheet.advise(format!("Postfix looks up the MX of {host}, and respool connects to that name itself. If it has an MX, write that as the gateway."));
    }
    Some(gateway)
}

fn tuned(table: TomlTable, settings: &MainCf<'_>) -> TomlTable {
    let limit = |name: &str| {
        let written = settings
            .number(&format!("smtp_destination_{name}"))
            .or_else(|| settings.number(&format!("default_destination_{name}")));
        written.filter(|limit| (1..=100_000).contains(limit))
    };
    let delay = settings
        .seconds("smtp_destination_rate_delay", 1)
        .or_else(|| settings.seconds("default_destination_rate_delay", 1));
    let source = |(name, is_ipv4): (&str, bool)| {
        settings.take(name, |text| text.parse::<std::net::IpAddr>().ok().filter(|ip| ip.is_ipv4() == is_ipv4))
    };
    let sources: Vec<String> = [("smtp_bind_address", true), ("smtp_bind_address6", false)]
        .into_iter()
        .filter_map(source)
        .map(|ip| ip.to_string())
        .collect();
    table
        .with("source_address", Some(sources).filter(|sources| !sources.is_empty()))
        .with("helo", settings.take("smtp_helo_name", dns_name))
        .with("connections", limit("concurrency_limit"))
        .with("recipients_per_message", limit("recipient_limit"))
        .with("rate", delay.filter(|seconds| *seconds > 0).map(|seconds| format!("1/{}", super::duration(seconds))))
}
