//! The operator's questions, answered from the same definitions as the public views.

use serde::ser::SerializeMap;

use super::Repository;
use super::error::Result;
use super::rows::{self, Key};
use super::selection::{Query, Selection, View};
use super::sql::{Fields, Sql, Value, borrowed, params};
use crate::clock::Timestamp;
use crate::mail::QueueId;
use crate::queue::WaitCause;
use crate::retry::{Destination, Fault, Suspicion, Symptom};

/// Those of `stuck_mail`. `queue` lacks the last two.
const STUCK: &[&str] = &[
    "id",
    "sender",
    "recipient",
    "subject",
    "message_id",
    "size",
    "processor",
    "destination",
    "state",
    "attempts",
    "received_at",
    "next_attempt_at",
    "gives_up_at",
    "original_error",
    "last_error",
    "age_seconds",
    "reason",
];
const DEAD: &[&str] = &[
    "id",
    "sender",
    "recipient",
    "subject",
    "message_id",
    "processor",
    "source_processor",
    "cause",
    "attempts",
    "received_at",
    "failed_at",
    "original_error",
    "last_error",
];
const DESTINATIONS: &[&str] = &[
    "processor",
    "destination",
    "state",
    "queued",
    "fault",
    "failures",
    "failing_since",
    "next_probe_at",
    "last_error",
];
const ATTEMPTS: &[&str] = &["id", "sender", "recipient", "attempted_at", "processor", "remote", "outcome", "reply"];

#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
pub enum Cell {
    Null,
    Number(i64),
    Text(String),
    Time(Timestamp),
}

/// A row of a view. It serialises as an object with the view's columns.
#[derive(Clone, Debug)]
pub struct ViewRow {
    columns: &'static [&'static str],
    cells: Vec<Cell>,
}

/// Stuck mail that has a destination and a cause in common.
#[derive(Debug)]
pub struct StuckGroup {
    pub destination: Destination,
    /// The destination as operators see it.
    pub label: String,
    pub cause: WaitCause,
    /// The reason of one of them.
    pub example: String,
    /// These four are the destination's, if it is failing.
    pub suspicion: Option<std::sync::Arc<Suspicion>>,
    pub symptom: Option<Symptom>,
    pub failing_since: Option<Timestamp>,
    pub last_error: Option<String>,
    pub messages: u64,
    pub next_attempt_at: Option<Timestamp>,
    pub gives_up_at: Option<Timestamp>,
}

impl ViewRow {
    fn read(columns: &'static [&'static str], fields: &Fields<'_>) -> Self {
        let cell = |(column, value): (&&str, &Value<'_>)| match *value {
            Value::Int(millis) if column.ends_with("_at") || column.ends_with("_since") => {
                Cell::Time(Timestamp::from_millis(millis))
            }
            Value::Int(number) => Cell::Number(number),
            Value::Text(text) => Cell::Text(text.to_owned()),
            Value::Null | Value::Bytes(_) => Cell::Null,
        };
        Self { columns, cells: columns.iter().zip(fields.rest()).map(cell).collect() }
    }

    pub fn get(&self, column: &str) -> &Cell {
        self.columns.iter().zip(&self.cells).find(|(name, _)| **name == column).map_or(&Cell::Null, |(_, cell)| cell)
    }

    pub fn text(&self, column: &str) -> &str {
        if let Cell::Text(text) = self.get(column) { text } else { "" }
    }

    pub fn time(&self, column: &str) -> Option<Timestamp> {
        if let Cell::Time(time) = self.get(column) { Some(*time) } else { None }
    }
}

impl serde::Serialize for ViewRow {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.cells.len()))?;
        self.columns.iter().zip(&self.cells).try_for_each(|(column, cell)| map.serialize_entry(column, cell))?;
        map.end()
    }
}

impl Repository {
    /// Up to `limit` rows after `after`, oldest first.
    pub async fn page(
        &self,
        view: View,
        selection: &Selection,
        after: Option<&Key>,
        limit: u32,
    ) -> Result<Vec<(Key, ViewRow)>> {
        let columns = match view {
            View::Queue => &STUCK[..STUCK.len() - 2],
            View::Stuck => STUCK,
            View::Dead => DEAD,
        };
        let (selection, after, now) = (selection.clone(), after.cloned(), self.clock.now());
        self.search(move |sql| {
            let mut query = Query::new(sql, view, &selection, now)?;
            if let Some(key) = &after {
                let (id, ordinal) = (query.bind(&key.id), query.bind(&key.ordinal));
                query.require(&format!("id >= {id} AND (id > {id} OR ordinal > {ordinal})"));
            }
            let (limit, names) = (query.bind(&limit), columns.join(", "));
            let text = format!("SELECT id, ordinal, {names} {} ORDER BY id, ordinal LIMIT {limit}", query.text);
            sql.all(&text, &borrowed(&query.params), |row| Ok((rows::key(row)?, ViewRow::read(columns, row))))
        })
        .await
    }

