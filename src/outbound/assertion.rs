//! The signed statements that stand in for a secret or a person (RFC 7523).

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RSA_PSS_SHA256, RsaEncoding, RsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::sign::CertifiedKey;

use crate::clock::Timestamp;
use crate::config::{OAuth, ServiceAccount};
use crate::format::{hex, sha256};
use crate::tls;

pub struct Signer {
    key: RsaKeyPair,
    padding: &'static dyn RsaEncoding,
    header: Value,
    /// The claims that are the same in every assertion. `sign` adds the times and the id.
    claims: Value,
    lifetime_seconds: i64,
}

impl Signer {
    /// Signs the client assertion with which an application proves its identity to Microsoft Entra.
    pub fn of_certificate(oauth: &OAuth, certificate: &Path, key: &Path) -> anyhow::Result<Self> {
        let chain = tls::certificates(certificate)?;
        let private = tls::private_key(key)?;
        let thumbprint = chain.first().map(|own| BASE64_URL_SAFE_NO_PAD.encode(sha256(own)));
        let signer = Self {
            key: rsa_key(&private).with_context(|| format!("{} is no RSA key of 2048 bits or more", key.display()))?,
            padding: &RSA_PSS_SHA256,
            header: json!({ "alg": "PS256", "typ": "JWT", "x5t#S256": thumbprint }),
            claims: json!({ "aud": oauth.token_url.as_str(), "iss": oauth.client_id, "sub": oauth.client_id }),
            lifetime_seconds: 9 * 60,
        };
        let is_pair = CertifiedKey::from_der(chain, private, &tls::provider()).is_ok();
        ensure!(is_pair, "{} is not the key of {}", key.display(), certificate.display());
        Ok(signer)
    }

    /// Signs the assertion with which a Google service account acts as `username`.
    pub fn of_service_account(oauth: &OAuth, account: &ServiceAccount, username: &str) -> anyhow::Result<Self> {
        let key =
            PrivateKeyDer::from_pem_slice(account.private_key.reveal().as_bytes()).ok().as_ref().and_then(rsa_key);
        let mut header = json!({ "alg": "RS256", "typ": "JWT" });
        if let Some(id) = &account.private_key_id {
            header["kid"] = id.as_str().into();
        }
        Ok(Self {
            key: key.context("the private_key of its service_account is no RSA key")?,
            padding: &RSA_PKCS1_SHA256,
            header,
            claims: json!({
                "aud": oauth.token_url.as_str(),
                "iss": account.client_email,
                "sub": username,
                "scope": oauth.user_scope
            }),
            lifetime_seconds: 3600,
        })
    }

    pub fn sign(&self, now: Timestamp) -> anyhow::Result<String> {
        let mut claims = self.claims.clone();
        let seconds = now.millis() / 1000;
        claims["iat"] = seconds.into();
        claims["nbf"] = seconds.into();
        claims["exp"] = (seconds + self.lifetime_seconds).into();
        claims["jti"] = hex(&fastrand::u128(..).to_be_bytes()).into();
        let signed = [&self.header, &claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.key.public_modulus_len()];
        let random = aws_lc_rs::rand::SystemRandom::new();
        self.key
            .sign(self.padding, &random, signed.as_bytes(), &mut signature)
            .map_err(|_| anyhow!("signing failed"))?;
        Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)))
    }
}

fn rsa_key(key: &PrivateKeyDer<'_>) -> Option<RsaKeyPair> {
    match key {
        PrivateKeyDer::Pkcs1(key) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
        other => RsaKeyPair::from_pkcs8(other.secret_der()).ok(),
    }
}
