//! A host and a port to send to.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::mail::dns_name;

#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Gateway {
    pub host: String,
    pub port: u16,
}

impl FromStr for Gateway {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write a host and a port, such as \"smtp.example.org:587\"";
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if text.parse::<IpAddr>().is_err() && !text.ends_with(']') => (host, port),
            _ => (text, "25"),
        };
        // Brackets go around an IPv6 address, and in Postfix's relayhost around any host.
        let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        let host = match host.parse::<IpAddr>() {
            Ok(ip) => ip.to_string(),
            Err(_) => dns_name(host).ok_or(FORM)?,
        };
        Ok(Self { host, port: port.parse().ok().filter(|port| *port != 0).ok_or(FORM)? })
    }
}

impl fmt::Display for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
