//! The commands that offer one message to a next hop: MAIL, each RCPT, and DATA.

use lettre::transport::smtp::commands::{Data, Mail, Rcpt};
use lettre::transport::smtp::extension::{Extension, MailBodyParameter, MailParameter, RcptParameter};

use super::connection::{Connection, Features};
use super::failure::{SmtpError, Step};
use crate::mail::{Address, Envelope, Notify, Recipient};
use crate::outbound::content::Outgoing;
use crate::outbound::error::SendErrorKind;
use crate::retry::{Verdict, VerdictKind};

pub struct CommandLine {
    pub step: Step,
    /// For RCPT, the index of its recipient.
    pub recipient: usize,
    pub line: String,
}

/// Fails if this hop cannot take the message. A recipient whose address the hop cannot take is rejected in `verdicts`.
pub fn build(
    connection: &Connection,
    envelope: &Envelope,
    recipients: &[&Recipient],
    content: &Outgoing,
    verdicts: &mut [Option<Verdict>],
) -> Result<Vec<CommandLine>, SmtpError> {
    let features = &connection.features;
    let peer = &connection.wire.patience.peer;
    let impossible = |text: String| SmtpError::new(Step::Mail, SendErrorKind::Impossible, text);
    let needs_utf8 =
        |address: &Address| format!("5.6.7 {peer} does not offer SMTPUTF8, which the address {address} needs");
    if let Some(limit) = features.size.filter(|limit| (1..content.size).contains(limit)) {
        return Err(impossible(format!(
            "5.3.4 the message has {} bytes, and {peer} takes at most {limit}",
            content.size
        )));
    }

    let sender = content.sender.as_ref();
    let mut addresses = recipients.iter().map(|recipient| &recipient.address).chain(sender);
    // Asking for SMTPUTF8 without need would only narrow where the mail can go next.
    let is_utf8 = features.has(Extension::SmtpUtfEight)
        && (addresses.any(|address| address.to_ascii().is_none()) || (envelope.smtputf8 && !content.header.is_ascii()));
    let sender =
        sender.map(|sender| for_lettre(sender, is_utf8).ok_or_else(|| impossible(needs_utf8(sender)))).transpose()?;

    let line = Mail::new(sender, mail_parameters(envelope, features, content.size, is_utf8)).to_string();
    let stands_in_for_null = envelope.sender.is_none() && content.sender.is_some();
    let mut commands = vec![CommandLine { step: Step::Mail, recipient: 0, line }];
    for (index, recipient) in recipients.iter().enumerate() {
        let Some(address) = for_lettre(&recipient.address, is_utf8) else {
            verdicts[index] = Some(Verdict::new(VerdictKind::Rejected, Some(needs_utf8(&recipient.address))));
            continue;
        };
        let line = Rcpt::new(address, rcpt_parameters(recipient, features, stands_in_for_null)).to_string();
        commands.push(CommandLine { step: Step::Rcpt, recipient: index, line });
    }
    commands.push(CommandLine { step: Step::Data, recipient: 0, line: Data.to_string() });
    Ok(commands)
}

/// Our grammar has checked the address, and allows forms that lettre's does not.
pub fn for_lettre(address: &Address, is_utf8: bool) -> Option<lettre::Address> {
    let address = if is_utf8 { std::borrow::Cow::Borrowed(address) } else { address.to_ascii()? };
    Some(lettre::Address::new_dangerous(address.local_part(), address.domain()))
}

fn mail_parameters(envelope: &Envelope, features: &Features, size: u64, is_utf8: bool) -> Vec<MailParameter> {
    let mut parameters = Vec::new();
    if features.size.is_some()
        && let Ok(size) = usize::try_from(size)
    {
        parameters.push(MailParameter::Size(size));
    }
    if envelope.eight_bit && features.has(Extension::EightBitMime) {
        parameters.push(MailParameter::Body(MailBodyParameter::EightBitMime));
    }
    if is_utf8 {
        parameters.push(MailParameter::SmtpUtfEight);
    }
    if features.dsn {
        let other =
            |keyword: &str, value: &str| MailParameter::Other { keyword: keyword.into(), value: Some(value.into()) };
        if let Some(ret) = envelope.ret {
            parameters.push(other("RET", ret.as_str()));
        }
        if let Some(envid) = envelope.envid.as_deref() {
            parameters.push(other("ENVID", envid));
        }
    }
    parameters
}

fn rcpt_parameters(recipient: &Recipient, features: &Features, stands_in_for_null: bool) -> Vec<RcptParameter> {
    let mut parameters = Vec::new();
    if !features.dsn {
        return parameters;
    }
    let notify = match recipient.notify {
        // Mail from `<>` must cause no bounce, whoever it is sent as.
        _ if stands_in_for_null => Some(Notify::default()),
        // We report this success ourselves, since the hop would name the private address.
        Some(notify) if recipient.is_private() => Some(Notify { success: false, ..notify }),
        notify => notify,
    };
    if let Some(notify) = notify {
        parameters.push(RcptParameter::Other { keyword: "NOTIFY".into(), value: Some(notify.to_string()) });
    }
    if let Some(orcpt) = recipient.ascii_orcpt() {
        parameters.push(RcptParameter::Other { keyword: "ORCPT".into(), value: Some(orcpt) });
    }
    parameters
}
