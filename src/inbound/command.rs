//! The grammar of SMTP commands (RFC 5321 §4.1), loosened for what printers really send.

use nom::branch::alt;
use nom::bytes::complete::{is_not, tag_no_case, take_till, take_while_m_n};
use nom::character::complete::{alphanumeric1, anychar, char, none_of, space0, space1, u64 as number};
use nom::combinator::{all_consuming, map_res, opt, recognize, verify};
use nom::multi::{many0, many0_count, many1_count};
use nom::sequence::{delimited, preceded, terminated};
use nom::{IResult, Parser};

use crate::format::is_unprintable;

#[derive(Debug, PartialEq)]
pub enum Command<'a> {
    Hello { name: &'a str, is_extended: bool },
    Mail(Path<'a>),
    Rcpt(Path<'a>),
    Data,
    Bdat { size: u64, is_last: bool },
    Auth { mechanism: &'a str, initial: Option<&'a str> },
    StartTls,
    Rset,
    Noop,
    Vrfy,
    Help,
    Quit,
}

#[derive(Debug, PartialEq)]
pub struct Path<'a> {
    /// Without its brackets, and not yet checked.
    pub address: &'a str,
    pub parameters: Vec<(&'a str, Option<&'a str>)>,
}

#[derive(Debug, PartialEq)]
pub enum Unparsed {
    Unknown,
    NotImplemented,
    /// The command is malformed. Holds its correct form.
    Usage(&'static str),
    /// A web page is making a browser talk to us.
    Http,
}

type Parsed<'a, T> = IResult<&'a str, T>;

pub fn parse(line: &str) -> Result<Command<'_>, Unparsed> {
    let line = line.trim_matches([' ', '\t', '\r', '\n']);
    let (verb, rest) = line.split_once([' ', '\t']).map_or((line, ""), |(verb, rest)| (verb, rest.trim_start()));
    let bare = |command: Command<'static>, usage: &'static str| {
        if rest.is_empty() { Ok(command) } else { Err(Unparsed::Usage(usage)) }
    };
    match verb.to_ascii_uppercase().as_str() {
        "EHLO" | "HELO" if rest.is_empty() => Err(Unparsed::Usage("EHLO hostname")),
        verb @ ("EHLO" | "HELO") => Ok(Command::Hello { name: rest, is_extended: verb == "EHLO" }),
        "MAIL" => whole(path_after("FROM").map(Command::Mail), rest, "MAIL FROM:<address>"),
        "RCPT" => whole(path_after("TO").map(Command::Rcpt), rest, "RCPT TO:<address>"),
        "BDAT" => whole(bdat, rest, "BDAT size [LAST]"),
        "AUTH" => whole(auth, rest, "AUTH mechanism [response]"),
        "DATA" => bare(Command::Data, "DATA"),
        "STARTTLS" => bare(Command::StartTls, "STARTTLS"),
        "RSET" => bare(Command::Rset, "RSET"),
        "QUIT" => Ok(Command::Quit),
        "NOOP" => Ok(Command::Noop),
        "VRFY" => Ok(Command::Vrfy),
        "HELP" => Ok(Command::Help),
        "EXPN" | "ETRN" | "TURN" | "SEND" | "SOML" | "SAML" => Err(Unparsed::NotImplemented),
        "GET" | "POST" | "PUT" | "CONNECT" | "OPTIONS" | "HOST:" => Err(Unparsed::Http),
        _ => Err(Unparsed::Unknown),
    }
}

fn whole<'a>(
    parser: impl Parser<&'a str, Output = Command<'a>, Error = nom::error::Error<&'a str>>,
    input: &'a str,
    usage: &'static str,
) -> Result<Command<'a>, Unparsed> {
    all_consuming(parser).parse(input).map(|(_, command)| command).map_err(|_| Unparsed::Usage(usage))
}

