use std::collections::HashMap;
use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;

use super::until;

/// A web server that hooks post to.
pub struct Endpoint {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// A body with this text in it gets a 500.
    pub refuses: Option<&'static str>,
    /// The next request gets a 429 with this `Retry-After`.
    pub retry_after: Option<&'static str>,
    pub refused: Vec<Post>,
    pub taken: Vec<Post>,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Post {
    pub headers: HashMap<String, String>,
    pub body: String,
}

impl Endpoint {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let state = Arc::new(Mutex::new(State::default()));
        let endpoint =
            Self { url: format!("http://{}/private-path", listener.local_addr().unwrap()), state: state.clone() };
        let handler = async move |headers: HeaderMap, body: String| {
            let headers =
                headers.iter().map(|(name, value)| (name.to_string(), value.to_str().unwrap().into())).collect();
            let mut state = state.lock();
            if state.refuses.is_some_and(|text| body.contains(text)) {
                state.refused.push(Post { headers, body });
                return StatusCode::INTERNAL_SERVER_ERROR.into_response();
            }
            if let Some(seconds) = state.retry_after.take() {
                state.refused.push(Post { headers, body });
                return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", seconds)]).into_response();
            }
            state.taken.push(Post { headers, body });
            StatusCode::NO_CONTENT.into_response()
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
        endpoint
    }

    /// A whole table, with `settings` as its further lines.
    pub fn hook(&self, settings: &str) -> String {
        format!("[[hook]]\nurl = '{}'\n{settings}", self.url)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Waits for `count` events, and gives all there are.
    pub async fn events(&self, count: usize) -> Vec<Value> {
        until(&format!("{count} events"), || self.state().taken.len() >= count).await;
        self.state().taken.iter().map(|post| serde_json::from_str(&post.body).unwrap()).collect()
    }
}
