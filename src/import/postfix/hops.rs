//! A processor for each next hop, with the login and the TLS that Postfix would use there.

use std::collections::BTreeSet;

use super::listeners::port;
use super::maps::{self, Entry};
use super::settings::{Settings, words};
use crate::config::{Gateway, PASSWORD_PLACEHOLDER};
use crate::import::sheet::{Sheet, Table};
use crate::mail::dns_name;

pub struct Hops {
    logins: Vec<Entry>,
    used_logins: BTreeSet<String>,
    /// Each with its name, and the key of its login. The first is `outbound`.
    processors: Vec<(String, Table, Option<String>)>,
}

impl Hops {
    pub fn new(settings: &Settings<'_>, sheet: &mut Sheet) -> Self {
        Self {
            logins: maps::read(settings, "smtp_sasl_password_maps", sheet),
            used_logins: BTreeSet::new(),
            processors: Vec::new(),
        }
    }

    /// The keys of the logins that belong to a sender.
    pub fn senders(&self, settings: &Settings<'_>) -> Vec<String> {
        let is_on = settings.is_yes("smtp_sender_dependent_authentication");
        self.logins
            .iter()
            .filter(|login| is_on && !login.is_pattern && login.key.contains('@'))
            .map(|login| login.key.clone())
            .collect()
    }

    /// Gives the processor's name, or `None` for a next hop that is no host. An empty one is each domain's MX.
    pub fn processor(
        &mut self,
        settings: &Settings<'_>,
        next_hop: &str,
        sender: Option<&str>,
        sheet: &mut Sheet,
    ) -> Option<String> {
        let mut hops = words(next_hop);
        if !hops.is_empty() {
            hops.extend(settings.list("smtp_fallback_relay"));
        }
        let gateways: Vec<Gateway> = hops.iter().map(|hop| gateway(hop, sheet)).collect::<Option<_>>()?;
        let login = hops
            .first()
            .zip(gateways.first())
            .and_then(|(hop, gateway)| self.login(settings, sender, &gateway.host, hop));
        let mut table = Table::new("").with("type", "smtp");
        table.set(
            "gateway",
            (!gateways.is_empty()).then(|| gateways.iter().map(Gateway::to_string).collect::<Vec<_>>()),
        );
        if let Some(login) = &login {
            table.set("username", login.value.split(':').next());
            table.set("password", PASSWORD_PLACEHOLDER);
        }
        let has_dane = gateways.is_empty() && settings.text("smtp_tls_security_level").eq_ignore_ascii_case("dane");
        let table = if has_dane { table.with("dane", true) } else { secured(table, settings, login.is_some(), sheet) };
        let table = tuned(table, settings);
        let key = login.map(|login| login.key);
        if let Some((name, ..)) =
            self.processors.iter().find(|(_, known, known_key)| *known == table && *known_key == key)
        {
            return Some(name.clone());
        }
        let name = if self.processors.is_empty() { "outbound".into() } else { format!("hop{}", self.processors.len()) };
        if let Some(key) = &key {
            sheet.advise(format!(
                "Replace the password of processor {name} with that of {key} in smtp_sasl_password_maps."
            ));
            self.used_logins.insert(key.clone());
        }
        self.processors.push((name.clone(), table, key));
        Some(name)
    }

    fn login(&self, settings: &Settings<'_>, sender: Option<&str>, host: &str, hop: &str) -> Option<Entry> {
        let sender = sender.filter(|_| settings.is_yes("smtp_sender_dependent_authentication"));
        let domain = sender.and_then(|sender| Some(&sender[sender.find('@')?..]));
        let find = |key: &str| self.logins.iter().find(|login| login.key.eq_ignore_ascii_case(key));
        let found = [sender, domain, Some(host), Some(hop), Some("*@*")].into_iter().flatten().find_map(find);
        // With no colon there is no telling a name from a password.
        let has_name = |login: &&Entry| login.value.find(':').is_some_and(|colon| colon > 0);
        found.filter(has_name).filter(|_| settings.is_yes("smtp_sasl_auth_enable")).cloned()
    }

    pub fn add_to(self, sheet: &mut Sheet) {
        for (name, mut table, _) in self.processors {
            table.heading = format!("[processor.{name}]");
            sheet.add(&table);
        }
        for login in self.logins.iter().filter(|login| !self.used_logins.contains(&login.key)) {
            sheet.leave_out(&login.origin, "Postfix uses it for none of these hops");
        }
    }
}

fn gateway(hop: &str, sheet: &mut Sheet) -> Option<Gateway> {
    let (host, service) = hop.rsplit_once(':').filter(|_| !hop.ends_with(']')).unwrap_or((hop, "smtp"));
    let gateway: Gateway = format!("{}:{}", host.to_lowercase().replace("[ipv6:", "["), port(service)?).parse().ok()?;
    if !host.starts_with('[') && gateway.host.parse::<std::net::IpAddr>().is_err() {
        sheet.advise(format!("Postfix looks up the MX of {host}, and respool connects to that name itself. If it has an MX, write that as the gateway."));
    }
    Some(gateway)
}

fn secured(table: Table, settings: &Settings<'_>, has_login: bool, sheet: &mut Sheet) -> Table {
    let level = match settings.text("smtp_tls_security_level").to_lowercase() {
        level if !level.is_empty() => level,
        _ if settings.is_yes("smtp_enforce_tls") => "verify".into(),
        _ if settings.is_yes("smtp_use_tls") => "may".into(),
        _ => "none".into(),
    };
    let tls = match &*level {
        _ if settings.is_yes("smtp_tls_wrappermode") => "implicit",
        "none" => return table.with("tls", "none"),
        "may" | "dane" if !has_login => "opportunistic",
        _ => "required",
    };
    if tls != "opportunistic" && ["may", "encrypt"].contains(&&*level) {
        sheet.advise("Postfix took any certificate from a next hop. respool checks it; for a private one, set `ca_file` or `fingerprint`.");
    }
    if !["may", "encrypt", "verify", "secure"].contains(&&*level) {
        sheet.leave_out(&format!("smtp_tls_security_level = {level}"), &format!("TLS is {tls} instead"));
    }
    let loads = |file: &str| Some(settings.path(file)).filter(|path| crate::tls::certificates(path).is_ok());
    let ca_file = (tls != "opportunistic").then(|| settings.take("smtp_tls_CAfile", loads)).flatten();
    table.with("tls", tls).with("ca_file", ca_file.as_deref().and_then(|path| path.to_str()))
}

fn tuned(table: Table, settings: &Settings<'_>) -> Table {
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
