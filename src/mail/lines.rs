//! Makes every line one that any server accepts: ended by CRLF, and at most 998 bytes long.

use super::header;

/// RFC 5321 §4.5.3.1.6.
const MAX_LINE: usize = 998;
/// How much is read before deciding whether CR alone is how a message ends its lines.
const LOOKAHEAD: usize = 2048;
/// Up to this many CRs before an LF make one line end. Text that was converted twice has CR CR LF.
const MAX_CRS_BEFORE_LF: usize = 4;

/// A streaming filter. Well-formed text passes through unchanged.
#[derive(Debug, Default)]
pub struct LineMender {
    /// Finished lines, then the line in progress.
    output: Vec<u8>,
    line_start: usize,
    place: Section,
    /// CRs that are held back until it is known whether an LF follows.
    pending_crs: usize,
}

/// What a CR with no LF behind it means.
#[derive(Debug)]
enum Section {
    /// Not known yet. Holds the text so far.
    Start(Vec<u8>),
    /// The CR is a stray, which must not end the header.
    Header { is_first_line: bool },
    /// The CR ends a line.
    Text,
}

impl Default for Section {
    fn default() -> Self {
        Self::Start(Vec::new())
    }
}

/// Mends the lines of fields that we have written or changed.
pub fn mend(text: &[u8]) -> Vec<u8> {
    let mut mender = LineMender { place: Section::Text, ..LineMender::default() };
    mender.push(text);
    mender.finish()
}

/// Whether a CR ends the first line, and no header goes on behind the first LF.
fn is_cr_only(start: &[u8]) -> bool {
    let (first, rest) = start.split_at(memchr::memchr(b'\n', start).map_or(start.len(), |at| at + 1));
    let is_blank = rest.trim_ascii().is_empty();
    let header_goes_on = !is_blank && (rest[0].is_ascii_whitespace() || header::length(rest) > 0);
    first.trim_ascii_end().contains(&b'\r') && !header_goes_on
}

impl LineMender {
    pub fn push(&mut self, mut input: &[u8]) {
        self.output.reserve(input.len());
        if let Section::Start(start) = &mut self.place {
            let (head, rest) = input.split_at(input.len().min(LOOKAHEAD - start.len()));
            start.extend_from_slice(head);
            if start.len() < LOOKAHEAD {
                return;
            }
            self.leave_start();
            input = rest;
        }
        while let Some(&first) = input.first() {
            let length = memchr::memchr2(b'\r', b'\n', input).unwrap_or(input.len()).max(1);
            match first {
                b'\n' => {
                    self.pending_crs = 0;
                    self.end_line();
                }
                b'\r' if self.pending_crs == MAX_CRS_BEFORE_LF => self.bare_cr(),
                b'\r' => self.pending_crs += 1,
                _ => {
                    self.settle_crs();
                    self.extend_line(&input[..length]);
                }
            }
            input = &input[length..];
        }
    }

    fn leave_start(&mut self) {
        let Section::Start(start) = &mut self.place else { return };
        let start = std::mem::take(start);
        self.place = if is_cr_only(&start) { Section::Text } else { Section::Header { is_first_line: true } };
        self.push(&start);
    }

    fn settle_crs(&mut self) {
        for _ in 0..std::mem::take(&mut self.pending_crs) {
            self.bare_cr();
        }
    }

    fn bare_cr(&mut self) {
        match self.place {
            Section::Header { .. } if self.output.len() == self.line_start => {}
            Section::Header { .. } if self.is_in_field() => self.extend_line(b" "),
            _ => self.end_line(),
        }
    }

    fn is_in_field(&self) -> bool {
        let line = &self.output[self.line_start..];
        match self.place {
            // The first line may begin with a byte-order mark, or be an mbox `From ` line.
            Section::Header { is_first_line: true } if line.starts_with(b"From ") || line.contains(&b':') => true,
            Section::Header { .. } => matches!(line.first(), Some(b' ' | b'\t')) || header::length(line) > 0,
            Section::Start(_) | Section::Text => false,
        }
    }

    /// The finished lines, which `take` would give.
    pub fn ready(&self) -> &[u8] {
        &self.output[..self.line_start]
    }

    pub fn take(&mut self) -> Vec<u8> {
        let unfinished = self.output.split_off(self.line_start);
        self.line_start = 0;
        std::mem::replace(&mut self.output, unfinished)
    }

    /// Ends the last line if the text did not, and gives all that is left.
    pub fn finish(&mut self) -> Vec<u8> {
        self.leave_start();
        self.settle_crs();
        if self.output.len() > self.line_start {
            self.end_line();
        }
        self.take()
    }

    fn extend_line(&mut self, mut text: &[u8]) {
        loop {
            let room = MAX_LINE + 1 - (self.output.len() - self.line_start);
            let Some((fits, rest)) = text.split_at_checked(room) else {
                return self.output.extend_from_slice(text);
            };
            self.output.extend_from_slice(fits);
            self.fold();
            text = rest;
        }
    }

    /// Breaks a line that is one byte too long. The new line begins with a space, so that it
    /// continues a header and can be neither a MIME boundary nor a dot.
    fn fold(&mut self) {
        let line = &self.output[self.line_start..];
        let late = |at: &usize| *at > MAX_LINE / 2;
        let (at, insert): (usize, &[u8]) = match memchr::memrchr2(b' ', b'\t', line).filter(late) {
            Some(space) => (space, b"\r\n"),
            None => {
                let starts_character = |at: &usize| line[*at] & 0xc0 != 0x80;
                ((MAX_LINE - 3..=MAX_LINE).rfind(starts_character).unwrap_or(MAX_LINE), b"\r\n ")
            }
        };
        let at = self.line_start + at;
        self.output.splice(at..at, insert.iter().copied());
        self.line_start = at + 2;
    }

    fn end_line(&mut self) {
        self.place = if self.is_in_field() { Section::Header { is_first_line: false } } else { Section::Text };
        self.output.extend_from_slice(b"\r\n");
        self.line_start = self.output.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mended(text: &str) -> String {
        let mut mender = LineMender::default();
        mender.push(text.as_bytes());
        String::from_utf8(mender.finish()).unwrap()
    }

    #[test]
    fn every_kind_of_line_end_becomes_crlf() {
        assert_eq!(mended("a\nb\rc\r\n\r\nd\r\r\n\ne"), "a\r\nb\r\nc\r\n\r\nd\r\n\r\ne\r\n");
    }

    #[test]
    fn only_lines_past_the_limit_are_folded() {
        let longest = "x".repeat(998);
        assert_eq!(mended(&longest), format!("{longest}\r\n"));
        assert_eq!(mended(&format!("{longest}y")), format!("{longest}\r\n y\r\n"));
    }

    #[test]
    fn folding_prefers_a_space_and_keeps_characters_whole() {
        let words = "word ".repeat(500);
        assert_eq!(mended(&words).replace("\r\n", ""), words);
        let euros = "€".repeat(1000);
        assert_eq!(mended(&euros).replace("\r\n ", "").trim_end(), euros);
    }
}
