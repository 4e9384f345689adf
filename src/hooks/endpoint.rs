//! One hook's URL or command.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, OnceCell};

use crate::config::{Hook, Secret, Target};
use crate::queue::Token;
use crate::repository::Repository;
use crate::retry::Backoff;
use crate::text::printable;
use crate::web;

const TIMEOUT: Duration = Duration::from_secs(15);
pub const BACKOFF: Backoff = Backoff { initial: Duration::from_secs(1), multiplier: 2.0, max: Duration::from_mins(1) };

pub struct Endpoint {
    pub hook: Hook,
    pub repository: Arc<Repository>,
    client: OnceCell<reqwest::Client>,
    /// The error that `status` has been told of.
    noted: Mutex<Option<String>>,
}

impl Endpoint {
    pub fn new(hook: Hook, repository: Arc<Repository>) -> Self {
        Self { hook, repository, client: OnceCell::new(), noted: Mutex::default() }
    }

    /// `id` is the same on every try. The error has nothing secret in it.
    pub async fn send(&self, id: Token, body: &str) -> Result<(), String> {
        let headers = self.headers(id, body);
        let sent = match &self.hook.target {
            Target::Url(url) => self.post(url, headers, body).await,
            Target::Command { program, args } => run(program, args, headers, body).await,
        };
        sent.map_err(|error| printable(&format!("{error:#}"), 300))
    }

    /// Tells the log and `status` how it is doing, if that has changed.
    pub async fn note(&self, error: Option<String>) {
        let mut noted = self.noted.lock().await;
        if noted.is_some() == error.is_some() {
            return;
        }
        match &error {
            Some(error) => tracing::warn!(hook = self.hook.name(), error, "a hook is failing; it is tried again"),
            None => tracing::info!(hook = self.hook.name(), "a hook works again"),
        }
        if self.repository.note_hook_error(&self.hook.key, error.clone()).await.is_ok() {
            *noted = error;
        }
    }

    /// Those of Standard Webhooks.
    fn headers(&self, id: Token, body: &str) -> Vec<(&'static str, String)> {
        let (id, timestamp) = (format!("msg_{:x}", id.0), self.repository.clock().now().millis() / 1000);
        let signature = self.hook.signing_key().map(|key| {
            let tag =
                hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), format!("{id}.{timestamp}.{body}").as_bytes());
            ("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(tag)))
        });
        [("webhook-id", id), ("webhook-timestamp", timestamp.to_string())].into_iter().chain(signature).collect()
    }

    async fn post(&self, url: &Secret, headers: Vec<(&str, String)>, body: &str) -> anyhow::Result<()> {
        let url = url.reveal().parse()?;
        let client = self.client.get_or_try_init(|| web::client_for(&url, TIMEOUT)).await?;
        let request = client.post(url).header("content-type", "application/json").body(body.to_owned());
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        // A connection can be used again only once the answer is read.
        let _ = web::read_body(response, 64 * 1024).await;
        ensure!(status.is_success(), "it answers HTTP {status}");
        Ok(())
    }
}

async fn run(program: &Path, args: &[Secret], headers: Vec<(&str, String)>, body: &str) -> anyhow::Result<()> {
    let mut command = tokio::process::Command::new(program);
    command.args(args.iter().map(Secret::reveal)).kill_on_drop(true);
    command.envs(headers.into_iter().map(|(name, value)| (name.replace('-', "_").to_uppercase(), value)));
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = tokio::task::spawn_blocking(move || command.spawn()).await?.context("it cannot be started")?;
    let finish = async {
        if let Some(mut stdin) = child.stdin.take() {
            // A command need not read what it is given.
            let _ = stdin.write_all(body.as_bytes()).await;
        }
        child.wait().await
    };
    let status = tokio::time::timeout(TIMEOUT, finish).await.ok().context("it did not end in 15 seconds")??;
    ensure!(status.success(), "it ended with {status}");
    Ok(())
}
