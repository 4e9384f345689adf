//! The parameters of MAIL and RCPT.

use super::Text;
use crate::inbound::command::{Path, xtext};
use crate::mail::{Envelope, Notify, Recipient, Return};
use crate::spool::Refusal;

const UNKNOWN: &str = "555 5.5.4 Unsupported parameter";

fn bad(keyword: &str) -> Text {
    format!("501 5.5.4 Bad {keyword} parameter").into()
}

pub fn of_mail(path: &Path<'_>, max_size: u64, envelope: &mut Envelope) -> Result<(), Text> {
    for (keyword, value) in &path.parameters {
        let (keyword, value) = (keyword.to_ascii_uppercase(), value.unwrap_or_default());
        match keyword.as_str() {
            "SIZE" if value.parse::<u128>().map_err(|_| bad(&keyword))? > max_size.into() => {
                return Err(Refusal::TooLarge.to_string().into());
            }
            "BODY" if value.eq_ignore_ascii_case("8BITMIME") => envelope.eight_bit = true,
            "BODY" if !value.eq_ignore_ascii_case("7BIT") => return Err(bad(&keyword)),
            "SMTPUTF8" => envelope.smtputf8 = true,
            "RET" => envelope.ret = Some(Return::parse(value).ok_or_else(|| bad(&keyword))?),
            "ENVID" => {
                envelope.envid = Some(
                    xtext(value)
                        .filter(|id| (1..=100).contains(&id.len()) && id.is_ascii())
                        .ok_or_else(|| bad(&keyword))?,
                )
            }
            // AUTH= is a claim that a server need not believe or pass on (RFC 4954 §5).
            "SIZE" | "BODY" | "AUTH" => {}
            _ => return Err(UNKNOWN.into()),
        }
    }
    Ok(())
}

pub fn of_rcpt(path: &Path<'_>, recipient: &mut Recipient) -> Result<(), Text> {
    for (keyword, value) in &path.parameters {
        let (keyword, value) = (keyword.to_ascii_uppercase(), value.unwrap_or_default());
        match keyword.as_str() {
            "NOTIFY" => recipient.notify = Some(Notify::parse(value).ok_or_else(|| bad(&keyword))?),
            "ORCPT" => {
                recipient.orcpt = Some(
                    xtext(value)
                        .filter(|orcpt| orcpt.len() <= 500 && orcpt.contains(';'))
                        .ok_or_else(|| bad(&keyword))?,
                )
            }
            _ => return Err(UNKNOWN.into()),
        }
    }
    Ok(())
}
