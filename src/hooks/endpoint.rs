//! One hook's URL or command.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use crate::config::{Hook, HookFormat, Secret, Target};
use crate::format::printable;
use crate::queue::Token;
use crate::repository::Repository;
use crate::retry::Backoff;
use crate::web;

/// How long a request or a command may take, so that a silent hook cannot hold up its events for good.
const TIMEOUT: Duration = Duration::from_secs(15);
/// The waits between tries of a failing hook.
pub const BACKOFF: Backoff = Backoff { initial: Duration::from_secs(1), multiplier: 2.0, max: Duration::from_mins(1) };

pub struct Endpoint {
    pub hook: Hook,
    pub repository: Arc<Repository>,
    client: OnceCell<reqwest::Client>,
    /// Whether `status` was last told that the hook fails. `None` until this run has told it anything.
    noted: Mutex<Option<bool>>,
    /// No request is sent before this time, which comes from the endpoint's `Retry-After`.
    not_before: parking_lot::Mutex<Instant>,
    /// When the endpoint last accepted an event, or else when this value was made.
    worked_at: parking_lot::Mutex<Instant>,
}

/// Why an event did not get through.
#[derive(Clone)]
pub struct HookError {
    /// The error, with nothing secret in it.
    pub text: String,
    /// The endpoint has answered about this event, so the next one may fare better.
    pub is_refusal: bool,
}

/// An answer that is not a success.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refused(String);

impl Endpoint {
    pub fn new(hook: Hook, repository: Arc<Repository>) -> Self {
        Self {
            hook,
            repository,
            client: OnceCell::new(),
            noted: Mutex::default(),
            not_before: Instant::now().into(),
            worked_at: Instant::now().into(),
        }
    }

    pub fn not_before(&self) -> Instant {
        *self.not_before.lock()
    }

    pub fn has_worked_within(&self, period: Duration) -> bool {
        self.worked_at.lock().elapsed() < period
    }

    /// `id` is the same on every try.
    pub async fn send(&self, id: Token, body: &str) -> Result<(), HookError> {
        if self.not_before() > Instant::now() {
            tokio::time::sleep_until(self.not_before()).await;
        }
        let body = match self.hook.format {
            HookFormat::Event => body,
            HookFormat::Chat => &only_text(body),
        };
        let headers = self.headers(id, body);
        let sent = match &self.hook.target {
            Target::Url(url) => self.post(url, headers, body).await,
            Target::Command { program, args } => run(program, args, headers, body).await,
        };
        if sent.is_ok() {
            *self.worked_at.lock() = Instant::now();
        }
        sent.map_err(|error| HookError {
            text: printable(&format!("{error:#}"), 300),
            is_refusal: error.is::<Refused>(),
        })
    }

    /// Tells the log and `status` when the hook begins to fail, or works again.
    pub async fn note(&self, error: Option<String>) {
        let mut noted = self.noted.lock().await;
        if *noted == Some(error.is_some()) {
            return;
        }
        match &error {
            Some(error) => tracing::warn!(hook = self.hook.name(), error, "a hook is failing; it is tried again"),
            None if noted.is_some() => tracing::info!(hook = self.hook.name(), "a hook works again"),
            None => {}
        }
        if self.repository.note_hook_error(&self.hook.key, error.clone()).await.is_ok() {
            *noted = Some(error.is_some());
        }
    }

    /// The headers that the Standard Webhooks specification defines.
    fn headers(&self, id: Token, body: &str) -> Vec<(&'static str, String)> {
        let id = format!("msg_{:x}", id.0);
        let timestamp = self.repository.clock().now().millis() / 1000;
        let mut headers = vec![("webhook-id", id.clone()), ("webhook-timestamp", timestamp.to_string())];
        if let Some(key) = self.hook.signing_key() {
            let signed = format!("{id}.{timestamp}.{body}");
            let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), signed.as_bytes());
            headers.push(("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(tag))));
        }
        headers
    }

    async fn post(&self, url: &Secret, headers: Vec<(&str, String)>, body: &str) -> anyhow::Result<()> {
        let url = url.reveal().parse()?;
        let client = self.client.get_or_try_init(|| web::client_for(&url, TIMEOUT)).await?;
        let request = client.post(url).header("content-type", "application/json").body(body.to_owned());
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        if let Some(wait) = web::retry_after(&response) {
            let mut not_before = self.not_before.lock();
            *not_before = (Instant::now() + wait).max(*not_before);
        }
        // A connection can be used again only once the answer is read.
        let _ = web::read_body(response, 64 * 1024).await;
        let text = format!("it answers HTTP {status}");
        // These statuses are about the endpoint as a whole, and not about this event.
        ensure!(![429, 502, 503, 504].contains(&status.as_u16()), text);
        ensure!(status.is_success(), Refused(text));
        Ok(())
    }
}

fn only_text(event: &str) -> String {
    let event: serde_json::Value = serde_json::from_str(event).unwrap_or_default();
    serde_json::json!({ "text": event["text"] }).to_string()
}

async fn run(program: &Path, args: &[Secret], headers: Vec<(&str, String)>, body: &str) -> anyhow::Result<()> {
    let mut command = tokio::process::Command::new(program);
    command.args(args.iter().map(Secret::reveal)).process_group(0).kill_on_drop(true);
    command.envs(headers.into_iter().map(|(name, value)| (name.replace('-', "_").to_uppercase(), value)));
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = tokio::task::spawn_blocking(move || command.spawn()).await?.context("it cannot be started")?;
    let mut group = ProcessGroup(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
    let finish = async {
        if let Some(mut stdin) = child.stdin.take() {
            // A command need not read what it is given.
            let _ = stdin.write_all(body.as_bytes()).await;
        }
        child.wait().await
    };
    let status = tokio::time::timeout(TIMEOUT, finish).await.ok().context("it did not end in 15 seconds")??;
    // What a command that ends in time has left running is its own business.
    group.0 = None;
    ensure!(status.success(), Refused(format!("it ended with {status}")));
    Ok(())
}

/// A command and all that it has started. Dropping this ends them.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
