//! The grammar of Apache James's `delayTime`: a list of `[attempts*]delay[unit]`.

use std::ops::Range;
use std::time::Duration;

use nom::bytes::complete::{take_while, take_while1};
use nom::character::complete::{char, digit1};
use nom::combinator::opt;
use nom::sequence::{preceded, terminated};
use nom::{IResult, Offset, Parser};

use crate::format::{exact, nearest};

/// Months and years are Gregorian averages, as in James.
const UNITS: [(u64, &[&str]); 8] = [
    (1, &["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"]),
    (1000, &["s", "sec", "secs", "second", "seconds"]),
    (60_000, &["m", "min", "mins", "minute", "minutes"]),
    (3_600_000, &["h", "hr", "hrs", "hour", "hours"]),
    (86_400_000, &["d", "day", "days"]),
    (604_800_000, &["w", "week", "weeks"]),
    (2_629_746_000, &["month", "months"]),
    (YEAR, &["y", "year", "years"]),
];
/// 365.2425 days, in milliseconds.
const YEAR: u64 = 31_556_952_000;
/// The longest delay, in milliseconds. It is far beyond any real schedule, and well within a `Timestamp`.
const LONGEST: u64 = 1000 * YEAR;

/// `count` retries, each after `delay`. Counts are never expanded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    pub count: u32,
    pub delay: Duration,
}

#[derive(Debug, Default)]
pub struct DelayTime {
    pub runs: Vec<Run>,
    /// Whether any delay was written with a unit.
    has_unit: bool,
    /// Each about one delay.
    warnings: Vec<String>,
}

impl DelayTime {
    pub fn append(&mut self, later: Self) {
        self.runs.extend(later.runs);
        self.has_unit |= later.has_unit;
        self.warnings.extend(later.warnings);
    }

    pub fn warnings(&self) -> Vec<String> {
        let lengths = self.runs.iter().map(|run| run.delay.saturating_mul(run.count));
        let total = lengths.fold(Duration::ZERO, Duration::saturating_add);
        if self.has_unit || total.is_zero() {
            return self.warnings.clone();
        }
        vec![format!(
            "the schedule has no unit, so it means milliseconds, and its delays add up to {}; write the units",
            exact(total)
        )]
    }
}

#[derive(Debug)]
pub struct SyntaxError {
    pub problem: String,
    pub advice: String,
    /// The offending bytes of the text.
    pub span: Range<usize>,
}

struct Item<'a> {
    count: Option<&'a str>,
    amount: &'a str,
    unit: Option<&'a str>,
}

fn is_separator(c: char) -> bool {
    matches!(c, ',' | '\r' | '\n')
}

fn spaces(input: &str) -> IResult<&str, &str> {
    take_while(|c: char| c.is_whitespace() && !is_separator(c))(input)
}

fn item(input: &str) -> IResult<&str, Item<'_>> {
    let count = opt(terminated(digit1, (spaces, char('*'), spaces)));
    let unit = opt(preceded(spaces, take_while1(char::is_alphabetic)));
    (count, digit1, unit).map(|(count, amount, unit)| Item { count, amount, unit }).parse(input)
}

pub fn parse(text: &str) -> Result<DelayTime, SyntaxError> {
    let mut parsed = DelayTime::default();
    for mut rest in text.split(is_separator).map(str::trim) {
        let mut is_first = true;
        while !rest.is_empty() {
            let start = rest.trim_start();
            let (after, item) = item(start).map_err(|_| unexpected(text, start))?;
            let written = &start[..start.offset(after)];
            // Without a comma, only a space and a count make it clear that a new item begins.
            if !is_first && (item.count.is_none() || start.len() == rest.len()) {
                return Err(ambiguous(text, written, &item));
            }
            let run = evaluate(text, &item)?;
            if item.unit.is_none() && run.delay < Duration::from_secs(1) && !run.delay.is_zero() {
                let warning = format!("\"{written}\" has no unit, so it means milliseconds; write the unit");
                parsed.warnings.push(warning);
            }
            parsed.runs.push(run);
            parsed.has_unit |= item.unit.is_some();
            rest = after;
            is_first = false;
        }
    }
    Ok(parsed)
}

