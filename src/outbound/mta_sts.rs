//! MTA-STS: a policy, fetched over HTTPS, that names the hosts that may receive a domain's mail (RFC 8461).
//!
//! Policies are stored in the repository and cached here. Each domain has a lock, so only one delivery at a time
//! refreshes its policy. A policy is fetched again when its id in DNS changes or renewal is due. If the lookup or the
//! fetch fails, the old policy applies until it expires.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::dns::Dns;
use super::error::{SendError, SendErrorKind};
use crate::clock::{Clock, Timestamp};
use crate::repository::{self, Repository, StoredPolicy};
use crate::retry::Name;
use crate::web;

/// Short, because the domain's deliveries wait for the TXT lookup.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds how long a silent policy host delays the domain's deliveries.
const FETCH_TIMEOUT: Duration = Duration::from_secs(20);
/// The least time between checks of a domain's policy, so that a burst of mail shares one check.
const LOOK_AGAIN: Duration = Duration::from_secs(5);
/// The wait after a failed fetch of the same policy id, as RFC 8461 §3.3 suggests.
const FETCH_AGAIN: Duration = Duration::from_mins(5);
/// The size limit that RFC 8461 §3.3 suggests.
const MAX_POLICY: usize = 64 * 1024;
/// A policy is renewed long before it ends, so that an attacker must block it for all that time (§10.2).
const RENEW: Duration = Duration::from_hours(24);
/// The largest `max_age` that RFC 8461 §3.2 allows, in seconds.
const MAX_AGE: u64 = 31_557_600;
/// Bounds the cache's memory. A full cache is emptied.
const MAX_DOMAINS: usize = 1024;
/// Bounds the memory that one policy's `mx` lines take.
const MAX_PATTERNS: usize = 100;

/// Each fetch takes memory, so only so many run at once. A fetch that is not done within `QUICK`
/// makes way for the next and goes on among the slow ones, so that silent hosts keep no others waiting long.
const QUICK: Duration = Duration::from_secs(1);
static QUICK_FETCHES: Semaphore = Semaphore::const_new(256);
static SLOW_FETCHES: Semaphore = Semaphore::const_new(256);

#[derive(Debug, PartialEq)]
pub struct StsPolicy {
    /// False if the policy's mode is `testing` or `none`.
    pub is_enforced: bool,
    pub hosts: Vec<String>,
    max_age: Duration,
}

impl StsPolicy {
    fn parse(text: &str) -> Option<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once(':'));
        let values = |key: &'static str| {
            lines.clone().filter(move |(name, _)| name.trim() == key).map(|(_, value)| value.trim())
        };
        let mode = values("mode").next().filter(|mode| ["enforce", "testing", "none"].contains(mode))?;
        let hosts = values("mx").filter(|host| host.len() < 256).take(MAX_PATTERNS);
        let policy = Self {
            is_enforced: mode == "enforce",
            hosts: hosts.map(|host| host.trim_end_matches('.').to_lowercase()).collect(),
            max_age: Duration::from_secs(values("max_age").next()?.parse::<u64>().ok()?.min(MAX_AGE)),
        };
        if values("version").next() != Some("STSv1") {
            return None;
        }
        if mode != "none" && policy.hosts.is_empty() {
            return None;
        }
        Some(policy)
    }

    /// A `*` stands for one whole label (§4.1).
    pub fn names(&self, host: &str) -> bool {
        let parent = host.split_once('.').map(|(_, parent)| parent);
        self.hosts
            .iter()
            .any(|pattern| pattern == host || pattern.strip_prefix("*.").is_some_and(|rest| Some(rest) == parent))
    }
}

/// What is known of the domains that have had mail lately.
#[derive(Default)]
pub struct StsPolicies(Mutex<HashMap<Name, Arc<tokio::sync::Mutex<DomainState>>>>);

#[derive(Default)]
struct DomainState {
    policy: Option<(Arc<StsPolicy>, StoredPolicy)>,
    good_until: Option<Instant>,
    failed_fetch: Option<(String, Instant)>,
}

pub struct Finder<'a> {
    pub dns: &'a Dns,
    pub client: &'a reqwest::Client,
    pub repository: Option<&'a Repository>,
    /// Called with the reason when an announced policy cannot be fetched.
    pub note: &'a (dyn Fn(&str) + Sync),
}

impl StsPolicies {
    pub async fn of(&self, domain: &Name, finder: &Finder<'_>) -> Result<Option<Arc<StsPolicy>>, SendError> {
        let known = self.entry(domain);
        let mut known = known.lock().await;
        let now = finder.repository.map_or_else(|| Clock::default().now(), |repository| repository.clock().now());
        if known.good_until.is_none_or(|until| until < Instant::now()) {
            let started = Instant::now();
            let storage_error = |error: repository::Error| {
                SendError::new(SendErrorKind::Unreadable, format!("cannot keep MTA-STS policies: {error}"))
            };
            finder.update(domain, &mut known, now).await.map_err(storage_error)?;
            // A nameserver that is slow to say nothing must not slow every delivery.
            known.good_until = Some(Instant::now() + LOOK_AGAIN.max(started.elapsed() * 10));
        }
        Ok(known.policy.as_ref().filter(|(_, stored)| stored.expires_at >= now).map(|(policy, _)| policy.clone()))
    }

