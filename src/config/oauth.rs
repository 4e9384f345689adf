//! A processor's `oauth2` table.

use std::path::PathBuf;

use reqwest::Url;

use super::provider::OAuthEndpoints;
use super::reader::{Result, Secrets, Table, Value};
use super::{Secret, secret};

#[derive(Clone, Debug, PartialEq)]
pub struct OAuth {
    pub token_url: Url,
    pub device_url: Option<Url>,
    pub authorize_url: Option<Url>,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    /// A certificate and its key, used instead of the client secret.
    pub certificate: Option<(PathBuf, PathBuf)>,
    pub service_account: Option<ServiceAccount>,
    pub redirect_host: &'static str,
    pub refresh_token: Option<Secret>,
    pub application_scope: Option<String>,
    pub user_scope: Option<String>,
    /// Whether the client-credentials grant can work, when there is no refresh token.
    pub may_act_alone: bool,
}

/// From the key file that Google issues.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
pub struct ServiceAccount {
    pub client_email: String,
    pub private_key: Secret,
    pub private_key_id: Option<String>,
    token_uri: Option<String>,
}

const GOOGLE_TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
const GOOGLE_SCOPE: &str = "https://mail.google.com/";

pub fn read(table: Table<'_>, preset: &OAuthEndpoints) -> Result<OAuth> {
    let table = table.only(
        "token_url device_url authorize_url tenant client_id scope client_secret client_secret_file \
         client_secret_env refresh_token refresh_token_file refresh_token_env certificate key service_account",
    )?;
    let tenant = table.read("tenant", Value::host_name)?;
    let is_own_server = table.get("token_url").is_some();
    let url = |key: &str, preset: Option<&str>| -> Result<Option<Url>> {
        // Logging in at the provider is no use when tokens come from elsewhere.
        let preset = if is_own_server { None } else { preset };
        let Some(text) = table.read(key, Value::text)?.or(preset) else {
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
    table.one_of(&["client_secret", "client_secret_file", "client_secret_env", "certificate", "service_account"])?;
    let client_secret = secret::read(&table, "client_secret")?;
    let certificate = table.certificate_and_key()?;
    let service_account = table.read("service_account", service_account)?;
    if service_account.is_some() {
        let others = "tenant client_id device_url authorize_url refresh_token refresh_token_file refresh_token_env";
        table.refuse(others, "has no use beside a service_account")?;
    }
    let own_token_url =
        service_account.as_ref().map(|account| account.token_uri.as_deref().unwrap_or(GOOGLE_TOKEN_URL));
    let service_account_scope = if service_account.is_some() { Some(GOOGLE_SCOPE) } else { None };
    let has_credentials = client_secret.is_some() || certificate.is_some();
    Ok(OAuth {
        token_url: url("token_url", own_token_url.or(preset.token_url))?
            .ok_or_else(|| table.error("needs a token_url, or a provider that has one"))?,
        device_url: url("device_url", preset.device_url)?,
        authorize_url: url("authorize_url", preset.authorize_url)?,
        redirect_host: preset.redirect_host,
        client_id: match &service_account {
            Some(account) => account.client_email.clone(),
            None => table.need("client_id", Value::string)?,
        },
        certificate,
        may_act_alone: has_credentials && (preset.token_url.is_none() || preset.application_scope.is_some()),
        client_secret,
        refresh_token: secret::read(&table, "refresh_token")?,
        application_scope: scope.or(preset.application_scope).map(str::to_owned),
        user_scope: scope.or(preset.user_scope).or(service_account_scope).map(str::to_owned),
        service_account,
    })
}

fn service_account(value: &Value<'_>) -> Result<ServiceAccount> {
    if value.source.secrets == Secrets::Skip {
        return Ok(ServiceAccount::default());
    }
    // The parser's own words might quote the key.
    serde_json::from_str(&secret::read_file(value)?)
        .map_err(|_| value.error("it must be the JSON key of a service account, with a client_email and a private_key"))
}

/// Whether secrets may be posted to `url`: it must be HTTPS, or HTTP on loopback.
pub fn is_private(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback());
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback)
}
