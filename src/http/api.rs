//! `/api/v1`: the `status`, `queue`, `dead` and `destination` commands as JSON.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::{Method, Request as HttpRequest, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Site;
use crate::admin::filters::{self, Filters};
use crate::admin::{self, Order, queue_id};
use crate::clock::Timestamp;
use crate::queue::Command;
use crate::repository::{self, Activity, Content, DestinationChange, Key, Selection, Store, View, ViewRow};
use crate::retry::delay_time::parse_duration;

const USUAL_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;

pub struct Refusal(pub StatusCode, pub String);

type Answer = Result<Json<Value>, Refusal>;

pub fn routes() -> Router<Arc<Site>> {
    // The last segment is an id for GET and a verb for POST.
    let mail = |view: View| {
        Router::new()
            .route("/", get(list))
            .route("/{name}", get(show).post(change))
            .route("/{name}/raw", get(raw))
            .layer(Extension(view))
    };
    Router::new()
        .route("/status", get(status))
        .route("/activity", get(activity))
        .route("/history", get(history))
        .nest("/queue", mail(View::Queue))
        .nest("/dead", mail(View::Dead))
        .route("/destinations", get(destinations))
        .route("/destinations/{verb}", post(change_destinations))
        .fallback(async || Refusal(StatusCode::NOT_FOUND, "no such route".into()))
        .method_not_allowed_fallback(async || {
            Refusal(StatusCode::METHOD_NOT_ALLOWED, "read with GET, and make changes with POST".into())
        })
        .layer(axum::middleware::map_request(refuse_query_on_change))
        .layer(DefaultBodyLimit::max(64 * 1024))
}

/// A `?dry_run=true` that went unread would delete mail.
async fn refuse_query_on_change(request: HttpRequest<Body>) -> Result<HttpRequest<Body>, Refusal> {
    if request.method() == Method::POST && request.uri().query().is_some_and(|query| !query.is_empty()) {
        return Err(bad("a change takes no query; put its filters and dry_run in the JSON body"));
    }
    Ok(request)
}

/// A listing's query, or a change's body. A misspelt filter must not widen a change.
#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct Request {
    ids: Vec<String>,
    sender: Option<String>,
    recipient: Option<String>,
    destination: Option<String>,
    error: Option<String>,
    search: Option<String>,
    subject: Option<String>,
    message_id: Option<String>,
    user: Option<String>,
    client: Option<String>,
    since: Option<String>,
    until: Option<String>,
    outcome: Option<String>,
    older_than: Option<String>,
    stuck: bool,
    limit: Option<u32>,
    after: Option<String>,
    all: bool,
    dry_run: bool,
    processor: Option<String>,
}

impl Request {
    fn selection(&self, now: Timestamp) -> Result<Selection, Refusal> {
        let filters = Filters {
            sender: self.sender.clone(),
            recipient: self.recipient.clone(),
            subject: self.subject.clone(),
            message_id: self.message_id.clone(),
            user: self.user.clone(),
            client: self.client.clone(),
            since: self.since.clone(),
            until: self.until.clone(),
            search: self.search.clone(),
        };
        let age = |text: &String| {
            parse_duration(text).map_err(|error| bad(format!("older_than: {}; {}", error.problem, error.advice)))
        };
        Ok(Selection {
            ids: self.ids.iter().map(|id| queue_id(id)).collect(),
            destination: self.destination.clone(),
            error: self.error.clone().filter(|text| !text.is_empty()),
            outcome: self.outcome.as_deref().map(filters::outcome).transpose()?,
            older_than: self.older_than.as_ref().map(age).transpose()?,
            is_stuck: self.stuck,
            ..filters.selection(now)?
        })
    }

