//! Making HTTP requests.

use std::time::Duration;

use reqwest::{Client, Response, Url};

/// A redirect is not followed, since it would carry secrets elsewhere. Plain HTTP uses no proxy.
pub fn builder(scheme: &str) -> reqwest::ClientBuilder {
    let builder = Client::builder().redirect(reqwest::redirect::Policy::none());
    if scheme == "http" { builder.no_proxy().tls_certs_only([]) } else { builder }
}

pub async fn client_for(url: &Url, timeout: Duration) -> anyhow::Result<Client> {
    let builder = builder(url.scheme()).timeout(timeout);
    // Building reads the system's certificates from disk.
    Ok(tokio::task::spawn_blocking(|| builder.build()).await??)
}

pub async fn read_body(mut response: Response, limit: usize) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend_from_slice(&chunk);
        anyhow::ensure!(body.len() <= limit, "its answer is too long");
    }
    Ok(body)
}
