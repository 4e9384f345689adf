//! Finds the end of DATA and undoes dot-stuffing, however the input is split.

use std::sync::LazyLock;

use memchr::memmem::Finder;

static LINE_WITH_DOT: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(b"\n."));

#[derive(Debug, Default)]
pub struct DataDecoder {
    position: LinePosition,
    /// The client has left a dot single after a bare LF, so two dots there are both the text's.
    /// Python doubles such dots, and curl does not.
    leaves_dots_single: bool,
}

/// What came just before the next byte.
#[derive(Clone, Copy, Debug, Default)]
enum LinePosition {
    #[default]
    AfterCrLf,
    AfterBareLf,
    MidLine,
}

impl LinePosition {
    fn after(text: &[u8]) -> Self {
        match text {
            [.., b'\r', b'\n'] => Self::AfterCrLf,
            [.., b'\n'] => Self::AfterBareLf,
            _ => Self::MidLine,
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Decoded {
    /// How many bytes were consumed. The rest, at most two bytes unless the data has ended, must be offered again.
    pub used: usize,
    pub has_ended: bool,
}

impl DataDecoder {
    pub fn decode(&mut self, input: &[u8], mut emit: impl FnMut(&[u8])) -> Decoded {
        let mut rest = input;
        loop {
            let used = input.len() - rest.len();
            match (self.position, rest) {
                (LinePosition::MidLine, _) => {}
                // Only CRLF.CRLF ends the data (RFC 5321 §4.1.1.4). If we and the next hop disagreed
                // about where a message ends, a sender could hide a second one inside it.
                (LinePosition::AfterCrLf, [b'.', b'\r', b'\n', ..]) => {
                    return Decoded { used: used + 3, has_ended: true };
                }
                (_, [] | [b'.'] | [b'.', b'\r']) => return Decoded { used, has_ended: false },
                // A lone dot before a bare line end was not stuffed; it is the line's text.
                (LinePosition::AfterCrLf, [b'.', b'\r' | b'\n', ..]) => {}
                (LinePosition::AfterCrLf, [b'.', after @ ..]) => rest = after,
                (LinePosition::AfterBareLf, [b'.', b'.', ..]) if !self.leaves_dots_single => rest = &rest[1..],
                (LinePosition::AfterBareLf, [b'.', ..]) => self.leaves_dots_single = true,
                _ => {}
            }
            let Some(at) = LINE_WITH_DOT.find(rest) else {
                let text = rest.strip_suffix(b"\r").unwrap_or(rest);
                emit(text);
                self.position = LinePosition::after(rest);
                return Decoded { used: input.len() - (rest.len() - text.len()), has_ended: false };
            };
            let (lines, after) = rest.split_at(at + 1);
            emit(lines);
            self.position = LinePosition::after(lines);
            rest = after;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::mail::LineMender;

    /// The stored message and what was left for the next command, if the data ended.
    fn receive(wire: &[u8], sizes: &[usize]) -> Option<(Vec<u8>, Vec<u8>)> {
        let mut decoder = DataDecoder::default();
        let mut mender = LineMender::default();
        let mut start = 0;
        let mut end = 0;
        for size in sizes.iter().cycle() {
            end = wire.len().min(end + size);
            let decoded = decoder.decode(&wire[start..end], |text| mender.push(text));
            start += decoded.used;
            if decoded.has_ended || end == wire.len() {
                return decoded.has_ended.then(|| (mender.finish(), wire[start..].to_vec()));
            }
        }
        None
    }

    fn sizes() -> impl Strategy<Value = Vec<usize>> {
        prop::collection::vec(1..9usize, 1..6)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn well_formed_mail_comes_through_unchanged(lines in prop::collection::vec("[.a ]{0,4}", 0..8), sizes in sizes()) {
            let message: String = lines.iter().map(|line| format!("{line}\r\n")).collect();
            let stuffed = format!("\n{message}").replace("\n.", "\n..");
            let received = receive(format!("{}.\r\nQUIT", &stuffed[1..]).as_bytes(), &sizes);
            prop_assert_eq!(received, Some((message.into_bytes(), b"QUIT".to_vec())));
        }

        #[test]
        fn only_crlf_dot_crlf_ends_the_data_however_it_is_split(text in "[.\r\na]{0,30}", sizes in sizes()) {
            let wire = format!("{text}\r\n.\r\n");
            let (message, rest) = receive(wire.as_bytes(), &sizes).unwrap();
            let end = format!("\r\n{wire}").find("\r\n.\r\n").unwrap() + 3;
            prop_assert_eq!(&rest, &wire.as_bytes()[end..]);
            prop_assert_eq!(&message, &receive(wire.as_bytes(), &[usize::MAX]).unwrap().0);
            prop_assert!(!String::from_utf8(message).unwrap().replace("\r\n", "").contains(['\r', '\n']));
        }
    }
}