    /// Where a listing goes on.
    fn cursor(&self) -> Result<Option<Key>, Refusal> {
        if self.all || self.dry_run || self.processor.is_some() {
            return Err(bad("a listing takes no all, dry_run or processor; `destination` also matches a processor"));
        }
        let key = |cursor: &str| {
            let (id, ordinal) = cursor.split_once('.')?;
            Some(Key { id: queue_id(id), ordinal: ordinal.parse().ok()? })
        };
        self.after.as_deref().map(|cursor| key(cursor).ok_or_else(bad_cursor)).transpose()
    }

    fn refuse_outcome(&self) -> Result<(), Refusal> {
        if self.outcome.is_some() { Err(bad("only history takes an outcome")) } else { Ok(()) }
    }
}

fn page_size(limit: Option<u32>) -> u32 {
    limit.unwrap_or(USUAL_PAGE).clamp(1, MAX_PAGE)
}

async fn status(State(site): State<Arc<Site>>) -> Answer {
    Ok(Json(json!(site.admin().status().await?)))
}

async fn activity(State(site): State<Arc<Site>>) -> Answer {
    let (repository, now) = (&site.relay.repository, site.relay.repository.clock().now());
    let minutes = repository.activity(now - Duration::from_hours(24)).await?;
    let item = |(at, Activity { delivered, deferred, failed, reports }): &(Timestamp, Activity)| json!({ "minute": at, "delivered": delivered, "deferred": deferred, "failed": failed, "reports": reports });
    let items: Vec<Value> = minutes.iter().map(item).collect();
    Ok(Json(json!({ "now": now, "items": items })))
}

async fn list(
    State(site): State<Arc<Site>>,
    Extension(view): Extension<View>,
    query: Result<Query<Request>, QueryRejection>,
) -> Answer {
    let Query(request) = query?;
    request.refuse_outcome()?;
    let (repository, limit) = (&site.relay.repository, page_size(request.limit));
    let view = if request.stuck && view == View::Queue { View::Stuck } else { view };
    let selection = request.selection(repository.clock().now())?;
    listing(repository.page(view, &selection, request.cursor()?.as_ref(), limit + 1).await?, limit)
}

async fn history(State(site): State<Arc<Site>>, query: Result<Query<Request>, QueryRejection>) -> Answer {
    let Query(request) = query?;
    if request.destination.is_some() || request.stuck {
        return Err(bad("history takes no destination or stuck"));
    }
    let (repository, limit) = (&site.relay.repository, page_size(request.limit));
    let selection = request.selection(repository.clock().now())?;
    listing(repository.history(&selection, request.cursor()?.as_ref(), limit + 1).await?, limit)
}

/// `page` has one row more than `limit` if there is a next page.
fn listing(mut page: Vec<(Key, ViewRow)>, limit: u32) -> Answer {
    let has_more = page.len() > limit as usize;
    page.truncate(limit as usize);
    let next = page.last().filter(|_| has_more).map(|(key, _)| format!("{}.{}", key.id, key.ordinal));
    Ok(Json(json!({ "items": page.iter().map(|(_, row)| row).collect::<Vec<_>>(), "next": next })))
}

async fn show(State(site): State<Arc<Site>>, Path(id): Path<String>) -> Answer {
    Ok(Json(json!(site.admin().story(&queue_id(&id)).await?)))
}

async fn raw(State(site): State<Arc<Site>>, Path(id): Path<String>) -> Result<Response, Refusal> {
    let (header, content) = site.admin().open_message(&queue_id(&id)).await?;
    let rest = stream::try_unfold(content, async |mut content: Content| {
        Ok::<_, repository::Error>(content.next().await?.map(|lines| (lines, content)))
    });
    let pieces = stream::iter([Ok(header)]).chain(rest);
    // As a download, so that a browser never renders a stranger's bytes on our origin.
    let headers = [(header::CONTENT_TYPE, "message/rfc822"), (header::CONTENT_DISPOSITION, "attachment")];
    Ok((headers, Body::from_stream(pieces)).into_response())
}

