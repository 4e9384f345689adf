//! How a TLS server is checked, for next hops and for PostgreSQL.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::clock::Timestamp;
use crate::format::{hex, sha256};

pub fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem(path)?.as_bytes())
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

pub fn end_date(certificate: &CertificateDer<'_>) -> Option<Timestamp> {
    let parsed: x509_cert::Certificate = x509_cert::der::Decode::from_der(certificate).ok()?;
    Some(Timestamp::of(parsed.tbs_certificate().validity().not_after.to_system_time()))
}

pub fn private_key(path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(pem(path)?.as_bytes()).ok();
    key.with_context(|| format!("{} holds no unencrypted PEM private key", path.display()))
}

fn pem(path: &Path) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// What is asked of a server's certificate. Issuers are those in a file, or else the system's.
pub enum Check<'a> {
    Nothing,
    /// The certificate's SHA-256, in hex.
    Fingerprint(&'a str),
    Issuer(Option<&'a Path>),
    IssuerAndName(Option<&'a Path>),
}

/// `identity` is a client certificate and its key.
pub fn client(check: Check<'_>, identity: Option<(&Path, &Path)>) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let algorithms = provider().signature_verification_algorithms;
    let verifier = |wants: Wants| Arc::new(Verifier { wants, algorithms });
    let builder = match check {
        Check::IssuerAndName(ca_file) => builder.with_root_certificates(roots(ca_file)?),
        Check::Issuer(ca_file) => {
            builder.dangerous().with_custom_certificate_verifier(verifier(Wants::Issuer(roots(ca_file)?)))
        }
        Check::Fingerprint(digits) => {
            builder.dangerous().with_custom_certificate_verifier(verifier(Wants::Fingerprint(digits.into())))
        }
        Check::Nothing => builder.dangerous().with_custom_certificate_verifier(verifier(Wants::Nothing)),
    };
    match identity {
        Some((chain, key)) => Ok(builder.with_client_auth_cert(certificates(chain)?, private_key(key)?)?),
        None => Ok(builder.with_no_client_auth()),
    }
}

/// Another way to tell whether a server's certificate will do.
pub trait Judge: std::fmt::Debug + Send + Sync {
    fn judge(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), rustls::Error>;
}

pub fn judged_by(judge: Arc<dyn Judge>, base: &ClientConfig) -> Arc<ClientConfig> {
    let mut config = base.clone();
    let algorithms = provider().signature_verification_algorithms;
    config.dangerous().set_certificate_verifier(Arc::new(Verifier { wants: Wants::Judged(judge), algorithms }));
    // A resumed session shows no certificate.
    config.resumption = rustls::client::Resumption::disabled();
    Arc::new(config)
}

fn roots(ca_file: Option<&Path>) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    Ok(roots)
}

/// The TLS error inside an I/O error, if there is any.
pub fn cause_of(error: &std::io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// Whether the peer and we have no version or cipher in common.
pub fn is_too_old(error: &rustls::Error) -> bool {
    use rustls::AlertDescription::{HandshakeFailure, InsufficientSecurity, ProtocolVersion};
    matches!(
        error,
        rustls::Error::PeerIncompatible(_)
            | rustls::Error::AlertReceived(HandshakeFailure | InsufficientSecurity | ProtocolVersion)
    )
}

/// rustls has no words of its own for the mistakes that old devices and home-made certificates invite.
pub fn explain(error: &rustls::Error) -> String {
    let date = |time: &UnixTime| Timestamp::MIN + std::time::Duration::from_secs(time.as_secs());
    match error {
        rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. }) => {
            return format!("it expired on {} UTC", date(not_after));
        }
        rustls::Error::InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. }) => {
            return format!("it is not valid before {} UTC; check this machine's clock", date(not_before));
        }
        _ => {}
    }
    match error.to_string() {
        text if is_too_old(error) => format!(
            "no TLS version or cipher in common ({text}); respool needs TLS 1.2 or later, with ECDHE and AES-GCM \
             or ChaCha20, and has no CBC cipher or RSA key exchange"
        ),
        text if text.contains("ServerName") => {
            "the TLS server name (SNI) that it sent is no host name, most likely since it has a port in it; give the \
             client the host and the port apart, as in smtplib.SMTP(host, port)"
                .into()
        }
        text if text.contains("CaUsedAsEndEntity") => {
            "it is marked as an authority's, as self-signed ones often are; trust it by `fingerprint`".into()
        }
        text if text.contains("UnsupportedCertVersion") => {
            "it is an X.509 version 1 certificate; have it issued again with a subjectAltName".into()
        }
        text => text,
    }
}

pub fn provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::aws_lc_rs::default_provider())
}

#[derive(Debug)]
enum Wants {
    Nothing,
    Fingerprint(String),
    Issuer(RootCertStore),
    Judged(Arc<dyn Judge>),
}

#[derive(Debug)]
struct Verifier {
    wants: Wants,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Whether to skip the handshake signature check: only if any certificate is accepted and rustls cannot parse this
    /// certificate.
    fn skips_signature_check(&self, certificate: &CertificateDer<'_>) -> bool {
        matches!(self.wants, Wants::Nothing) && ParsedCertificate::try_from(certificate).is_err()
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.wants {
            Wants::Nothing => {}
            Wants::Judged(judge) => judge.judge(certificate, chain, now)?,
            Wants::Fingerprint(pinned) => {
                let shown = hex(sha256(certificate).as_ref());
                if *pinned != shown {
                    let problem = format!("the certificate has another fingerprint, sha256:{shown}");
                    return Err(rustls::Error::General(problem));
                }
            }
            Wants::Issuer(roots) => {
                let parsed = ParsedCertificate::try_from(certificate)?;
                verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, self.algorithms.all)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.skips_signature_check(certificate) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.skips_signature_check(certificate) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// A TCP connection, with or without TLS around it.
pub trait Stream: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin {}

impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin> Stream for T {}
