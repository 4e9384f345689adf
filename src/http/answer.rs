//! What the API answers with.

use axum::Json;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::{admin, repository};

/// The page size when a request gives no `limit`.
const USUAL_PAGE: u32 = 100;
/// Bounds the work and memory of one request.
const MAX_PAGE: u32 = 1000;

pub struct ApiError(pub StatusCode, pub String);

pub type ApiResult = Result<Json<Value>, ApiError>;

pub fn page_size(limit: Option<u32>) -> u32 {
    limit.unwrap_or(USUAL_PAGE).clamp(1, MAX_PAGE)
}

pub fn bad(problem: impl Into<String>) -> ApiError {
    ApiError(StatusCode::BAD_REQUEST, problem.into())
}

pub fn bad_cursor() -> ApiError {
    bad("after must be the `next` of an earlier page")
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

impl From<admin::Error> for ApiError {
    fn from(error: admin::Error) -> Self {
        let status = match error {
            admin::Error::Usage(_) => StatusCode::BAD_REQUEST,
            admin::Error::NotFound(_) => StatusCode::NOT_FOUND,
            admin::Error::Repository(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}

impl From<repository::Error> for ApiError {
    fn from(error: repository::Error) -> Self {
        admin::Error::from(error).into()
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}
