//! The API's view into a stored message: its parts, and each attachment.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use tokio::time::timeout;

use super::Site;
use super::answer::ApiError;
use crate::admin::queue_id;
use crate::mail::reading::{self, TooComplex};

/// A message is parsed whole in memory. The default `message_size` is below this.
const MAX_SIZE: usize = 64 << 20;
/// A browser gives up soon after this.
const MAX_WAIT: Duration = Duration::from_secs(30);

pub async fn parts(State(site): State<Arc<Site>>, Path(id): Path<String>) -> Result<Response, ApiError> {
    read_whole(&site, &id, |message| Ok(Json(reading::parts(message)?).into_response())).await
}

pub async fn attachment(
    State(site): State<Arc<Site>>,
    Path((id, number)): Path<(String, String)>,
) -> Result<Response, ApiError> {
    let not_found = || ApiError(StatusCode::NOT_FOUND, "the message has no attachment with that number".into());
    let number: usize = number.parse().map_err(|_| not_found())?;
    let bytes = read_whole(&site, &id, move |message| reading::attachment(message, number)).await?;
    // As a download, so that a browser never renders a stranger's bytes on our origin.
    let headers = [(header::CONTENT_TYPE, "application/octet-stream"), (header::CONTENT_DISPOSITION, "attachment")];
    Ok((headers, bytes.ok_or_else(not_found)?).into_response())
}

/// Gives the whole message to `work`, on a thread of its own. Only one message is in memory at a time.
async fn read_whole<T: Send + 'static>(
    site: &Site,
    id: &str,
    work: impl FnOnce(&[u8]) -> Result<T, TooComplex> + Send + 'static,
) -> Result<T, ApiError> {
    let unavailable = |problem: &str| ApiError(StatusCode::SERVICE_UNAVAILABLE, problem.into());
    let too_large = |problem: String| ApiError(StatusCode::UNPROCESSABLE_ENTITY, problem);
    let turn = timeout(MAX_WAIT, site.reading.clone().lock_owned()).await;
    let turn = turn.map_err(|_| unavailable("too many messages are being read; try again"))?;
    let (header, mut content) = site.admin().open_message(&queue_id(id)).await?;
    let mut message = header.to_vec();
    while let Some(lines) = content.next().await? {
        if message.len() + lines.len() > MAX_SIZE {
            return Err(too_large(
                "the message has over 64 MiB, which is too much to show; download it instead".into(),
            ));
        }
        message.extend_from_slice(&lines);
    }
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work(&message)
    });
    done.await.map_err(|_| unavailable("the message could not be read"))?.map_err(|error| too_large(error.to_string()))
}
