//! The API's listings of mail, and its changes to mail.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Site;
use super::answer::{ApiError, ApiResult, bad, bad_cursor, page_size};
use crate::admin::filters::{self, Filters};
use crate::admin::{Order, queue_id};
use crate::clock::Timestamp;
use crate::queue::Command;
use crate::repository::{self, Content, Key, Selection, Store, View, ViewRow};
use crate::retry::delay_time::parse_duration;

/// A listing's query, or a change's body. A misspelt filter must not widen a change.
#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct MailRequest {
    ids: Vec<String>,
    keys: Vec<String>,
    except: Vec<String>,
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
    as_of: Option<String>,
    limit: Option<u32>,
    after: Option<String>,
    detail: bool,
    all: bool,
    dry_run: bool,
    processor: Option<String>,
}

impl MailRequest {
    fn selection(&self, now: Timestamp) -> Result<Selection, ApiError> {
        let as_of = self.as_of.as_deref().map(|text| filters::period("as_of", text, now)).transpose()?;
        let as_of = as_of.map(|(_, end)| end);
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
        let keys: Option<Vec<Key>> = self.keys.iter().map(|text| key(text)).collect();
        let except: Option<Vec<Key>> = self.except.iter().map(|text| key(text)).collect();
        Ok(Selection {
            except: except.ok_or_else(|| bad("each of except must be the `key` of a listed row"))?,
            ids: self.ids.iter().map(|id| queue_id(id)).collect(),
            keys: keys.ok_or_else(|| bad("each of keys must be the `key` of a listed row"))?,
            destination: self.destination.clone(),
            error: self.error.clone().filter(|text| !text.is_empty()),
            outcome: self.outcome.as_deref().map(filters::outcome).transpose()?,
            older_than: self.older_than.as_ref().map(age).transpose()?,
            as_of,
            is_stuck: self.stuck,
            ..filters.selection(as_of.unwrap_or(now))?
        })
    }

    /// Where a listing goes on.
    fn cursor(&self) -> Result<Option<Key>, ApiError> {
        if self.all || self.dry_run || self.processor.is_some() {
            return Err(bad("a listing takes no all, dry_run or processor; `destination` also matches a processor"));
        }
        self.after.as_deref().map(|cursor| key(cursor).ok_or_else(bad_cursor)).transpose()
    }

    fn refuse_outcome(&self) -> Result<(), ApiError> {
        if self.outcome.is_some() { Err(bad("only history takes an outcome")) } else { Ok(()) }
    }
}

fn key(text: &str) -> Option<Key> {
    let (id, ordinal) = text.split_once('.')?;
    Some(Key { id: queue_id(id), ordinal: ordinal.parse().ok()? })
}

pub async fn list(
    State(site): State<Arc<Site>>,
    Extension(view): Extension<View>,
    query: Result<Query<MailRequest>, QueryRejection>,
) -> ApiResult {
    let Query(request) = query?;
    request.refuse_outcome()?;
    let admin = site.admin();
    let limit = page_size(request.limit);
    let cursor = request.cursor()?;
    let view = if view == View::Queue && (request.stuck || request.detail) { View::Explained } else { view };
    let selection = request.selection(admin.repository.clock().now())?;
    let total = if request.detail { Some(admin.total(&[view], &selection).await?) } else { None };
    // Looking for stuck mail where there is none would read the whole queue.
    let is_empty = total.is_some_and(|(total, _)| total == 0);
    let page =
        if is_empty { Vec::new() } else { admin.repository.page(view, &selection, cursor.as_ref(), limit + 1).await? };
    let before = if request.detail { rows_before(&site, &[view], &selection, cursor).await? } else { None };
    Ok(listing(page, limit, total, before))
}

pub async fn history(State(site): State<Arc<Site>>, query: Result<Query<MailRequest>, QueryRejection>) -> ApiResult {
    let Query(request) = query?;
    let views = [View::Finished, View::JustFinished, View::Unfinished];
    if request.destination.is_some() || request.stuck {
        return Err(bad("history takes no destination or stuck"));
    }
    let admin = site.admin();
    let limit = page_size(request.limit);
    let selection = request.selection(admin.repository.clock().now())?;
    let page = admin.repository.history(&selection, request.cursor()?.as_ref(), limit + 1).await?;
    let total = match request.detail {
        true if request.after.is_none() && page.len() <= limit as usize => Some((page.len() as u64, true)),
        true => Some(admin.total(&views, &selection).await?),
        false => None,
    };
    let before = if request.detail { rows_before(&site, &views, &selection, request.cursor()?).await? } else { None };
    Ok(listing(page, limit, total, before))
}

/// How many rows come before the page that follows `cursor`, or `None` if they are too many to count.
async fn rows_before(
    site: &Site,
    views: &[View],
    selection: &Selection,
    cursor: Option<Key>,
) -> Result<Option<u64>, ApiError> {
    if cursor.is_none() {
        return Ok(Some(0));
    }
    let earlier = Selection { up_to: cursor, ..selection.clone() };
    let admin = site.admin();
    let (count, is_whole) = admin.total(views, &earlier).await?;
    Ok(is_whole.then_some(count))
}