/// One delay, such as `5 minutes`. Outside a schedule nothing suggests a unit, so one is needed.
pub fn parse_duration(text: &str) -> Result<Duration, SyntaxError> {
    match item(text.trim()) {
        Ok(("", item)) if item.count.is_none() => match evaluate(text, &item)?.delay {
            delay if item.unit.is_some() || delay.is_zero() => Ok(delay),
            _ => Err(error(
                text,
                item.amount,
                "a duration with no unit",
                format!("write \"{} seconds\", for example", item.amount),
            )),
        },
        _ => Err(error(text, text, "not a duration", "write a whole number and one unit, such as \"90 minutes\"")),
    }
}

fn evaluate(text: &str, item: &Item<'_>) -> Result<Run, SyntaxError> {
    let unit = item.unit.map_or(Ok(1), |word| unit_millis(text, word))?;
    let millis = item.amount.parse::<u64>().ok().and_then(|amount| amount.checked_mul(unit));
    let millis = millis.filter(|millis| *millis <= LONGEST);
    let millis = millis.ok_or_else(|| error(text, item.amount, "too long a delay", "the limit is 1000 years"))?;
    let count = item.count.map_or(Ok(1), |count| {
        count.parse().map_err(|_| error(text, count, "too large a count", "use max_retries = \"unlimited\""))
    })?;
    Ok(Run { count, delay: Duration::from_millis(millis) })
}

fn unit_millis(text: &str, word: &str) -> Result<u64, SyntaxError> {
    let found = UNITS.iter().find(|(_, names)| names.iter().any(|name| name.eq_ignore_ascii_case(word)));
    found.map(|(millis, _)| *millis).ok_or_else(|| {
        let plurals = UNITS.iter().filter_map(|(_, names)| names.last().copied());
        let advice = match nearest(word, plurals) {
            Some(unit) => format!("did you mean \"{unit}\"?"),
            None => "the units are ms, s, m, h, d, w, month and y".into(),
        };
        error(text, word, format!("unknown unit {word:?}"), advice)
    })
}

fn unexpected(text: &str, rest: &str) -> SyntaxError {
    let word = rest.split(char::is_whitespace).next().unwrap_or(rest);
    let advice = if word.starts_with('.') {
        "use a whole number of a smaller unit"
    } else {
        "write items such as \"4*15 minutes\", with commas between them"
    };
    error(text, word, format!("unexpected {word:?}"), advice)
}

fn ambiguous(text: &str, written: &str, item: &Item<'_>) -> SyntaxError {
    if item.count.is_none() && item.unit.is_none() {
        let advice = format!("did you mean `max_retries = {written}`? If it is a delay, put a comma before it");
        error(text, written, format!("a stray number, {written},"), advice)
    } else {
        let advice = "for two retries put a comma before it; for one delay use one unit, as in \"90m\"";
        error(text, written, format!("ambiguous {written:?}"), advice)
    }
}

fn error(text: &str, part: &str, problem: impl Into<String>, advice: impl Into<String>) -> SyntaxError {
    let start = text.offset(part);
    SyntaxError { problem: problem.into(), advice: advice.into(), span: start..start + part.len() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_error_points_at_the_offending_characters() {
        for (text, offending, advice) in [
            ("4*15 minuts, 3*1 hour", "minuts", "\"minutes\""),
            ("1h 30m", "30m", "comma"),
            ("3*1 hour 3*4 hours 10", "10", "max_retries = 10"),
            ("1.5h", ".5h", "whole number"),
        ] {
            let error = parse(text).unwrap_err();
            assert_eq!(&text[error.span], offending);
            assert!(error.advice.contains(advice), "{}", error.advice);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_is_parsed_or_refused_with_a_span(text in "[0-9*,. \n\tmhsdé\u{a0}+-]{0,24}|.*") {
            if let Err(error) = parse(&text) {
                prop_assert!(text.get(error.span).is_some_and(|part| !part.is_empty()));
            }
        }

        #[test]
        fn spacing_case_and_separators_do_not_matter(
            items in prop::collection::vec((any::<u32>(), 0..1000u64, 0..8usize, "[ \t]{0,2}", ",|\r\n| |, ,"), 0..6),
            upper: bool,
        ) {
            let mut text = String::new();
            let mut runs = Vec::new();
            for (count, amount, unit, space, separator) in items {
                let (millis, names) = UNITS[unit];
                let name = names[amount as usize % names.len()];
                text += &format!("{space}{count}{space}*{space}{amount}{space}{name}{separator}");
                runs.push(Run { count, delay: Duration::from_millis(amount * millis) });
            }
            let text = if upper { text.to_uppercase() } else { text };
            prop_assert_eq!(parse(&text).unwrap().runs, runs);
        }
    }
}
