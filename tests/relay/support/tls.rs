use std::sync::Arc;

use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig, crypto};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// A certificate for `localhost` and 127.0.0.1, from an authority of its own.
#[derive(Clone)]
pub struct Certificate {
    pub authority: String,
    pub chain: String,
    pub key: String,
}

impl Certificate {
    pub fn new() -> Self {
        Self::ending_in(3650)
    }

    /// A negative number of days is in the past.
    pub fn ending_in(days: i64) -> Self {
        Self::make(days, &["localhost", "127.0.0.1"], rcgen::KeyPair::generate().unwrap())
    }

    pub fn for_names(names: &[&str]) -> Self {
        Self::make(3650, names, rcgen::KeyPair::generate().unwrap())
    }

    pub fn rsa(days: i64) -> Self {
        Self::make(days, &["localhost"], rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap())
    }

    fn make(days: i64, names: &[&str], key: rcgen::KeyPair) -> Self {
        let mut authority = rcgen::CertificateParams::default();
        authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "Test authority");
        let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
        let mut names =
            rcgen::CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>()).unwrap();
        let seconds = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().saturating_add_signed(days * 86_400);
        names.not_after = rcgen::date_time_ymd(1970, 1, 1) + std::time::Duration::from_secs(seconds);
        Self {
            chain: names.signed_by(&key, &authority).unwrap().pem(),
            authority: authority.pem(),
            key: key.serialize_pem(),
        }
    }

    pub fn fingerprint(&self) -> String {
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &der(&self.chain));
        digest.as_ref().iter().fold("SHA256".into(), |text, byte| format!("{text}:{byte:02X}"))
    }

    /// The data of a TLSA record for the certificate (usage 3) or for its authority (2).
    pub fn tlsa(&self, usage: u8) -> String {
        let chain = if usage == 2 { &self.authority } else { &self.chain };
        format!("{usage} 0 1 {}", Self { chain: chain.clone(), ..self.clone() }.fingerprint()[7..].replace(':', ""))
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.acceptor_for(None)
    }

    /// It takes only clients with a certificate from the authority of `client`.
    pub fn acceptor_for(&self, client: Option<&Self>) -> TlsAcceptor {
        let verifier = client.map_or_else(WebPkiClientVerifier::no_client_auth, |client| {
            WebPkiClientVerifier::builder_with_provider(client.roots().into(), provider()).build().unwrap()
        });
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        Arc::new(
            builder
                .with_client_cert_verifier(verifier)
                .with_single_cert(vec![der(&self.chain), der(&self.authority)], key)
                .unwrap(),
        )
        .into()
    }

    fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add(der(&self.authority)).unwrap();
        roots
    }

    pub fn connector(&self) -> TlsConnector {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        Arc::new(builder.with_root_certificates(self.roots()).with_no_client_auth()).into()
    }
}

fn provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::aws_lc_rs::default_provider())
}

fn der(pem: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()
}

pub trait Stream: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin {}

impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin> Stream for T {}
