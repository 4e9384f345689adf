//! Access tokens for XOAUTH2 (RFC 6749 §4.4 and §6).

use std::time::Duration;

use reqwest::Url;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use super::trouble::{Setback, Trouble};
use crate::clock::Timestamp;
use crate::config::{OAuth, Secret};
use crate::repository::{self, Grant, Repository, Tokens};
use crate::retry::{Name, Symptom};
use crate::text::{hex, printable, sha256};
use crate::web;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// How long other relays leave a refresh to the one that began it.
const LEASE: Duration = Duration::from_secs(25);
const MAX_RESPONSE: usize = 256 * 1024;

pub struct TokenSource {
    processor: Name,
    pub oauth: OAuth,
    /// Tells saved tokens from those of another account or an older configured token.
    pub origin: String,
    /// Also the lock that lets one refresh run at a time.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    access: Option<(Secret, Timestamp)>,
    /// Tokens that the repository could not take yet. A rotated one exists nowhere else.
    unsaved: Option<Tokens>,
}

#[derive(Deserialize)]
pub struct Issued {
    access_token: String,
    refresh_token: Option<String>,
    /// Some servers write the number as text.
    expires_in: Option<serde_json::Value>,
}

#[derive(Deserialize, Default)]
pub struct Refusal {
    pub error: String,
    #[serde(default)]
    error_description: String,
}

pub enum PostError {
    Refused(Refusal),
    Unreachable(String),
}

impl TokenSource {
    pub fn new(processor: &Name, username: &str, oauth: &OAuth) -> Self {
        let identity =
            (username, oauth.token_url.as_str(), &oauth.client_id, oauth.refresh_token.as_ref().map(Secret::reveal));
        let origin = hex(sha256(serde_json::json!(identity).to_string().as_bytes()).as_ref());
        Self { processor: processor.clone(), oauth: oauth.clone(), origin, state: Mutex::default() }
    }

    /// A token that is not about to expire, and is not the one that was just `refused`.
    pub async fn access_token(&self, repository: &Repository, refused: Option<Secret>) -> Result<Secret, Setback> {
        let stopped = |error: repository::Error| {
            Setback::new(Trouble::Unreadable, format!("cannot keep the OAuth2 token: {error}"))
        };
        let mut state = self.state.lock().await;
        for _ in 0..LEASE.as_secs() * 5 {
            if let Some(tokens) = state.unsaved.clone() {
                repository.save_tokens(&self.processor, &self.origin, tokens).await.map_err(stopped)?;
                state.unsaved = None;
            }
            let is_good = |(token, renew_at): &&(Secret, Timestamp)| {
                *renew_at > repository.clock().now() && Some(token) != refused.as_ref()
            };
            if let Some((token, _)) = state.access.as_ref().filter(is_good) {
                return Ok(token.clone());
            }
            match repository.grant(&self.processor, &self.origin, refused.clone(), LEASE).await.map_err(stopped)? {
                Grant::Access(token, renew_at) => state.access = Some((token, renew_at)),
                Grant::Wait => tokio::time::sleep(Duration::from_millis(250)).await,
                Grant::Refresh(saved) => {
                    let issued = self.refresh(saved).await.map(|issued| issued.into_tokens(repository.clock().now()));
                    let tokens =
                        issued.clone().unwrap_or(Tokens { refresh: None, access: None, renew_at: Timestamp::MIN });
                    *state = State {
                        access: tokens.access.clone().map(|token| (token, tokens.renew_at)),
                        unsaved: Some(tokens.clone()),
                    };
                    repository.save_tokens(&self.processor, &self.origin, tokens).await.map_err(stopped)?;
                    state.unsaved = None;
                    return Ok(issued?.access.unwrap_or_default());
                }
            }
        }
        Err(Setback::new(Trouble::TimedOut, "another relay is taking too long to refresh the OAuth2 token"))
    }

