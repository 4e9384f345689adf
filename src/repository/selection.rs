//! Which mail the operator means, as SQL.

use std::time::Duration;

use wildmatch::WildMatch;

use super::destinations::{self, ProcessorFacts};
use super::error::Result;
use super::sql::{Owned, Sql, ToValue};
use crate::clock::Timestamp;
use crate::mail::QueueId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum View {
    Queue,
    Stuck,
    Dead,
}

/// Every part that is given must hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub ids: Vec<QueueId>,
    /// These three take `*`.
    pub sender: Option<String>,
    pub recipient: Option<String>,
    pub destination: Option<String>,
    pub error: Option<String>,
    /// Text in the id, an address, the subject or an error.
    pub search: Option<String>,
    pub older_than: Option<Duration>,
    /// Only what `stuck_mail` shows. Every dead letter counts as stuck.
    pub is_stuck: bool,
}

/// A name that the operator gave for destinations. It takes `*`.
pub struct DestinationPattern(WildMatch);

impl DestinationPattern {
    pub fn new(name: &str) -> Self {
        Self(WildMatch::new_case_insensitive(name.trim()))
    }

    /// A processor answers to its name, its list of gateways, and each gateway with or without its port.
    pub fn matches_processor(&self, facts: &ProcessorFacts) -> bool {
        let list = facts.gateway.as_deref();
        let gateways = list.into_iter().flat_map(|list| list.split(", "));
        let hosts = gateways.clone().filter_map(|gateway| Some(gateway.rsplit_once(':')?.0));
        gateways.chain(hosts).chain(list).chain([&*facts.name]).any(|name| self.0.matches(name))
    }

    pub fn matches_domain(&self, domain: &str) -> bool {
        !domain.is_empty() && self.0.matches(domain)
    }
}

/// `FROM` and `WHERE`. The operator's text only ever enters as a parameter.
pub struct Query {
    pub text: String,
    pub params: Vec<Owned>,
}

impl Query {
    pub fn new(sql: &mut dyn Sql, view: View, selection: &Selection, now: Timestamp) -> Result<Self> {
        const QUEUE_ERRORS: &[&str] = &["reason", "original_error", "last_error"];
        let (text, errors, processor) = match view {
            View::Queue if !selection.is_stuck => ("FROM spool_queue_rows WHERE true", QUEUE_ERRORS, "processor"),
            View::Queue | View::Stuck => ("FROM spool_queue_rows WHERE cause IS NOT NULL", QUEUE_ERRORS, "processor"),
            View::Dead => ("FROM spool_dead_rows WHERE true", &QUEUE_ERRORS[1..], "source_processor"),
        };
        let mut query = Self { text: text.into(), params: Vec::new() };
        if !selection.ids.is_empty() {
            let ids: Vec<String> = selection.ids.iter().map(|id| query.bind(id)).collect();
            query.require(&format!("id IN ({})", ids.join(", ")));
        }
        if let Some(age) = selection.older_than {
            let before = query.bind(&(now - age));
            query.require(&format!("received_at <= {before}"));
        }
        for (column, pattern) in [("sender", &selection.sender), ("recipient", &selection.recipient)] {
            if let Some(pattern) = pattern {
                let test = query.like(&[column], &whole(pattern));
                query.require(&test);
            }
        }
        if let Some(name) = &selection.destination {
            let pattern = DestinationPattern::new(name);
            let mut tests = vec![query.like(&["domain", processor], &whole(name))];
            for facts in destinations::processors(sql)?.iter().filter(|facts| pattern.matches_processor(facts)) {
                tests.push(format!("{processor} = {}", query.bind(&facts.name)));
            }
            query.require(&tests.join(" OR "));
        }
        if let Some(text) = &selection.error {
            let test = query.like(errors, &part(text));
            query.require(&test);
        }
        if let Some(text) = &selection.search {
            let test =
                query.like(&[&["id", "sender", "recipient", "subject", "message_id"], errors].concat(), &part(text));
            query.require(&test);
        }
        Ok(query)
    }

    pub fn require(&mut self, condition: &str) {
        self.text += &format!(" AND ({condition})");
    }

    /// The test for `pattern` in any of the columns.
    fn like(&mut self, columns: &[&str], pattern: &str) -> String {
        let pattern = self.bind(&pattern);
        let test = |column: &&str| format!("lower({column}) LIKE lower({pattern}) ESCAPE '\\'");
        columns.iter().map(test).collect::<Vec<_>>().join(" OR ")
    }

    pub fn bind(&mut self, value: &impl ToValue) -> String {
        self.params.push(value.to_value().into());
        format!("?{}", self.params.len())
    }
}

fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('%', "\\%").replace('_', "\\_").replace('\0', "")
}

fn whole(pattern: &str) -> String {
    escaped(pattern.trim().trim_matches(['<', '>'])).replace('*', "%")
}

fn part(text: &str) -> String {
    format!("%{}%", escaped(text))
}
