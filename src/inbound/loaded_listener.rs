//! One listener's settings, with the files that they name.

use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

use super::session::Settings;
use super::users::Users;
use crate::clock::Timestamp;
use crate::config::{Config, ConfigError, Listener};
use crate::format::digest_of_files;
use crate::repository::CertificateEnd;
use crate::tls;

pub struct LoadedListener {
    pub(super) settings: Settings,
    tls: Option<Watched<Identity>>,
    users: Option<Watched<Arc<Users>>>,
}

struct Identity {
    acceptor: TlsAcceptor,
    ends_at: Option<Timestamp>,
}

/// Something made from files, and made again when they change.
struct Watched<T> {
    value: RwLock<T>,
    /// The digest of the contents that were last tried, whether or not they loaded.
    digest: Mutex<Vec<u8>>,
}

impl LoadedListener {
    /// Loads every listener in the config. Reads files, so it blocks.
    pub fn load_all(config: &Config) -> Result<Vec<Self>, ConfigError> {
        let load = |listener: &Listener| {
            Self::load(config, listener)
                .map_err(|error| ConfigError::new(format!("listener {}: {error:#}", listener.address)))
        };
        config.listeners.iter().map(load).collect()
    }

    fn load(config: &Config, listener: &Listener) -> anyhow::Result<Self> {
        Ok(Self {
            tls: listener
                .identity
                .as_ref()
                .map(|(chain, key)| Watched::new(&[chain, key], || identity(chain, key)))
                .transpose()?,
            users: listener
                .users_file
                .as_ref()
                .map(|path| Watched::new(&[path], || Users::load(path).map(Arc::new)))
                .transpose()?,
            settings: Settings { hostname: config.hostname.clone(), limits: config.limits, listener: listener.clone() },
        })
    }

    /// Picks up a renewed certificate or an edited users file. Blocks.
    pub(super) fn refresh(&self) {
        if let Some(tls) = &self.tls
            && let Some((chain, key)) = &self.settings.listener.identity
        {
            tls.refresh("certificate", &[chain, key], || identity(chain, key));
        }
        if let Some(users) = &self.users
            && let Some(path) = &self.settings.listener.users_file
        {
            users.refresh("users file", &[path], || Users::load(path).map(Arc::new));
        }
    }

    pub(super) fn acceptor(&self) -> Option<TlsAcceptor> {
        self.tls.as_ref().map(|tls| tls.value.read().acceptor.clone())
    }

    /// When the certificate in use expires.
    pub fn certificate_end(&self) -> Option<CertificateEnd> {
        let at = self.tls.as_ref()?.value.read().ends_at?;
        Some(CertificateEnd { file: self.settings.listener.identity.as_ref()?.0.display().to_string(), at })
    }

    pub(super) fn users(&self) -> Arc<Users> {
        self.users.as_ref().map(|users| users.value.read().clone()).unwrap_or_default()
    }
}

impl<T> Watched<T> {
    fn new(paths: &[&Path], load: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<Self> {
        Ok(Self { digest: Mutex::new(digest_of_files(paths)), value: RwLock::new(load()?) })
    }

    fn refresh(&self, what: &str, paths: &[&Path], load: impl FnOnce() -> anyhow::Result<T>) {
        let current = digest_of_files(paths);
        if std::mem::replace(&mut *self.digest.lock(), current.clone()) == current {
            return;
        }
        match load() {
            Ok(value) => {
                *self.value.write() = value;
                tracing::info!("loaded the changed {what}");
            }
            Err(error) => {
                tracing::error!(error = format!("{error:#}"), "the changed {what} is bad, so the old one stays in use")
            }
        }
    }
}

fn identity(chain: &Path, key: &Path) -> anyhow::Result<Identity> {
    let certificates = tls::certificates(chain)?;
    let ends_at = certificates.first().and_then(tls::end_date);
    let config = ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, tls::private_key(key)?);
    let config = config.map_err(|error| {
        anyhow::anyhow!("cannot use {} with the key {}: {}", chain.display(), key.display(), tls::explain(&error))
    })?;
    Ok(Identity { acceptor: Arc::new(config).into(), ends_at })
}
