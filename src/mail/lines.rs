//! Makes every line one that any server accepts: ended by CRLF, and at most 998 bytes long.

/// RFC 5321 §4.5.3.1.6.
const MAX_LINE: usize = 998;

/// A streaming filter. Well-formed text passes through unchanged.
#[derive(Debug, Default)]
pub struct LineMender {
    /// Finished lines, then the line in progress.
    output: Vec<u8>,
    line_start: usize,
    /// A CR has already ended the line, so an LF that follows belongs to it.
    after_cr: bool,
}

impl LineMender {
    pub fn push(&mut self, mut input: &[u8]) {
        self.output.reserve(input.len());
        while let Some(&first) = input.first() {
            if self.after_cr {
                // CR CR LF, the mark of text converted twice, is one line end.
                self.after_cr = first == b'\r';
                if matches!(first, b'\r' | b'\n') {
                    input = &input[1..];
                    continue;
                }
            }
            let Some(end) = memchr::memchr2(b'\r', b'\n', input) else {
                return self.extend_line(input);
            };
            self.extend_line(&input[..end]);
            self.end_line();
            self.after_cr = input[end] == b'\r';
            input = &input[end + 1..];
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