    fn entry(&self, domain: &Name) -> Arc<tokio::sync::Mutex<DomainState>> {
        let mut all = self.0.lock();
        // Emptying the cache is safe, because the repository still has the policies.
        if all.len() >= MAX_DOMAINS && !all.contains_key(domain) {
            all.clear();
        }
        all.entry(domain.clone()).or_default().clone()
    }
}

impl Finder<'_> {
    /// Without a TXT record or a new policy, the old policy applies until it expires (§3.3).
    async fn update(&self, domain: &Name, known: &mut DomainState, now: Timestamp) -> repository::Result<()> {
        if let Some(repository) = self.repository
            && let Some(stored) = repository.policy_of(domain).await?
        {
            known.policy = StsPolicy::parse(&stored.text).map(|policy| (Arc::new(policy), stored));
        }
        // Boxed, so that each of the domains that wait for a fetch needs little memory.
        let Some(id) = Box::pin(self.announced_id(domain)).await else { return Ok(()) };
        let is_current = |(policy, stored): &(Arc<StsPolicy>, StoredPolicy)| {
            stored.id == id && now.since(stored.fetched_at) < RENEW.min(policy.max_age / 2)
        };
        let has_just_failed = |(failed, at): &(String, Instant)| *failed == id && at.elapsed() < FETCH_AGAIN;
        if known.policy.as_ref().is_some_and(is_current) || known.failed_fetch.as_ref().is_some_and(has_just_failed) {
            return Ok(());
        }
        match self.fetch_in_turn(domain).await {
            Ok((policy, text)) => {
                let stored = StoredPolicy { id, text, fetched_at: now, expires_at: now + policy.max_age };
                if let Some(repository) = self.repository {
                    repository.save_policy(domain, stored.clone()).await?;
                }
                known.policy = Some((Arc::new(policy), stored));
            }
            Err(error) => {
                let error = crate::format::printable(&format!("{error:#}"), 300);
                tracing::warn!(domain = &**domain, error, "cannot fetch a domain's MTA-STS policy");
                (self.note)(&format!("the MTA-STS policy of {domain} cannot be fetched: {error}"));
                known.failed_fetch = Some((id, Instant::now()));
            }
        }
        Ok(())
    }

    /// The policy id in the domain's `_mta-sts` TXT record (§3.1).
    async fn announced_id(&self, domain: &str) -> Option<String> {
        let mut texts = timeout(LOOKUP_TIMEOUT, self.dns.texts(&format!("_mta-sts.{domain}."))).await.ok()?;
        texts.retain(|text| text.split(';').next().map(str::trim_end) == Some("v=STSv1"));
        let [record] = &texts[..] else { return None };
        let id = record.split(';').find_map(|field| field.trim().strip_prefix("id="))?;
        let is_valid = (1..=32).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if is_valid { Some(id.into()) } else { None }
    }

    async fn fetch_in_turn(&self, domain: &str) -> anyhow::Result<(StsPolicy, String)> {
        let quick_place = QUICK_FETCHES.acquire().await?;
        let mut fetch = Box::pin(self.fetch(domain));
        if let Ok(fetched) = timeout(QUICK, &mut fetch).await {
            return fetched;
        }
        drop(quick_place);
        if let Ok(_slow_place) = SLOW_FETCHES.try_acquire() {
            return fetch.await;
        }
        drop(fetch);
        let _slow_place = SLOW_FETCHES.acquire().await?;
        Box::pin(self.fetch(domain)).await
    }

    async fn fetch(&self, domain: &str) -> anyhow::Result<(StsPolicy, String)> {
        let request =
            self.client.get(format!("https://mta-sts.{domain}/.well-known/mta-sts.txt")).timeout(FETCH_TIMEOUT);
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        ensure!(response.status() == 200, "its host answers HTTP {}", response.status());
        // Without this check, any page that a stranger can put on the host could pose as the policy (§3.2).
        let kind = response.headers().get("Content-Type").and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        ensure!(kind.to_lowercase().starts_with("text/plain"), "it is not served as text/plain");
        let text = String::from_utf8_lossy(&web::read_body(response, MAX_POLICY).await?).replace('\0', "");
        Ok((StsPolicy::parse(&text).context("it lacks a version, a mode, an mx or a max_age")?, text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_is_one_label_and_the_first_of_two_modes_counts() {
        let policy = StsPolicy::parse(
            "version: STSv1\r\nmode:enforce \r\nmode: none\nmx: *.A.test\nmx: b.test.\nmax_age: 99999999999\n",
        )
        .unwrap();
        assert_eq!((policy.is_enforced, policy.max_age.as_secs()), (true, MAX_AGE));
        assert_eq!(
            ["x.a.test", "b.test", "a.test", "y.x.a.test", "x.b.test"].map(|host| policy.names(host)),
            [true, true, false, false, false]
        );
        for bad in [
            "mode: enforce\nmx: a\nmax_age: 1",
            "version: STSv1\nmode: enforce\nmax_age: 1",
            "version: STSv1\nmode: strict\nmx: a\nmax_age: 1",
        ] {
            assert_eq!(StsPolicy::parse(bad), None);
        }
    }
}
