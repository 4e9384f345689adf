//! Getting the first refresh token, with a person's consent.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use axum::extract::Query;
use axum::http::StatusCode;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use reqwest::Url;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::config::ConfigError;
use crate::format::{printable, sha256};
use crate::outbound::Setup;
use crate::outbound::oauth::{Issued, PostError, TokenSource};
use crate::repository::Repository;
use crate::retry::Name;

const PATIENCE: Duration = Duration::from_mins(15);

/// `tell` shows the person what to do. A `port` asks for the browser's redirect; 0 picks a free one.
pub async fn oauth_login(
    setup: &Setup,
    processor: &Name,
    repository: &Repository,
    port: Option<u16>,
    tell: &dyn Fn(&str),
) -> anyhow::Result<()> {
    let source = setup.tokens_of(processor).ok_or_else(|| {
        ConfigError::new(format!("processor {processor} has no [processor.{processor}.oauth2] table"))
    })?;
    if source.oauth.service_account.is_some() {
        bail!(ConfigError::new(format!("processor {processor} has a service_account, which needs no login")));
    }
    let consent = async {
        match (&source.oauth.device_url, &source.oauth.authorize_url, port) {
            (Some(url), None, None) => by_device_code(source, url, tell).await,
            (Some(url), Some(_), None) => {
                let advice = |error: anyhow::Error| anyhow!("{error}; if device codes are blocked, add --browser");
                by_device_code(source, url, tell).await.map_err(advice)
            }
            (_, Some(url), port) => by_redirect(source, url, port.unwrap_or(0), tell).await,
            (Some(_), None, Some(_)) => Err(ConfigError::new(format!(
                "[processor.{processor}.oauth2] needs an authorize_url to log in by a browser"
            ))
            .into()),
            (None, None, _) => Err(ConfigError::new(format!(
                "[processor.{processor}.oauth2] needs a device_url or an authorize_url to log in"
            ))
            .into()),
        }
    };
    let issued =
        tokio::time::timeout(PATIENCE, consent).await.context("nobody approved the login within 15 minutes")??;
    let tokens = issued.into_tokens(repository.clock().now(), source.usual_client());
    ensure!(tokens.refresh.is_some(), "the server gave no refresh token; the scope may need to ask for offline access");
    Ok(repository.save_login(processor, &source.origin, tokens).await?)
}

#[derive(Deserialize)]
struct DeviceCode {
    device_code: String,
    user_code: String,
    #[serde(alias = "verification_url")]
    verification_uri: String,
    interval: Option<u8>,
}

/// RFC 8628.
async fn by_device_code(source: &TokenSource, url: &Url, tell: &dyn Fn(&str)) -> anyhow::Result<Issued> {
    let code: DeviceCode = source
        .post(url, &[("scope", source.oauth.user_scope.as_deref())], source.usual_client())
        .await
        .map_err(explain)?;
    tell(&format!(
        "On any device, open {} and enter the code {}",
        printable(&code.verification_uri, 500),
        printable(&code.user_code, 50)
    ));
    let form = [
        ("grant_type", Some("urn:ietf:params:oauth:grant-type:device_code")),
        ("device_code", Some(&code.device_code)),
    ];
    let mut interval = Duration::from_secs(code.interval.unwrap_or(5).max(1).into());
    loop {
        tokio::time::sleep(interval).await;
        match source.post(&source.oauth.token_url, &form, source.usual_client()).await {
            Err(PostError::Refused(refusal)) if refusal.error == "authorization_pending" => {}
            Err(PostError::Refused(refusal)) if refusal.error == "slow_down" => interval += Duration::from_secs(5),
            result => return result.map_err(explain),
        }
    }
}

/// RFC 8252 §7.3, with PKCE (RFC 7636).
async fn by_redirect(source: &TokenSource, url: &Url, port: u16, tell: &dyn Fn(&str)) -> anyhow::Result<Issued> {
    let listener =
        TcpListener::bind(("127.0.0.1", port)).await.with_context(|| format!("cannot listen on port {port}"))?;
    let port = listener.local_addr()?.port();
    let redirect = format!("http://{}:{port}/", source.oauth.redirect_host);
    let verifier = unguessable()?;
    let state = unguessable()?;
    let mut url = url.clone();
    url.query_pairs_mut()
        .extend_pairs([
            ("response_type", "code"),
            ("client_id", &source.oauth.client_id),
            ("redirect_uri", &redirect),
            ("state", &state),
        ])
        .extend_pairs([
            ("code_challenge_method", "S256"),
            ("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(sha256(verifier.as_bytes()))),
        ])
        .extend_pairs(source.oauth.user_scope.iter().map(|scope| ("scope", scope)));
    tell(&format!(
        "Open this in a browser. On another machine, first run `ssh -L {port}:127.0.0.1:{port}` to this one.\n{url}"
    ));

    let (sender, mut answers) = mpsc::channel(1);
    let receive = move |Query(query): Query<HashMap<String, String>>| async move {
        if query.get("state") != Some(&state) {
            return (StatusCode::BAD_REQUEST, "This is not the login that respool is waiting for.");
        }
        let _ = sender.try_send(query);
        (StatusCode::OK, "You can close this page and go back to the terminal.")
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().route("/", axum::routing::get(receive))).into_future());
    let answer = answers.recv().await.unwrap_or_default();
    let Some(code) = answer.get("code") else {
        bail!(
            "the login was refused: {}",
            printable(answer.get("error").map_or("no code came back", String::as_str), 200)
        );
    };
    let form = [
        ("grant_type", Some("authorization_code")),
        ("code", Some(code)),
        ("redirect_uri", Some(&redirect)),
        ("code_verifier", Some(&verifier)),
    ];
    source.post(&source.oauth.token_url, &form, source.usual_client()).await.map_err(explain)
}

fn unguessable() -> anyhow::Result<String> {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| anyhow!("the system gave no random numbers"))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

fn explain(error: PostError) -> anyhow::Error {
    match error {
        PostError::Refused(refusal) => anyhow!("{refusal}"),
        PostError::Unreachable(problem) => anyhow!(problem),
    }
}
