//! From a domain or a host name to addresses.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig, ResolverOpts};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::xfer::{DnsHandle, FirstAnswer};
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::proto::op::{DnsRequestOptions, Query};
use hickory_resolver::proto::rr::{Name, RData, Record, RecordType};
use hickory_resolver::{NameServerPool, PoolContext, TlsConfig, TokioResolver};

use super::error::{SendError, SendErrorKind};

/// Keeps one attempt short against a domain that lists scores of dead hosts.
const MAX_HOSTS: usize = 10;
/// For each address family. Keeps one attempt short against a host with many dead addresses.
const MAX_ADDRESSES: usize = 8;

#[derive(Clone)]
pub struct Dns {
    /// A machine with no resolver can still relay to an IP address, so the error is kept until a lookup.
    resolver: Result<TokioResolver, NetError>,
    /// The same nameservers without the cache, which would lose the flag that marks an answer as signed.
    nameservers: Result<NameServerPool<TokioRuntimeProvider>, NetError>,
}

/// An answer from a nameserver that validates DNSSEC.
#[derive(Default)]
pub struct Vouched {
    pub records: Vec<Record>,
    pub is_signed: bool,
}

pub struct Exchanger {
    pub preference: u16,
    /// With a final dot, so that no search domain is tried.
    pub name: String,
}

/// What one MX lookup has found.
pub struct Exchangers {
    /// The hosts, in the order in which to try them.
    pub hosts: Vec<Exchanger>,
    pub answer: MxAnswer,
}

/// The kind of DNS answer that named a domain's hosts.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum MxAnswer {
    /// MX records that the nameserver vouches for.
    Signed,
    #[default]
    Unsigned,
    /// The domain has no MX record, and so is its own host.
    Empty,
}

