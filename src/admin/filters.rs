//! The filters that an operator types, on the command line or over HTTP.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::Ipv4Net;
use jiff::civil;
use jiff::tz::TimeZone;

use super::{Error, Result};
use crate::clock::Timestamp;
use crate::queue::HistoryOutcome;
use crate::repository::Selection;
use crate::retry::delay_time::parse_duration;

/// Each word and letter adds to the query.
const MAX_SEARCH: usize = 500;

/// What `queue`, `dead` and `history` have in common.
#[derive(Clone, Default, clap::Args)]
pub struct Filters {
    /// The envelope's sender, or its domain; takes *
    #[arg(long, value_name = "ADDRESS")]
    pub sender: Option<String>,
    /// The recipient, or its domain; takes *
    #[arg(long, value_name = "ADDRESS")]
    pub recipient: Option<String>,
    /// Words that are all in the subject, in any order
    #[arg(long, value_name = "WORDS")]
    pub subject: Option<String>,
    /// The Message-ID; takes *
    #[arg(long, value_name = "ID")]
    pub message_id: Option<String>,
    /// The name that the client logged in with; takes *
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// The client's address, or an IPv4 network; takes *
    #[arg(long, value_name = "ADDRESS")]
    pub client: Option<String>,
    /// Received from then on: a date or a time in UTC, or an age such as "2 hours"
    #[arg(long, value_name = "WHEN")]
    pub since: Option<String>,
    /// Received up to then. A date includes its whole day
    #[arg(long, value_name = "WHEN")]
    pub until: Option<String>,
    /// Words that are each in the id, an address, the subject, the Message-ID or an error
    #[arg(long, value_name = "WORDS")]
    pub search: Option<String>,
}

impl Filters {
    pub fn selection(&self, now: Timestamp) -> Result<Selection> {
        let texts = [&self.sender, &self.recipient, &self.subject, &self.message_id, &self.user, &self.search];
        if texts.into_iter().flatten().any(|text| text.chars().count() > MAX_SEARCH) {
            return Err(Error::Usage(format!("a filter may have at most {MAX_SEARCH} characters")));
        }
        // Blank words would match everything, and so let a change pass for a narrow one.
        let words = |text: &Option<String>| text.clone().filter(|text| !text.trim().is_empty());
        Ok(Selection {
            sender: self.sender.clone(),
            recipient: self.recipient.clone(),
            subject: words(&self.subject),
            message_id: self.message_id.clone(),
            user: self.user.clone(),
            clients: self.client.as_deref().map_or(Ok(Vec::new()), client_patterns)?,
            since: self.since.as_deref().map(|text| period("since", text, now)).transpose()?.map(|(start, _)| start),
            until: self.until.as_deref().map(|text| period("until", text, now)).transpose()?.map(|(_, end)| end),
            search: words(&self.search),
            ..Selection::default()
        })
    }
}

pub fn outcome(word: &str) -> Result<HistoryOutcome> {
    let words = HistoryOutcome::ALL.map(HistoryOutcome::as_str).join(", ");
    HistoryOutcome::named(&word.trim().to_lowercase())
        .ok_or_else(|| Error::Usage(format!("the outcome must be one of: {words}")))
}

/// The first and the last moment that `text` names. `name` is the filter's.
pub fn period(name: &str, text: &str, now: Timestamp) -> Result<(Timestamp, Timestamp)> {
    let text = text.trim().trim_end_matches(" UTC");
    if let Ok(age) = parse_duration(text.trim_end_matches(" ago")) {
        return Ok((now - age, now - age));
    }
    let today = now.to_string();
    let on_date = |date_time: &str| {
        Some(date_time.parse::<civil::DateTime>().ok()?.to_zoned_datetime(TimeZone::UTC).ok()?.timestamp())
    };
    let start = text.parse::<jiff::Timestamp>().ok().or_else(|| on_date(text));
    let start = start.or_else(|| if text.contains(':') { on_date(&format!("{} {text}", &today[..10])) } else { None });
    let start = start.map(|start| Timestamp::from_millis(start.as_millisecond())).ok_or_else(|| {
        Error::Usage(format!("{name}: write a date such as 2026-12-24, a time such as \"2026-12-24 09:30\", or an age such as \"2 hours\""))
    })?;
    let length = match text {
        _ if text.contains('.') => Duration::from_millis(1),
        _ if text.contains(':') => Duration::from_secs(1),
        _ => Duration::from_hours(24),
    };
    Ok((start, start + length - Duration::from_millis(1)))
}

/// Addresses are stored as text, so a network becomes the patterns of its whole bytes.
fn client_patterns(text: &str) -> Result<Vec<String>> {
    let text = text.trim().trim_matches(['[', ']']);
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok(vec![address.to_canonical().to_string()]);
    }
    if text.contains('*') {
        return Ok(vec![text.into()]);
    }
    let usage =
        || Error::Usage("client: write an address, an IPv4 network such as 10.0.0.0/8, or a pattern with *".into());
    let network: Ipv4Net = text.parse().map_err(|_| usage())?;
    let bytes = network.prefix_len().div_ceil(8);
    let pattern = |part: Ipv4Net| {
        let known = part.network().octets().into_iter().take(bytes.into()).map(|byte| byte.to_string());
        known.chain((bytes < 4).then(|| "*".into())).collect::<Vec<_>>().join(".")
    };
    Ok(network.trunc().subnets(bytes * 8).map_err(|_| usage())?.map(pattern).collect())
}
