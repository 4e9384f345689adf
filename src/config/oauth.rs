//! A processor's `oauth2` table.

use reqwest::Url;

use super::provider::OAuthEndpoints;
use super::reader::{Result, Table, Value};
use super::{Secret, secret};

#[derive(Clone, Debug, PartialEq)]
pub struct OAuth {
    pub token_url: Url,
    pub device_url: Option<Url>,
    pub authorize_url: Option<Url>,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    pub refresh_token: Option<Secret>,
    pub application_scope: Option<String>,
    pub user_scope: Option<String>,
    /// Whether the client-credentials grant can work, when there is no refresh token.
    pub may_act_alone: bool,
}

pub fn read(table: Table<'_>, preset: &OAuthEndpoints) -> Result<OAuth> {
    let table = table.only(
        "token_url device_url authorize_url tenant client_id scope client_secret client_secret_file \
         client_secret_env refresh_token refresh_token_file refresh_token_env",
    )?;
    let tenant = table.read("tenant", Value::host_name)?;
    let is_own_server = table.get("token_url").is_some();
    let url = |key: &str, preset: Option<&str>| -> Result<Option<Url>> {
        // Logging in at the provider is no use when tokens come from elsewhere.
        let Some(text) = table.read(key, Value::text)?.or(preset.filter(|_| !is_own_server)) else {
            return Ok(None);
        };
        let text = match &tenant {
            Some(tenant) => text.replace("{tenant}", tenant),
            None if text.contains("{tenant}") => return Err(table.error("needs the key \"tenant\"")),
            None => text.to_owned(),
        };
        let url = Url::parse(&text).ok().filter(is_private);
        url.map(Some)
            .ok_or_else(|| table.error(format!("has a {key} that is neither https nor http on a loopback address")))
    };
    let scope = table.read("scope", Value::text)?;
    let client_secret = secret::read(&table, "client_secret")?;
    Ok(OAuth {
        token_url: url("token_url", preset.token_url)?
            .ok_or_else(|| table.error("needs a token_url, or a provider that has one"))?,
        device_url: url("device_url", preset.device_url)?,
        authorize_url: url("authorize_url", preset.authorize_url)?,
        client_id: table.need("client_id", Value::string)?,
        may_act_alone: client_secret.is_some() && (preset.token_url.is_none() || preset.application_scope.is_some()),
        client_secret,
        refresh_token: secret::read(&table, "refresh_token")?,
        application_scope: scope.or(preset.application_scope).map(str::to_owned),
        user_scope: scope.or(preset.user_scope).map(str::to_owned),
    })
}

/// Secrets are posted to these URLs.
fn is_private(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback());
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback)
}
