//! The web server that the hook posts to. During the storm it refuses some events.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use serde_json::Value;
use tokio::net::TcpListener;

use super::ledger::Observer;
use super::scenario::STORM;

pub async fn serve(listener: TcpListener, observer: Observer) {
    let requests = Arc::new(AtomicU32::new(0));
    let take_event = async move |Json(event): Json<Value>| {
        tokio::time::sleep(Duration::from_millis(1)).await;
        let is_unlucky = requests.fetch_add(1, Ordering::Relaxed) % 20 == 7 && observer.now() < STORM;
        if is_unlucky || observer.ledger().is_hook_down {
            return StatusCode::INTERNAL_SERVER_ERROR;
        }
        if event["type"] == "delivered" {
            let [subject, recipient] = ["subject", "recipient"].map(|key| event["data"][key].as_str().unwrap().into());
            observer.ledger().delivered_events.insert((subject, recipient));
        }
        StatusCode::NO_CONTENT
    };
    axum::serve(listener, axum::Router::new().fallback(take_event)).await.unwrap();
}