impl Dns {
    pub fn new(nameservers: &[SocketAddr]) -> Self {
        let server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        let config = match nameservers {
            [] => hickory_resolver::system_conf::read_system_conf(),
            _ => Ok((
                ResolverConfig::from_name_servers(nameservers.iter().map(server).collect()),
                ResolverOpts::default(),
            )),
        };
        let nameservers = config.clone().and_then(|(config, options)| {
            let context = Arc::new(PoolContext::new(options, TlsConfig::new()?));
            Ok(NameServerPool::from_config(config.name_servers, context, TokioRuntimeProvider::default()))
        });
        let resolver = config.and_then(|(config, options)| {
            let mut builder =
                TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()).with_options(options);
            let options = builder.options_mut();
            options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
            // Every delivery looks up its hosts, so even a record with a TTL of zero is cached briefly.
            options.positive_min_ttl = Some(Duration::from_secs(5));
            // The failure timer already spaces out failed lookups. Caching a failure would only delay recovery.
            options.negative_max_ttl = Some(Duration::ZERO);
            builder.build()
        });
        Self { resolver, nameservers }
    }

    /// The TXT records of `name`, each with its strings joined. Empty if the lookup fails.
    pub async fn texts(&self, name: &str) -> Vec<String> {
        let (Ok(resolver), Ok(name)) = (&self.resolver, name_of(name)) else { return Vec::new() };
        let text = |record: &Record| match &record.data {
            RData::TXT(txt) => Some(String::from_utf8_lossy(&txt.txt_data.concat()).into_owned()),
            _ => None,
        };
        resolver.txt_lookup(name).await.iter().flat_map(|found| found.answers()).filter_map(text).collect()
    }

    /// A name that lacks such records counts as not signed.
    pub async fn vouched(&self, name: &str, kind: RecordType) -> Result<Vouched, SendError> {
        match self.ask_with_dnssec(name_of(name)?, kind).await {
            Err(error) if is_absent(&error) => Ok(Vouched::default()),
            answer => answer.map_err(|error| lookup_failed(name, &error)),
        }
    }

    async fn ask_with_dnssec(&self, name: Name, kind: RecordType) -> Result<Vouched, NetError> {
        let mut options = DnsRequestOptions::default();
        options.use_edns = true;
        options.edns_set_dnssec_ok = true;
        let answer = self.nameservers.clone()?.lookup(Query::query(name, kind), options).first_answer().await?;
        let answer = DnsError::from_response(answer)?;
        Ok(Vouched { is_signed: answer.metadata.authentic_data, records: answer.into_message().answers })
    }

    /// IPv4 first: many machines have an IPv6 address that receivers distrust for its lack of a name.
    pub async fn addresses(&self, host: &str) -> Result<Vec<IpAddr>, SendError> {
        // An address in an MX record is unlawful, but in use.
        if let Ok(ip) = host.trim_end_matches('.').parse() {
            return Ok(vec![ip]);
        }
        let found =
            self.resolver(host)?.lookup_ip(name_of(host)?).await.map_err(|error| lookup_failed(host, &error))?;
        let (v4, v6): (Vec<IpAddr>, Vec<IpAddr>) = found.iter().partition(IpAddr::is_ipv4);
        Ok([v4, v6].into_iter().flat_map(|family| family.into_iter().take(MAX_ADDRESSES)).collect())
    }

    /// The hosts to try for `domain` (RFC 5321 §5.1). DNSSEC is asked for only if `for_dane` is set.
    pub async fn exchangers(&self, domain: &str, for_dane: bool) -> Result<Exchangers, SendError> {
        let impossible = |text: String| SendError::new(SendErrorKind::Impossible, text);
        let only =
            |name: String| Exchangers { hosts: vec![Exchanger { preference: 0, name }], answer: MxAnswer::Empty };
        if let Some(literal) = domain.strip_prefix('[') {
            return Ok(only(literal.trim_start_matches("ipv6:").trim_end_matches(']').into()));
        }
        let name = format!("{domain}.");
        let found = if for_dane {
            self.ask_with_dnssec(name_of(&name)?, RecordType::MX).await
        } else {
            let cached = self.resolver(domain)?.mx_lookup(name_of(&name)?).await;
            cached.map(|found| Vouched { records: found.answers().to_vec(), is_signed: false })
        };
        let found = match found {
            Ok(found) => found,
            Err(error) if error.is_nx_domain() => {
                return Err(impossible(format!("5.1.2 the domain {domain} does not exist (NXDOMAIN)")));
            }
            Err(error) if is_absent(&error) => Vouched::default(),
            Err(error) => return Err(lookup_failed(domain, &error)),
        };
        let exchanger = |record: &Record| match &record.data {
            RData::MX(mx) => Some(Exchanger { preference: mx.preference, name: mx.exchange.to_ascii().to_lowercase() }),
            _ => None,
        };
        let mut hosts: Vec<Exchanger> = found.records.iter().filter_map(exchanger).collect();
        if hosts.is_empty() {
            if self.has_no_address(&name).await {
                return Err(impossible(format!("5.1.2 the domain {domain} has neither an MX record nor an address")));
            }
            return Ok(only(name));
        }
        hosts.retain(|host| host.name != ".");
        if hosts.is_empty() {
            return Err(impossible(format!("5.1.10 the domain {domain} accepts no mail (null MX)")));
        }
        fastrand::shuffle(&mut hosts);
        hosts.sort_by_key(|host| host.preference);
        hosts.truncate(MAX_HOSTS);
        Ok(Exchangers { hosts, answer: if found.is_signed { MxAnswer::Signed } else { MxAnswer::Unsigned } })
    }

    /// True only if DNS says that `host` has neither an A nor an AAAA record.
    pub async fn has_no_address(&self, host: &str) -> bool {
        let (Ok(resolver), Ok(name)) = (&self.resolver, name_of(host)) else { return false };
        let lacks =
            async |kind: RecordType| resolver.lookup(name.clone(), kind).await.is_err_and(|error| is_absent(&error));
        lacks(RecordType::A).await && lacks(RecordType::AAAA).await
    }

    fn resolver(&self, name: &str) -> Result<&TokioResolver, SendError> {
        self.resolver.as_ref().map_err(|error| lookup_failed(name, error))
    }
}

impl reqwest::dns::Resolve for Dns {
    fn resolve(&self, name: reqwest::dns::Name) -> reqwest::dns::Resolving {
        let dns = self.clone();
        Box::pin(async move {
            let addresses =
                dns.addresses(&format!("{}.", name.as_str())).await.map_err(|send_error| send_error.text)?;
            Ok(Box::new(addresses.into_iter().map(|ip| SocketAddr::new(ip, 0))) as reqwest::dns::Addrs)
        })
    }
}

/// Names with an underscore, or a hyphen in an odd place, are unlawful but in use.
fn name_of(host: &str) -> Result<Name, SendError> {
    let labels = host.trim_end_matches('.').split('.').map(str::as_bytes);
    let mut name = Name::from_labels(labels).map_err(|error| lookup_failed(host, &error.into()))?;
    name.set_fqdn(host.ends_with('.'));
    Ok(name)
}

/// An answer with no records may be a referral, which proves nothing (RFC 2308 §2.2).
fn is_absent(error: &NetError) -> bool {
    matches!(error, NetError::Dns(DnsError::NoRecordsFound(none)) if none.soa.is_some() || none.ns.is_none())
}

fn lookup_failed(name: &str, error: &NetError) -> SendError {
    let reason = match error {
        error if error.is_nx_domain() => "no such name (NXDOMAIN)".into(),
        error if is_absent(error) => "it has no address".into(),
        error if error.is_no_records_found() => "the nameserver only refers to others; use a recursive one".into(),
        error => error.to_string(),
    };
    SendError::new(SendErrorKind::Broken, format!("DNS lookup of {} failed: {reason}", name.trim_end_matches('.')))
}