    async fn refresh(&self, saved: Option<Secret>) -> Result<Issued, Setback> {
        let oauth = &self.oauth;
        let login = format!("run `respool oauth login {}`", self.processor);
        let refresh_token = saved.as_ref().or(oauth.refresh_token.as_ref()).map(Secret::reveal);
        let (grant, scope) = match refresh_token {
            Some(_) => ("refresh_token", &oauth.user_scope),
            None if oauth.may_act_alone => ("client_credentials", &oauth.application_scope),
            None => {
                return Err(Setback::new(
                    Trouble::Misconfigured(Symptom::TokenRefused),
                    format!("there is no OAuth2 token yet; {login}"),
                ));
            }
        };
        let form = [("grant_type", Some(grant)), ("refresh_token", refresh_token), ("scope", scope.as_deref())];
        self.post(&oauth.token_url, &form).await.map_err(|error| match error {
            PostError::Refused(refusal) if refusal.error == "invalid_grant" => {
                Setback::new(Trouble::Misconfigured(Symptom::TokenRefused), format!("{refusal}; {login}"))
            }
            PostError::Refused(refusal) => Setback::new(Trouble::Misconfigured(Symptom::TokenRefused), refusal),
            PostError::Unreachable(problem) => Setback::new(Trouble::Broken, problem),
        })
    }

    /// Posts `form` and the client's own credentials.
    pub async fn post<T: DeserializeOwned>(&self, url: &Url, form: &[(&str, Option<&str>)]) -> Result<T, PostError> {
        let client = [
            ("client_id", Some(self.oauth.client_id.as_str())),
            ("client_secret", self.oauth.client_secret.as_ref().map(Secret::reveal)),
        ];
        let form: Vec<(&str, &str)> =
            form.iter().chain(&client).filter_map(|(name, value)| Some((*name, (*value)?))).collect();
        let unreachable = |problem: String| {
            PostError::Unreachable(format!("the OAuth2 server {} failed: {problem}", url.authority()))
        };
        let (status, body) = fetch(url, &form).await.map_err(|error| unreachable(format!("{error:#}")))?;
        if status.is_success() {
            return serde_json::from_slice(&body)
                .map_err(|_| unreachable("its answer is not the expected JSON".into()));
        }
        if status.is_server_error() || status.as_u16() == 429 {
            return Err(unreachable(format!("HTTP {status}")));
        }
        let mut refusal = serde_json::from_slice(&body)
            .unwrap_or_else(|_| Refusal { error: format!("HTTP {status}"), ..Refusal::default() });
        for (_, secret) in form.iter().filter(|(name, _)| ["client_secret", "refresh_token"].contains(name)) {
            refusal.error_description = refusal.error_description.replace(secret, "(secret)");
        }
        Err(PostError::Refused(refusal))
    }
}

async fn fetch(url: &Url, form: &[(&str, &str)]) -> anyhow::Result<(reqwest::StatusCode, Vec<u8>)> {
    let client = web::client_for(url, REQUEST_TIMEOUT).await?;
    let response = client
        .post(url.clone())
        .header("Accept", "application/json")
        .form(form)
        .send()
        .await
        .map_err(reqwest::Error::without_url)?;
    Ok((response.status(), web::read_body(response, MAX_RESPONSE).await?))
}

impl Issued {
    pub fn into_tokens(self, now: Timestamp) -> Tokens {
        let seconds = self.expires_in.and_then(|value| value.to_string().trim_matches('"').parse().ok());
        let lifetime = Duration::from_secs(seconds.unwrap_or(3600));
        Tokens {
            refresh: self.refresh_token.filter(|token| !token.is_empty()).map(Secret::new),
            access: Some(Secret::new(self.access_token)),
            renew_at: now + (lifetime - (lifetime / 4).min(Duration::from_mins(5))),
        }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let words = format!("{} {}", self.error, self.error_description);
        write!(f, "the OAuth2 token was refused: {}", printable(words.trim(), 300))
    }
}
