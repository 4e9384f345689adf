//! The users file: `name:argon2-hash` on each line.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use argon2::Argon2;
use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};

use crate::config::Secret;

/// Password hashes, by lower-case user name.
#[derive(Default)]
pub struct Users(BTreeMap<String, String>);

impl Users {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let text =
            std::fs::read_to_string(path).with_context(|| format!("cannot read the users file {}", path.display()))?;
        let mut users = BTreeMap::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            // The line is never quoted, since it may hold a password by mistake.
            let place = format!("{}:{number}", path.display());
            let (name, hash) = line.split_once(':').map_or(("", ""), |(name, hash)| (name.trim(), hash.trim()));
            let is_hash =
                hash.starts_with("$argon2") && PasswordHash::new(hash).is_ok_and(|parsed| parsed.hash.is_some());
            ensure!(
                !name.is_empty() && is_hash,
                "{place}: write a name, a colon, and the output of `respool hash-password`"
            );
            ensure!(
                users.insert(name.to_lowercase(), hash.to_owned()).is_none(),
                "{place}: the user {name:?} is listed twice"
            );
        }
        Ok(Self(users))
    }

    pub fn hash_of(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Slow by design, and as slow for an unknown name, so that timing does not give names away.
    pub fn verify(&self, name: &str, password: &Secret) -> bool {
        let known = self.hash_of(name);
        let hash = known.or(self.0.values().next().map(String::as_str)).and_then(|hash| PasswordHash::new(hash).ok());
        hash.is_some_and(|hash| Argon2::default().verify_password(password.reveal().as_bytes(), &hash).is_ok())
            && known.is_some()
    }
}

pub fn hash_password(password: &str) -> anyhow::Result<String> {
    let hash: PasswordHash = Argon2::default()
        .hash_password(password.as_bytes())
        .map_err(|error| anyhow!("cannot hash the password: {error}"))?;
    Ok(hash.to_string())
}
