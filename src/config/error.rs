//! A mistake in the configuration: where it is, what it is, and what to do.

use std::fmt;
use std::ops::Range;

use unicode_width::UnicodeWidthStr;

use crate::format::printable;
use crate::retry::delay_time::SyntaxError;

/// A config error has a type of its own because it makes the program exit with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub fn new(message: impl fmt::Display) -> Self {
        Self(message.to_string())
    }

    /// Shows `line` with `span` underlined.
    pub fn pointing(headline: &str, line: &str, span: Range<usize>, advice: &str) -> Self {
        let part = |range: Range<usize>| printable(line.get(range).unwrap_or_default(), 500);
        let indent = " ".repeat(part(0..span.start).width());
        let carets = "^".repeat(part(span.start..span.end.min(line.len())).width().max(1));
        Self(format!("{headline}\n  {}\n  {indent}{carets} {advice}", printable(line, 1000)))
    }

    /// For a schedule that was given on the command line.
    pub fn in_argument(name: &str, text: &str, error: SyntaxError) -> Self {
        Self::pointing(&format!("{} in {name}", error.problem), text, error.span, &error.advice)
    }
}