fn path_after<'a>(word: &'static str) -> impl Parser<&'a str, Output = Path<'a>, Error = nom::error::Error<&'a str>> {
    let parameter = (is_not("=<> \t"), opt(preceded(char('='), take_till(|c| c == ' ' || c == '\t'))));
    // Devices and scripts put a whole From field here, with or without brackets around it.
    let wrapped = delimited((char('<'), name), bracketed, (space0, char('>')));
    // In `a@b.test AUTH=<>`, the text before the brackets is an address and a parameter, and not a display name.
    let named = preceded(verify(name, |name: &str| !name.contains('=') || name.starts_with("=?")), bracketed);
    let path = (alt((bracketed, wrapped, named, mailbox)), many0(preceded(space0, parameter)));
    preceded((tag_no_case(word), space0, char(':'), space0), path)
        .map(|(address, parameters)| Path { address, parameters })
}

/// A source route, as in `<@a,@b:user@c>`, is dropped (RFC 5321 §4.1.1.3).
fn bracketed(input: &str) -> Parsed<'_, &str> {
    let route = (char('@'), take_till(|c| c == ':' || c == '>'), char(':'));
    let comment = (char('('), take_till(|c| c == ')'), char(')'), space0);
    delimited((char('<'), space0, opt(route)), recognize(opt(mailbox)), (space0, opt(comment), char('>'))).parse(input)
}

fn mailbox(input: &str) -> Parsed<'_, &str> {
    recognize(many1_count(alt((quoted, is_not("<>\" \t"))))).parse(input)
}

/// A display name, which may be empty.
fn name(input: &str) -> Parsed<'_, &str> {
    recognize(many0_count(alt((quoted, is_not("<>\""))))).parse(input)
}

fn quoted(input: &str) -> Parsed<'_, &str> {
    recognize((char('"'), many0_count(alt((preceded(char('\\'), anychar), none_of("\"\\")))), char('"'))).parse(input)
}

fn bdat(input: &str) -> Parsed<'_, Command<'_>> {
    (number, opt((space1, tag_no_case("LAST"))))
        .map(|(size, last)| Command::Bdat { size, is_last: last.is_some() })
        .parse(input)
}

fn auth(input: &str) -> Parsed<'_, Command<'_>> {
    let mechanism = recognize(many1_count(terminated(alphanumeric1, opt(alt((char('-'), char('_')))))));
    (mechanism, opt(preceded(space1, is_not(" \t"))))
        .map(|(mechanism, initial)| Command::Auth { mechanism, initial })
        .parse(input)
}

/// Decodes RFC 3461 §4. The result goes into commands and bounces, so it must be printable.
pub fn xtext(text: &str) -> Option<String> {
    let digits = take_while_m_n(2, 2, |c: char| c.is_ascii_hexdigit());
    let escaped = preceded(char('+'), map_res(digits, |digits| u8::from_str_radix(digits, 16))).map(|byte| vec![byte]);
    let plain = is_not("+").map(|text: &str| text.as_bytes().to_vec());
    let decoded: Parsed<'_, Vec<Vec<u8>>> = all_consuming(many0(alt((escaped, plain)))).parse(text);
    let text = String::from_utf8(decoded.ok()?.1.concat()).ok()?;
    if text.contains(is_unprintable) || text.contains(char::REPLACEMENT_CHARACTER) {
        return None;
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_be_strict_or_sloppy() {
        for (line, address) in [
            ("MAIL FROM:<a@b.test>", "a@b.test"),
            ("mail from: <a@b.test> \r\n", "a@b.test"),
            ("Mail From : a@b.test", "a@b.test"),
            ("MAIL FROM:<>", ""),
            ("MAIL FROM:<@x.test,@y.test:a@b.test>", "a@b.test"),
            ("MAIL FROM:<\"a> \\\"b\"@c.test>", "\"a> \\\"b\"@c.test"),
        ] {
            assert_eq!(parse(line), Ok(Command::Mail(Path { address, parameters: Vec::new() })), "{line}");
        }
    }

    #[test]
    fn xtext_cannot_smuggle_a_line_end() {
        assert_eq!(xtext("a+2Bb+3Dc").unwrap(), "a+b=c");
        assert_eq!([xtext("a+0D+0Ab"), xtext("a+2"), xtext("+FF")], [None, None, None]);
    }
}
