//! DKIM signatures (RFC 6376, RFC 8463).

use anyhow::Context;
use bytes::Bytes;
use mail_auth::common::crypto::{Ed25519Key, RsaKey, Sha256, SigningKey};
use mail_auth::common::headers::HeaderWriter;
use mail_auth::dkim::{Canonicalization, DkimSigner, Done};

use super::trouble::{Setback, Trouble};
use crate::config::Dkim;
use crate::mail::header;
use crate::tls;

const SIGNED: [&str; 14] = [
    "From",
    "To",
    "Cc",
    "Reply-To",
    "Subject",
    "Date",
    "Message-ID",
    "In-Reply-To",
    "References",
    "MIME-Version",
    "Content-Type",
    "Content-Transfer-Encoding",
    "List-Unsubscribe",
    "List-Unsubscribe-Post",
];

enum Signer {
    Rsa(DkimSigner<RsaKey<Sha256>, Done>),
    Ed25519(DkimSigner<Ed25519Key, Done>),
}

/// A domain may have several keys, and then gets a signature from each.
pub struct Signers(Vec<(String, Signer)>);

impl Signers {
    pub fn load(all: &[Dkim]) -> anyhow::Result<Self> {
        let load = |dkim: &Dkim| {
            let key = tls::private_key(&dkim.key)?;
            let signer = match Ed25519Key::from_pkcs8_maybe_unchecked_der(key.secret_der()) {
                Ok(key) => Signer::Ed25519(signer(key, dkim)),
                Err(_) => {
                    let key = RsaKey::from_key_der(key).ok();
                    Signer::Rsa(signer(
                        key.with_context(|| {
                            format!(
                                "{} is neither an Ed25519 key nor an RSA key of 2048 bits or more",
                                dkim.key.display()
                            )
                        })?,
                        dkim,
                    ))
                }
            };
            Ok((dkim.domain.clone(), signer))
        };
        all.iter().map(load).collect::<anyhow::Result<_>>().map(Self)
    }

    /// The domain of the From header, if there is a key for it.
    pub fn domain_for(&self, message: &[u8]) -> Option<String> {
        self.0.first()?;
        let domain = header::author(message)?.0?.dns_domain().into_owned();
        self.0.iter().any(|(known, _)| *known == domain).then_some(domain)
    }

    /// The signature fields for the message that `chunks` yields.
    pub fn sign<I: Iterator<Item = Result<Bytes, Setback>>>(
        &self,
        domain: &str,
        chunks: impl Fn() -> I,
    ) -> Result<String, Setback> {
        let signers = self.0.iter().filter(|(known, _)| known == domain);
        signers
            .map(|(_, signer)| match signer {
                Signer::Rsa(signer) => sign(signer, chunks()),
                Signer::Ed25519(signer) => sign(signer, chunks()),
            })
            .collect()
    }
}

/// The body is signed "simple": mail-auth's relaxed hash is wrong for one that ends in blank space.
fn signer<K: SigningKey>(key: K, dkim: &Dkim) -> DkimSigner<K, Done> {
    DkimSigner::from_key(key)
        .domain(&dkim.domain)
        .selector(&dkim.selector)
        .headers(SIGNED)
        .header_canonicalization(Canonicalization::Relaxed)
        .body_canonicalization(Canonicalization::Simple)
}

fn sign<K: SigningKey>(
    signer: &DkimSigner<K, Done>,
    chunks: impl Iterator<Item = Result<Bytes, Setback>>,
) -> Result<String, Setback> {
    let mut stream = signer.sign_streaming();
    for chunk in chunks {
        stream.write(&chunk?);
    }
    let signature =
        stream.finish().map_err(|error| Setback::new(Trouble::Poisoned, format!("DKIM signing failed: {error}")))?;
    Ok(signature.to_header())
}
