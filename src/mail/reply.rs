//! A server's reply.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub code: u16,
    /// The text of each line, printable and without the code.
    pub lines: Vec<String>,
}

impl Reply {
    pub fn is_success(&self) -> bool {
        self.code / 100 == 2
    }

    /// The enhanced status code (RFC 3463), if the server gave one.
    pub fn status(&self) -> Option<&str> {
        self.lines.first()?.split(' ').next().filter(|word| is_status(word))
    }
}

/// One line, with the status that servers repeat on every line given once.
impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.code)?;
        let status = self.status().unwrap_or_default();
        let mut room: usize = 900;
        for (index, line) in self.lines.iter().enumerate() {
            let text = if index == 0 { line } else { line.strip_prefix(status).unwrap_or(line) }.trim();
            let text = &text[..text.floor_char_boundary(room)];
            if !text.is_empty() {
                write!(f, " {text}")?;
            }
            room = room.saturating_sub(text.len() + 1);
        }
        Ok(())
    }
}

/// The enhanced status at the start of a stored error, with or without a reply code before it.
pub fn status_in(error: &str) -> Option<&str> {
    error.split(' ').take(2).find(|word| is_status(word))
}

fn is_status(word: &str) -> bool {
    let is_number = |part: &str| (1..=3).contains(&part.len()) && part.bytes().all(|b| b.is_ascii_digit());
    let parts: Vec<&str> = word.splitn(4, '.').collect();
    matches!(parts[..], ["2" | "4" | "5", subject, detail] if is_number(subject) && is_number(detail))
}
