//! From a domain or a host name to addresses.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::rr::{Name, RData, RecordType};

use super::trouble::{Setback, Trouble};

/// Keeps one attempt short against a domain that lists scores of dead hosts.
const MAX_HOSTS: usize = 10;
const MAX_ADDRESSES: usize = 8;

pub struct Dns {
    /// A machine with no resolver can still relay to an address, so this fails only when used.
    resolver: Result<TokioResolver, NetError>,
}

pub struct Exchanger {
    pub preference: u16,
    /// With a final dot, so that no search domain is tried.
    pub name: String,
}

impl Dns {
    pub fn new(nameservers: &[SocketAddr]) -> Self {
        let server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        let builder = if nameservers.is_empty() {
            TokioResolver::builder_tokio()
        } else {
            let config = ResolverConfig::from_name_servers(nameservers.iter().map(server).collect());
            Ok(TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()))
        };
        let resolver = builder.and_then(|mut builder| {
            let options = builder.options_mut();
            options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
            // Each delivery asks for its hosts, so even a record that is not to be cached is, for a moment.
            options.positive_min_ttl = Some(Duration::from_secs(5));
            // The failure timer spaces out lookups that fail. A cache would only hide the cure.
            options.negative_max_ttl = Some(Duration::ZERO);
            builder.build()
        });
        Self { resolver }
    }

    /// IPv4 first: many machines have an IPv6 address that receivers distrust for its lack of a name.
    pub async fn addresses(&self, host: &str) -> Result<Vec<IpAddr>, Setback> {
        // An address in an MX record is unlawful, but in use.
        if let Ok(ip) = host.trim_end_matches('.').parse() {
            return Ok(vec![ip]);
        }
        let found =
            self.resolver(host)?.lookup_ip(name_of(host)?).await.map_err(|error| lookup_failed(host, &error))?;
        let (v4, v6): (Vec<IpAddr>, Vec<IpAddr>) = found.iter().partition(IpAddr::is_ipv4);
        Ok([v4, v6].into_iter().flat_map(|family| family.into_iter().take(MAX_ADDRESSES)).collect())
    }

    /// The hosts to try for `domain`, in order (RFC 5321 §5.1).
    pub async fn exchangers(&self, domain: &str) -> Result<Vec<Exchanger>, Setback> {
        let impossible = |text: String| Setback::new(Trouble::Impossible, text);
        if let Some(literal) = domain.strip_prefix('[') {
            return Ok(vec![Exchanger {
                preference: 0,
                name: literal.trim_start_matches("ipv6:").trim_end_matches(']').into(),
            }]);
        }
        let (resolver, name) = (self.resolver(domain)?, format!("{domain}."));
        let exchanger = |data: &RData| match data {
            RData::MX(mx) => Some(Exchanger { preference: mx.preference, name: mx.exchange.to_ascii().to_lowercase() }),
            _ => None,
        };
        let mut hosts: Vec<Exchanger> = match resolver.mx_lookup(name_of(&name)?).await {
            Ok(found) => found.answers().iter().filter_map(|record| exchanger(&record.data)).collect(),
            Err(error) if error.is_nx_domain() => {
                return Err(impossible(format!("5.1.2 the domain {domain} does not exist (NXDOMAIN)")));
            }
            Err(error) if is_absent(&error) => Vec::new(),
            Err(error) => return Err(lookup_failed(domain, &error)),
        };
        if hosts.is_empty() {
            if self.has_no_address(&name).await {
                return Err(impossible(format!("5.1.2 the domain {domain} has neither an MX record nor an address")));
            }
            return Ok(vec![Exchanger { preference: 0, name }]);
        }
        hosts.retain(|host| host.name != ".");
        if hosts.is_empty() {
            return Err(impossible(format!("5.1.10 the domain {domain} accepts no mail (null MX)")));
        }
        fastrand::shuffle(&mut hosts);
        hosts.sort_by_key(|host| host.preference);
        hosts.truncate(MAX_HOSTS);
        Ok(hosts)
    }

    /// True only if DNS says so for both kinds of address.
    pub async fn has_no_address(&self, host: &str) -> bool {
        let (Ok(resolver), Ok(name)) = (&self.resolver, name_of(host)) else { return false };
        let lacks =
            async |kind: RecordType| resolver.lookup(name.clone(), kind).await.is_err_and(|error| is_absent(&error));
        lacks(RecordType::A).await && lacks(RecordType::AAAA).await
    }

    fn resolver(&self, name: &str) -> Result<&TokioResolver, Setback> {
        self.resolver.as_ref().map_err(|error| lookup_failed(name, error))
    }
}

/// Names with an underscore, or a hyphen in an odd place, are unlawful but in use.
fn name_of(host: &str) -> Result<Name, Setback> {
    let labels = host.trim_end_matches('.').split('.').map(str::as_bytes);
    let mut name = Name::from_labels(labels).map_err(|error| lookup_failed(host, &error.into()))?;
    name.set_fqdn(host.ends_with('.'));
    Ok(name)
}

/// An answer with no records may be a referral, which proves nothing (RFC 2308 §2.2).
fn is_absent(error: &NetError) -> bool {
    matches!(error, NetError::Dns(DnsError::NoRecordsFound(none)) if none.soa.is_some() || none.ns.is_none())
}

fn lookup_failed(name: &str, error: &NetError) -> Setback {
    let reason = match error {
        error if error.is_nx_domain() => "no such name (NXDOMAIN)".into(),
        error if is_absent(error) => "it has no address".into(),
        error if error.is_no_records_found() => "the nameserver only refers to others; use a recursive one".into(),
        error => error.to_string(),
    };
    Setback::new(Trouble::Broken, format!("DNS lookup of {} failed: {reason}", name.trim_end_matches('.')))
}
