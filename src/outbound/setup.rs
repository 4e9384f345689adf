//! What sending needs beyond the config's text: certificates, keys and a resolver.

use std::collections::HashMap;
use std::sync::Arc;

use tokio_rustls::rustls::ClientConfig;

use super::cleartext::Cleartext;
use super::dkim::Signers;
use super::dns::Dns;
use super::oauth::TokenSource;
use crate::config::{Config, ConfigError, Credentials, Smtp, Tls, Trust};
use crate::retry::{Destination, Name};
use crate::tls::{self, Check};

pub struct Setup {
    pub(super) config: Arc<Config>,
    pub(super) processors: HashMap<Name, Processor>,
    pub(super) signers: Signers,
    pub(super) dns: Dns,
    pub(super) cleartext: Cleartext,
    /// For opportunistic TLS.
    pub(super) unverified: Arc<ClientConfig>,
}

pub struct Processor {
    pub smtp: Arc<Smtp>,
    pub verified: Arc<ClientConfig>,
    pub tokens: Option<TokenSource>,
}

impl Setup {
    /// Reads files, so it blocks.
    pub fn load(config: &Arc<Config>) -> Result<Self, ConfigError> {
        let processor = |(name, smtp): (&Name, &Arc<Smtp>)| match Processor::load(smtp) {
            Ok(processor) => Ok((name.clone(), processor)),
            Err(error) => Err(ConfigError::new(format!("processor {name}: {error:#}"))),
        };
        Ok(Self {
            config: config.clone(),
            processors: config.smtp.iter().map(processor).collect::<Result<_, _>>()?,
            signers: Signers::load(&config.dkim).map_err(|error| ConfigError::new(format!("dkim: {error:#}")))?,
            dns: Dns::new(&config.nameservers),
            cleartext: Cleartext::default(),
            unverified: Arc::new(tls::client(Check::Nothing, None).map_err(ConfigError::new)?),
        })
    }

    /// `None` unless the processor logs in with OAuth2.
    pub fn tokens_of(&self, processor: &Name) -> Option<&TokenSource> {
        self.processors.get(processor)?.tokens.as_ref()
    }

    pub(super) fn processor_for(&self, destination: &Destination) -> Option<&Processor> {
        self.processors.get(&destination.processor).filter(|processor| processor.smtp.serves(destination))
    }
}

impl Processor {
    fn load(smtp: &Arc<Smtp>) -> anyhow::Result<Self> {
        let mut ports = smtp.gateways.iter().map(|gateway| gateway.port).chain([smtp.mx_port]);
        let check = match &smtp.trust {
            Trust::CaFile(path) => Check::IssuerAndName(Some(path)),
            Trust::Fingerprint(digits) => Check::Fingerprint(digits),
            Trust::System if ports.any(|port| matches!(smtp.tls_on(port), Tls::Required | Tls::Implicit)) => {
                Check::IssuerAndName(None)
            }
            // Never used, so the system's roots need not be read. It trusts nothing.
            Trust::System => Check::Fingerprint(""),
        };
        let verified = tls::client(check, None)?;
        let tokens = smtp.login.as_ref().and_then(|login| match &login.credentials {
            Credentials::OAuth(oauth) => Some(TokenSource::new(smtp.name(), &login.username, oauth)),
            Credentials::Password(_) => None,
        });
        Ok(Self { smtp: smtp.clone(), verified: Arc::new(verified), tokens })
    }
}
