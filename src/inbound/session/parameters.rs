//! The parameters of MAIL and RCPT. A value that cannot be read is dropped, since the mail can go without it.

use super::Text;
use crate::inbound::command::{Path, xtext};
use crate::mail::{Envelope, Notify, Recipient, Return};
use crate::spool::Refusal;

/// An extension that we do not have may be a promise that we would not keep, as REQUIRETLS is.
const UNKNOWN: &str = "555 5.5.4 Unsupported parameter";

pub fn of_mail(path: &Path<'_>, max_size: u64, envelope: &mut Envelope) -> Result<(), Text> {
    for (keyword, value) in &path.parameters {
        let value = value.unwrap_or_default();
        match keyword.to_ascii_uppercase().as_str() {
            "SIZE" if value.parse::<u128>().is_ok_and(|size| size > max_size.into()) => {
                return Err(Refusal::TooLarge.to_string().into());
            }
            "BODY" if value.eq_ignore_ascii_case("8BITMIME") => envelope.eight_bit = true,
            // Mending its line ends would ruin it.
            "BODY" if value.eq_ignore_ascii_case("BINARYMIME") => return Err("501 5.5.4 Bad BODY parameter".into()),
            "SMTPUTF8" => envelope.smtputf8 = true,
            "RET" => envelope.ret = Return::parse(value),
            "ENVID" => envelope.envid = xtext(value).filter(|id| (1..=100).contains(&id.len()) && id.is_ascii()),
            // AUTH= is a claim that a server need not believe or pass on (RFC 4954 §5).
            "SIZE" | "BODY" | "AUTH" => {}
            _ => return Err(UNKNOWN.into()),
        }
    }
    Ok(())
}

pub fn of_rcpt(path: &Path<'_>, recipient: &mut Recipient) -> Result<(), Text> {
    let is_orcpt = |orcpt: &String| {
        let has_both_parts = orcpt.split_once(';').is_some_and(|(kind, to)| !kind.is_empty() && !to.is_empty());
        has_both_parts && orcpt.len() <= Recipient::MAX_ORCPT
    };
    for (keyword, value) in &path.parameters {
        let value = value.unwrap_or_default();
        match keyword.to_ascii_uppercase().as_str() {
            "NOTIFY" => recipient.notify = Notify::parse(value),
            "ORCPT" => recipient.orcpt = xtext(value).filter(is_orcpt),
            _ => return Err(UNKNOWN.into()),
        }
    }
    Ok(())
}
