//! Framing a server's replies. lettre's own reader has no bound, waits for ever on a bare LF, and
//! refuses Latin-1 text and codes such as 571, all of which real servers send.

use crate::format::printable;
use crate::mail::Reply;

/// Bounds the memory that a server can take with an endless reply.
const MAX_REPLY: usize = 32 * 1024;

/// The first whole reply in `input`, and its length. `None` if more input is needed.
pub fn parse(input: &[u8]) -> Result<Option<(Reply, usize)>, String> {
    let mut lines = Vec::new();
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', &input[..input.len().min(MAX_REPLY)]) {
        let line = printable(String::from_utf8_lossy(&input[start..end]).trim_end(), 1000);
        start = end + 1;
        let code = line.get(..3).and_then(|digits| digits.parse().ok()).filter(|code| (200..600).contains(code));
        let (Some(code), None | Some(b' ' | b'-')) = (code, line.as_bytes().get(3)) else {
            return Err(format!("sent something that is not SMTP: {}", printable(&line, 80)));
        };
        lines.push(line.get(4..).unwrap_or_default().to_owned());
        if line.as_bytes().get(3) != Some(&b'-') {
            return Ok(Some((Reply { code, lines }, start)));
        }
    }
    if input.len() >= MAX_REPLY { Err(format!("sent a reply of more than {MAX_REPLY} bytes")) } else { Ok(None) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sloppy_replies_keep_their_code_and_words() {
        let (reply, length) = parse(b"571-5.7.1 Zur\xfcck\x1b\n571 5.7.1 bye\r\n250 next").unwrap().unwrap();
        assert_eq!(
            (reply.to_string().as_str(), reply.status(), length),
            ("571 5.7.1 Zur\u{fffd}ck bye", Some("5.7.1"), 33)
        );
        assert_eq!(parse(b"250\r\n").unwrap().unwrap().0.code, 250);
        assert_eq!(parse(b"250-more\r\n250 pa"), Ok(None));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_reply_is_printable(
            input in prop::collection::vec(prop::sample::select(&b"25.- \r\n\xc3\xa9\x1b"[..]), 0..40)
        ) {
            if let Ok(Some((reply, _))) = parse(&[b"25", &input[..]].concat()) {
                prop_assert!(!reply.to_string().contains(char::is_control));
            }
        }
    }
}
