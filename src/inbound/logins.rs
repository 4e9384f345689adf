//! Checking passwords: cheap for a client that knows one, slow for one that guesses.
//!
//! Each user's last good password is cached as an HMAC, so that the next login needs no Argon2 hash. The HMAC covers
//! the stored hash too, so changing a password voids the cached entry.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::client::owner_of;
use super::lockout::Lockout;
use super::users::Users;
use crate::config::Secret;
use crate::format::printable;

/// The wait before a failed login is answered, which slows guessing.
const PENALTY: Duration = Duration::from_secs(1);
/// Each Argon2 hash takes 19 MiB and a core.
const HASHES_AT_ONCE: usize = 2;

const WRONG: &str = "535 5.7.8 Authentication failed";
const LOCKED: &str = "454 4.7.0 Too many failed logins from your address; try again later";
const BUSY: &str = "454 4.7.0 Too many logins at once; try again later";

pub struct Logins {
    /// Each user's last good password, under a key that dies with the process.
    proven: Mutex<HashMap<String, hmac::Tag>>,
    key: Option<hmac::Key>,
    lockout: Mutex<Lockout>,
    hashing: Semaphore,
}

impl Logins {
    pub fn new() -> Self {
        let key = hmac::Key::generate(hmac::HMAC_SHA256, &aws_lc_rs::rand::SystemRandom::new()).ok();
        Self { proven: Mutex::default(), key, lockout: Mutex::default(), hashing: Semaphore::new(HASHES_AT_ONCE) }
    }

    /// Gives the user's name, or the reply that refuses the login.
    pub async fn check(
        &self,
        users: Arc<Users>,
        client: IpAddr,
        name: &str,
        password: Secret,
    ) -> Result<String, &'static str> {
        let name = name.to_lowercase();
        let result = self.verify(users, owner_of(client), &name, password).await;
        if let Err(reply) = result {
            // The name is not logged, since it may be a password typed into the wrong field.
            tracing::warn!(%client, command = "AUTH", reply, "login failed");
            sleep(PENALTY).await;
        }
        result.map(|()| printable(&name, 255))
    }

    async fn verify(
        &self,
        users: Arc<Users>,
        client: IpAddr,
        name: &str,
        password: Secret,
    ) -> Result<(), &'static str> {
        // The claim includes the stored hash, so a cached proof lapses when the password is changed.
        let claim = format!("{}\0{}", users.hash_of(name).unwrap_or_default(), password.reveal());
        if self.is_proven(client, name, &claim)? {
            return Ok(());
        }
        let _turn = timeout(Duration::from_secs(30), self.hashing.acquire()).await.map_err(|_| BUSY)?;
        // Others may have logged in, or failed, while we waited.
        if self.is_proven(client, name, &claim)? {
            return Ok(());
        }
        let user = name.to_owned();
        if !tokio::task::spawn_blocking(move || users.verify(&user, &password)).await.unwrap_or(false) {
            self.lockout.lock().count_failure(client, name, Instant::now());
            return Err(WRONG);
        }
        if let Some(key) = &self.key {
            self.proven.lock().insert(name.to_owned(), hmac::sign(key, claim.as_bytes()));
        }
        Ok(())
    }

    fn is_proven(&self, client: IpAddr, name: &str, claim: &str) -> Result<bool, &'static str> {
        if self.lockout.lock().is_locked(client, name, Instant::now()) {
            return Err(LOCKED);
        }
        let Some(key) = &self.key else { return Ok(false) };
        let Some(tag) = self.proven.lock().get(name).copied() else { return Ok(false) };
        Ok(hmac::verify(key, claim.as_bytes(), tag.as_ref()).is_ok())
    }
}