/// `page` has one row more than `limit` if there is a next page. With a total, each row gets its key too.
fn listing(mut page: Vec<(Key, ViewRow)>, limit: u32, total: Option<(u64, bool)>, before: Option<u64>) -> Json<Value> {
    let has_more = page.len() > limit as usize;
    page.truncate(limit as usize);
    let item = |(key, row): &(Key, ViewRow)| {
        let mut item = json!(row);
        if total.is_some() {
            item["key"] = key.to_string().into();
        }
        item
    };
    let next = if has_more { page.last().map(|(key, _)| key.to_string()) } else { None };
    let mut answer = json!({ "items": page.iter().map(item).collect::<Vec<_>>(), "next": next });
    if let Some((total, is_whole)) = total {
        answer["total"] = total.into();
        answer["total_is_whole"] = is_whole.into();
        answer["before"] = json!(before);
    }
    Json(answer)
}

pub async fn show(State(site): State<Arc<Site>>, Path(id): Path<String>) -> ApiResult {
    Ok(Json(json!(site.admin().story(&queue_id(&id)).await?)))
}

pub async fn raw(State(site): State<Arc<Site>>, Path(id): Path<String>) -> Result<Response, ApiError> {
    let (header, content) = site.admin().open_message(&queue_id(&id)).await?;
    let rest = stream::try_unfold(content, async |mut content: Content| {
        Ok::<_, repository::Error>(content.next().await?.map(|lines| (lines, content)))
    });
    let pieces = stream::iter([Ok(header)]).chain(rest);
    // As a download, so that a browser never renders a stranger's bytes on our origin.
    let headers = [(header::CONTENT_TYPE, "message/rfc822"), (header::CONTENT_DISPOSITION, "attachment")];
    Ok((headers, Body::from_stream(pieces)).into_response())
}

pub async fn change(
    State(site): State<Arc<Site>>,
    Extension(view): Extension<View>,
    Path(verb): Path<String>,
    body: Result<Json<MailRequest>, JsonRejection>,
) -> ApiResult {
    let Json(request) = body?;
    let (store, command) = match (view, verb.as_str()) {
        (View::Dead, "replay") => (Store::DeadLetters, Command::Replay),
        (View::Dead, "delete") => (Store::DeadLetters, Command::Delete),
        (View::Queue, "retry") => (Store::Queue, Command::Retry),
        (View::Queue, "hold") => (Store::Queue, Command::Hold),
        (View::Queue, "release") => (Store::Queue, Command::Release),
        (View::Queue, "delete") => (Store::Queue, Command::Delete),
        (View::Queue, "fail") => (Store::Queue, Command::Fail),
        _ => return Err(ApiError(StatusCode::NOT_FOUND, "no such change".into())),
    };
    request.refuse_outcome()?;
    let now = site.relay.repository.clock().now();
    let mut selection = request.selection(now)?;
    let has_stray_processor = request.processor.is_some() && command != Command::Replay;
    if request.limit.is_some() || request.after.is_some() || request.detail || has_stray_processor {
        return Err(bad("a change takes no limit, after or detail, and only replay takes a processor"));
    }
    // Neither `as_of` nor `except` says which mail is meant.
    if (Selection { as_of: None, except: Vec::new(), ..selection.clone() }) == Selection::default() && !request.all {
        return Err(bad("say which mail: give ids, a filter, or \"all\": true"));
    }
    let mut order = Order { processor: request.processor, ..Order::new(store, command) };
    if request.dry_run {
        selection.as_of.get_or_insert(now);
        return preview(&site, &order, &selection).await;
    }
    if let Some(as_of) = selection.as_of {
        order.counted = site.previews.counted(&order, as_of);
        if order.counted.is_none() {
            let problem = "nothing was changed, since this relay has no count with that as_of; count again";
            return Err(ApiError(StatusCode::CONFLICT, problem.into()));
        }
    }
    // A client that hangs up must not leave a batch stored but unlogged.
    let admin = site.admin();
    let changing = tokio::spawn(async move { admin.change(&order, &selection, |_| ()).await });
    let touched = changing.await.map_err(|error| ApiError(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))??;
    Ok(Json(json!(touched)))
}

async fn preview(site: &Site, order: &Order, selection: &Selection) -> ApiResult {
    let admin = site.admin();
    // Mail is dated a moment before it is stored. What is dated by `as_of` must be there to be counted.
    tokio::time::sleep(Duration::from_millis(50)).await;
    let _ = admin.repository.ping().await;
    let (touched, counted) = admin.count(order, selection).await?;
    if let Some(as_of) = selection.as_of {
        site.previews.remember(order, as_of, counted);
    }
    let mut answer = json!(touched);
    let senders = admin.repository.main_senders(order.view(), selection).await?;
    answer["as_of"] = selection.as_of.map(Timestamp::iso8601).into();
    answer["senders"] =
        senders.iter().map(|(sender, count)| json!({ "sender": sender, "recipients": count })).collect();
    Ok(Json(answer))
}
