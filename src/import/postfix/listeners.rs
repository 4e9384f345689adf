//! A listener for each address at which master.cf has smtpd.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::clients;
use super::master::Service;
use super::restrictions::Restrictions;
use super::settings::MainCf;
use crate::import::sheet::{Sheet, TomlTable};
use crate::tls;

pub fn port(text: &str) -> Option<u16> {
    match text {
        "smtp" => Some(25),
        "submission" => Some(587),
        "smtps" | "submissions" | "ssmtp" => Some(465),
        number => number.parse().ok().filter(|port| *port != 0),
    }
}

/// Gives the restrictions of each listener that relays for someone.
pub fn add(main: &MainCf<'_>, services: &[Service], sheet: &mut Sheet) -> Vec<Restrictions> {
    let disabled = main.list("master_service_disable");
    let is_on = |service: &&Service| {
        !disabled.iter().any(|word| word == "inet" || word.replace('.', "/") == format!("{}/inet", service.name))
    };
    let behind_postscreen = services.iter().find(|service| service.kind == "pass" && service.program == "smtpd");
    let mut taken = Vec::new();
    let mut restrictions = Vec::new();
    for service in services.iter().filter(|service| service.kind == "inet").filter(is_on) {
        let smtpd = match (&*service.program, behind_postscreen) {
            ("smtpd", _) => service,
            ("postscreen", Some(smtpd)) => smtpd,
            _ => continue,
        };
        let settings = main.of_service(&smtpd.options);
        let Some(mut listener) = secured(&settings, &service.name, sheet) else { continue };
        restrictions.extend(clients::allow(&mut listener, &settings, &service.name, sheet));
        for address in addresses(&settings, &service.name, sheet) {
            if !taken.contains(&address) {
                sheet.add(&listener.clone().with("address", address.to_string()));
                smtpd.is_used.set(true);
                taken.push(address);
            }
        }
    }
    if taken.is_empty() {
        sheet.advise("No listener is carried over. The one below relays for nobody, so only sendmail brings mail.");
        sheet.add(&TomlTable::new("[[listener]]").with("allow", Vec::<String>::new()));
    }
    restrictions
}

fn addresses(settings: &MainCf<'_>, name: &str, sheet: &mut Sheet) -> Vec<SocketAddr> {
    let (hosts, service) = name
        .rsplit_once(':')
        .map_or_else(|| (settings.match_list("inet_interfaces"), name), |(host, service)| (vec![host.into()], service));
    let protocols = settings.text("inet_protocols").to_lowercase();
    let speaks =
        |ip: &IpAddr| protocols.contains("all") || protocols.contains(if ip.is_ipv4() { "ipv4" } else { "ipv6" });
    // Postfix does without IPv6 on a machine that has none.
    let exists = |ip: &IpAddr| ip.is_ipv4() || UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
    let ips = |host: &String| -> Vec<IpAddr> {
        match host.to_lowercase().trim_matches(['[', ']']) {
            "all" => vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
            "loopback-only" | "localhost" => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            other => other.parse().into_iter().collect(),
        }
    };
    for host in hosts.iter().filter(|host| ips(host).is_empty()) {
        sheet.leave_out(&format!("listening on {host}"), "write its address in a [[listener]]");
    }
    hosts
        .iter()
        .flat_map(ips)
        .filter(speaks)
        .filter(exists)
        .filter_map(|ip| Some((ip, port(service)?).into()))
        .collect()
}

/// A listener's table with its TLS keys. `None` if the listener requires TLS and can have none.
fn secured(settings: &MainCf<'_>, name: &str, sheet: &mut Sheet) -> Option<TomlTable> {
    let listener = TomlTable::new("[[listener]]");
    if settings.is_yes("smtpd_sasl_auth_enable") {
        sheet.leave_out(&format!("smtpd_sasl_auth_enable at {name}"), "list the users in a `users_file`");
    }
    let level = settings.text("smtpd_tls_security_level").to_lowercase();
    let tls = match &*level {
        _ if settings.is_yes("smtpd_tls_wrappermode") => "implicit",
        "encrypt" => "required",
        "may" => "starttls",
        "" if settings.is_yes("smtpd_enforce_tls") => "required",
        "" if settings.is_yes("smtpd_use_tls") => "starttls",
        _ => return Some(listener),
    };
    let chain = settings.list("smtpd_tls_chain_files");
    let (key, certificate) = match &chain[..] {
        [] => (settings.text("smtpd_tls_key_file"), settings.text("smtpd_tls_cert_file")),
        [both] => (both.clone(), both.clone()),
        [key, certificate, ..] => (key.clone(), certificate.clone()),
    };
    if certificate.is_empty() {
        sheet.leave_out(&format!("TLS at {name}"), "no certificate is named");
        return if tls == "starttls" { Some(listener) } else { None };
    }
    let key = settings.path(&key);
    let certificate = settings.path(&certificate);
    let needs_certificates = settings.is_yes("smtpd_tls_req_ccert");
    if needs_certificates || tls::certificates(&certificate).is_err() || tls::private_key(&key).is_err() {
        let reason = if needs_certificates { "smtpd_tls_req_ccert has no equal" } else { "they cannot be loaded" };
        sheet.leave_out(&format!("TLS at {name}, with {} and {}", certificate.display(), key.display()), reason);
        return if tls == "starttls" { Some(listener) } else { None };
    }
    sheet.advise(format!("The relay's user must be able to read {}.", key.display()));
    Some(listener.with("tls", tls).with("certificate", certificate.to_str()).with("key", key.to_str()))
}
