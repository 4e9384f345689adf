//! A limit on how fast a processor sends.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::delay_time::parse_duration;
use crate::format::{counted, exact};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RateUnit {
    Messages,
    Recipients,
}

/// At most `limit` in any period of length `window`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub limit: u32,
    pub unit: RateUnit,
    pub window: Duration,
}

impl Rate {
    /// How long mail waits behind this much other mail, once the rates next allow a send. A backlog
    /// leaves in bursts of `limit`, a window apart.
    pub fn wait_behind(rates: &[Self], messages: u64, recipients: u64) -> Duration {
        let wait = |rate: &Self| {
            let ahead = if rate.unit == RateUnit::Messages { messages } else { recipients };
            rate.window.saturating_mul(u32::try_from(ahead / u64::from(rate.limit.max(1))).unwrap_or(u32::MAX))
        };
        rates.iter().map(wait).max().unwrap_or_default()
    }
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write it like \"30/minute\", \"10000 recipients/day\" or \"100/5 minutes\"";
        let (amount, period) = text.split_once('/').ok_or(FORM)?;
        let amount = amount.trim().to_lowercase();
        let (limit, noun) = amount.split_at(amount.find(|c: char| !c.is_ascii_digit()).unwrap_or(amount.len()));
        let unit = match noun.trim() {
            "" | "message" | "messages" => RateUnit::Messages,
            "recipient" | "recipients" => RateUnit::Recipients,
            _ => return Err(FORM),
        };
        let one = if period.trim().starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
        match (limit.parse(), parse_duration(&format!("{one}{period}"))) {
            (Ok(limit @ 1..), Ok(window)) if !window.is_zero() => Ok(Self { limit, unit, window }),
            _ => Err(FORM),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.unit == RateUnit::Messages { "message" } else { "recipient" };
        let window = exact(self.window);
        let named = [("1s", "second"), ("1m", "minute"), ("1h", "hour"), ("1d", "day")];
        let window = named.iter().find(|(short, _)| *short == window).map_or(window.as_str(), |(_, name)| name);
        write!(f, "{} per {window}", counted(self.limit.into(), noun))
    }
}
