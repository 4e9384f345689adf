use std::collections::HashMap;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

/// An OAuth2 server that replaces the refresh token each time, and refuses old ones.
pub struct TokenServer {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub requests: Vec<HashMap<String, String>>,
    pub issued: usize,
    pub refresh_token: String,
    pub lifetime: u64,
    /// Its refresh tokens are refused beside a secret, as Microsoft's are (AADSTS700025).
    pub is_public: bool,
    pub refuses_applications: bool,
}

impl TokenServer {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let state =
            Arc::new(Mutex::new(State { refresh_token: "refresh-0".into(), lifetime: 3600, ..State::default() }));
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        let handler = move |body: String| async move { state.lock().respond(&body) };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
        server
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// The lines of `[processor.outbound]`, ending inside its `oauth2` table.
    pub fn config(&self) -> String {
        format!(
            "tls = 'none'\nusername = 'me@example.test'\n[processor.outbound.oauth2]\nclient_id = 'app'\ntoken_url = '{}/token'",
            self.url
        )
    }
}

impl State {
    fn respond(&mut self, body: &str) -> (StatusCode, Json<Value>) {
        let form: HashMap<String, String> =
            reqwest::Url::parse(&format!("http://localhost/?{body}")).unwrap().query_pairs().into_owned().collect();
        self.requests.push(form.clone());
        let refuse =
            |error: &str| (StatusCode::BAD_REQUEST, Json(json!({ "error": error, "error_description": "not so" })));
        let grant = form.get("grant_type").map_or("", String::as_str);
        match grant {
            "" => {
                return (
                    StatusCode::OK,
                    Json(
                        json!({ "device_code": "dev", "user_code": "WXYZ", "verification_uri": "https://login.test/", "interval": 1 }),
                    ),
                );
            }
            "refresh_token" if self.is_public && form.contains_key("client_secret") => return refuse("invalid_client"),
            "client_credentials" if self.refuses_applications => return refuse("unauthorized_client"),
            "refresh_token" if form["refresh_token"] != self.refresh_token => return refuse("invalid_grant"),
            _ if grant.ends_with("device_code") && self.requests.len() < 3 => return refuse("authorization_pending"),
            _ => self.issued += 1,
        }
        // As long as real ones, which do not fit on the AUTH line.
        let mut tokens = json!({ "access_token": format!("access-{}-{}", self.issued, "x".repeat(1500)), "expires_in": self.lifetime });
        if grant != "client_credentials" && !grant.ends_with("jwt-bearer") {
            self.refresh_token = format!("refresh-{}", self.issued);
            tokens["refresh_token"] = self.refresh_token.clone().into();
        }
        (StatusCode::OK, Json(tokens))
    }
}