async fn change(
    State(site): State<Arc<Site>>,
    Extension(view): Extension<View>,
    Path(verb): Path<String>,
    body: Result<Json<Request>, JsonRejection>,
) -> Answer {
    let Json(request) = body?;
    let (store, command) = match (view, verb.as_str()) {
        (View::Dead, "replay") => (Store::DeadLetters, Command::Replay),
        (View::Dead, "delete") => (Store::DeadLetters, Command::Delete),
        (View::Queue, "retry") => (Store::Queue, Command::Retry),
        (View::Queue, "hold") => (Store::Queue, Command::Hold),
        (View::Queue, "release") => (Store::Queue, Command::Release),
        (View::Queue, "delete") => (Store::Queue, Command::Delete),
        (View::Queue, "fail") => (Store::Queue, Command::Fail),
        _ => return Err(Refusal(StatusCode::NOT_FOUND, "no such change".into())),
    };
    request.refuse_outcome()?;
    let selection = request.selection(site.relay.repository.clock().now())?;
    if request.limit.is_some() || request.after.is_some() || (request.processor.is_some() && command != Command::Replay)
    {
        return Err(bad("a change takes no limit or after, and only replay takes a processor"));
    }
    if selection == Selection::default() && !request.all {
        return Err(bad("say which mail: give ids, a filter, or \"all\": true"));
    }
    let order = Order { store, command, processor: request.processor, is_dry_run: request.dry_run };
    // A client that hangs up must not leave a batch stored but unlogged.
    let admin = site.admin();
    let changing = tokio::spawn(async move { admin.change(&order, &selection, |_| ()).await });
    let touched = changing.await.map_err(|error| Refusal(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))??;
    Ok(Json(json!(touched)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Paging {
    limit: Option<u32>,
    after: Option<String>,
}

async fn destinations(State(site): State<Arc<Site>>, query: Result<Query<Paging>, QueryRejection>) -> Answer {
    let Query(request) = query?;
    let start: usize = request.after.as_deref().map_or(Ok(0), str::parse).map_err(|_| bad_cursor())?;
    let (items, total) = site.admin().destination_page(start, page_size(request.limit) as usize).await?;
    let next = Some(start.saturating_add(items.len())).filter(|end| *end < total).map(|end| end.to_string());
    Ok(Json(json!({ "items": items, "next": next })))
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct DestinationRequest {
    destination: Option<String>,
    processor: Option<String>,
    all: bool,
    dry_run: bool,
}

async fn change_destinations(
    State(site): State<Arc<Site>>,
    Path(verb): Path<String>,
    body: Result<Json<DestinationRequest>, JsonRejection>,
) -> Answer {
    let Json(DestinationRequest { destination, processor, all, dry_run }) = body?;
    let change = match verb.as_str() {
        "pause" => DestinationChange::Pause,
        "resume" => DestinationChange::Resume,
        "retry" => DestinationChange::Retry,
        _ => return Err(Refusal(StatusCode::NOT_FOUND, "no such change".into())),
    };
    let name = destination.or_else(|| (all || processor.is_some()).then(|| "*".into()));
    let name = name.ok_or_else(|| bad("say which: give a destination, a processor, or \"all\": true"))?;
    let changed = site.admin().change_destinations(change, &[name], processor.as_deref(), dry_run).await?;
    Ok(Json(json!({ "changed": changed.len() })))
}

fn bad(problem: impl Into<String>) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, problem.into())
}

fn bad_cursor() -> Refusal {
    bad("after must be the `next` of an earlier page")
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

impl From<admin::Error> for Refusal {
    fn from(error: admin::Error) -> Self {
        let status = match error {
            admin::Error::Usage(_) => StatusCode::BAD_REQUEST,
            admin::Error::NotFound(_) => StatusCode::NOT_FOUND,
            admin::Error::Repository(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}

impl From<repository::Error> for Refusal {
    fn from(error: repository::Error) -> Self {
        admin::Error::from(error).into()
    }
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}

impl From<JsonRejection> for Refusal {
    fn from(rejection: JsonRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}