    pub async fn count(&self, view: View, selection: &Selection) -> Result<u64> {
        let (selection, now) = (selection.clone(), self.clock.now());
        self.search(move |sql| {
            let whole = |table: &str| Query { text: format!("FROM {table}"), params: Vec::new() };
            let query = match view {
                View::Queue if selection == Selection::default() => whole("spool_recipient"),
                View::Dead if selection == Selection::default() => whole("spool_dead"),
                _ => Query::new(sql, view, &selection, now)?,
            };
            Ok(sql.value(&format!("SELECT count(*) {}", query.text), &borrowed(&query.params))?.unwrap_or(0))
        })
        .await
    }

    pub async fn attempts(&self, id: &QueueId) -> Result<Vec<ViewRow>> {
        let query = format!(
            "SELECT {} FROM spool_attempt WHERE id = ?1 ORDER BY attempted_at, seq, ordinal",
            ATTEMPTS.join(", ")
        );
        let id = id.clone();
        self.search(move |sql| sql.all(&query, params![id], |row| Ok(ViewRow::read(ATTEMPTS, row)))).await
    }

    /// Those in trouble first, then the fullest.
    pub async fn destinations(&self) -> Result<Vec<(Destination, ViewRow)>> {
        let query = format!(
            "SELECT processor, domain, {} FROM spool_destination_rows ORDER BY state, queued DESC, 1, 2",
            DESTINATIONS.join(", ")
        );
        self.search(move |sql| {
            sql.all(&query, &[], |row| Ok((rows::destination(row)?, ViewRow::read(DESTINATIONS, row))))
        })
        .await
    }

    /// The largest groups first.
    pub async fn stuck_groups(&self, limit: u32) -> Result<Vec<StuckGroup>> {
        let query =
            "SELECT g.processor, g.domain, label, cause, example, suspicion, symptom, failing_since, last_error,
                         messages, next_attempt_at, gives_up_at
                     FROM (SELECT processor, domain, destination AS label, cause, min(reason) AS example,
                               count(DISTINCT id) AS messages, min(next_attempt_at) AS next_attempt_at,
                               min(gives_up_at) AS gives_up_at
                           FROM spool_queue_rows WHERE cause IS NOT NULL GROUP BY 1, 2, 3, 4) AS g
                     LEFT JOIN spool_destination d ON d.processor = g.processor AND d.domain = g.domain
                     ORDER BY messages DESC, 1, 2, 4 LIMIT ?1";
        let read = |row: &mut Fields<'_>| {
            Ok(StuckGroup {
                destination: rows::destination(row)?,
                label: row.get()?,
                cause: row.get()?,
                example: row.get()?,
                suspicion: super::destinations::from_json(row.get()?),
                symptom: row.get()?,
                failing_since: row.get()?,
                last_error: row.get()?,
                messages: row.get()?,
                next_attempt_at: row.get()?,
                gives_up_at: row.get()?,
            })
        };
        self.search(move |sql| sql.all(query, params![limit], read)).await
    }

    /// When the oldest queued message was received.
    pub async fn oldest(&self) -> Result<Option<Timestamp>> {
        self.search(|sql| {
            sql.value("SELECT received_at FROM spool_message WHERE id = (SELECT min(id) FROM spool_recipient)", &[])
        })
        .await
    }

    /// How many destinations have each fault; under `None`, how many the operator has paused.
    pub async fn troubles(&self) -> Result<Vec<(Option<Fault>, u64)>> {
        let query = "SELECT fault, count(*) FROM spool_destination WHERE fault IS NOT NULL GROUP BY fault
                     UNION ALL SELECT NULL, count(*) FROM spool_destination WHERE paused = 1";
        self.search(move |sql: &mut dyn Sql| sql.all(query, &[], |row| Ok((row.get()?, row.get()?)))).await
    }
}
