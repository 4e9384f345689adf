//! New keys for DKIM.

use anyhow::anyhow;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use aws_lc_rs::{rand, rsa};
use base64::prelude::{BASE64_STANDARD, Engine};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum KeyKind {
    Rsa,
    Ed25519,
}

/// A new private key as PEM, and the text of its DNS record.
pub fn generate_key(kind: KeyKind) -> anyhow::Result<(String, String)> {
    let generate = || -> Result<_, aws_lc_rs::error::Unspecified> {
        Ok(match kind {
            KeyKind::Rsa => {
                let key = rsa::KeyPair::generate(rsa::KeySize::Rsa2048)?;
                ("rsa", key.as_der()?.as_ref().to_vec(), key.public_key().as_der()?.as_ref().to_vec())
            }
            KeyKind::Ed25519 => {
                let private = Ed25519KeyPair::generate_pkcs8v1(&rand::SystemRandom::new())?;
                (
                    "ed25519",
                    private.as_ref().to_vec(),
                    Ed25519KeyPair::from_pkcs8(private.as_ref())?.public_key().as_ref().to_vec(),
                )
            }
        })
    };
    let (name, private, public) = generate().map_err(|_| anyhow!("the system could not generate a key"))?;
    let lines: String = private.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    let pem = format!("-----BEGIN PRIVATE KEY-----\n{lines}-----END PRIVATE KEY-----\n");
    Ok((pem, format!("v=DKIM1; k={name}; p={}", BASE64_STANDARD.encode(public))))
}
