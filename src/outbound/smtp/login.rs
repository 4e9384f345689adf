//! Logging in to a next hop (RFC 4954).

use base64::prelude::{BASE64_STANDARD, Engine};
use lettre::transport::smtp::authentication::{self as sasl, Mechanism};
use lettre::transport::smtp::extension::ServerInfo;

use super::failure::{SmtpError, Step};
use super::wire::{Wire, accepted};
use crate::config::{self, Login, Secret};
use crate::mail::Reply;
use crate::outbound::error::SendErrorKind;
use crate::retry::Symptom;

/// The longest command line (RFC 5321 §4.5.3.1.4). A token that does not fit goes on a line of its own.
const MAX_COMMAND: usize = 512;

/// `chosen` are the operator's mechanisms, if any.
pub async fn log_in(
    wire: &mut Wire,
    server: &ServerInfo,
    login: &Login,
    chosen: &[config::Mechanism],
    secret: &Secret,
) -> Result<Mechanism, SmtpError> {
    let usable = if chosen.is_empty() { login.credentials.mechanisms() } else { chosen };
    let offered = usable.iter().map(for_lettre).filter(|mechanism| server.supports_auth_mechanism(*mechanism));
    let mut refusal = None;
    for mechanism in offered {
        let reply = exchange(wire, mechanism, &login.username, secret).await?;
        // Only these codes refuse the mechanism itself. A wrong password is not tried twice, which could lock the
        // account.
        if !matches!(reply.code, 500..=504 | 534 | 538) {
            return accepted(Step::Login, reply).map(|_| mechanism);
        }
        refusal = Some(reply);
    }
    let names = usable.iter().map(|mechanism| mechanism.as_str()).collect::<Vec<_>>().join(" or ");
    let peer = &wire.patience.peer;
    Err(match refusal {
        // Google says 534 when it wants an app password.
        Some(reply @ Reply { code: 534.., .. }) => SmtpError::refused(Step::Login, reply),
        Some(reply) => no_mechanism(format!("{reply} ({peer} does not take AUTH {names})")),
        None => no_mechanism(format!("cannot log in: {peer} does not offer AUTH {names}")),
    })
}

fn no_mechanism(text: String) -> SmtpError {
    SmtpError::new(Step::Login, SendErrorKind::Misconfigured(Symptom::NoMechanism), text)
}

fn for_lettre(mechanism: &config::Mechanism) -> Mechanism {
    match mechanism {
        config::Mechanism::Plain => Mechanism::Plain,
        config::Mechanism::Login => Mechanism::Login,
        config::Mechanism::Xoauth2 => Mechanism::Xoauth2,
    }
}

/// Gives the last reply, with no secret in it.
async fn exchange(wire: &mut Wire, mechanism: Mechanism, username: &str, secret: &Secret) -> Result<Reply, SmtpError> {
    // Servers word LOGIN's two prompts as they like, so we go by their order.
    let prompts: &[Option<&str>] =
        if mechanism == Mechanism::Login { &[Some("Username:"), Some("Password:")] } else { &[None] };
    let credentials = sasl::Credentials::new(username.to_owned(), secret.reveal().to_owned());
    let answer =
        |prompt: &Option<&str>| mechanism.response(&credentials, *prompt).map(|text| BASE64_STANDARD.encode(text));
    let answers: Vec<String> =
        prompts.iter().map(answer).collect::<Result<_, _>>().map_err(|error| no_mechanism(error.to_string()))?;
    let (command, unsent) = match &answers[..] {
        [only] if only.len() + 16 <= MAX_COMMAND => (format!("AUTH {mechanism} {only}\r\n"), &[][..]),
        all => (format!("AUTH {mechanism}\r\n"), all),
    };
    let mut reply = wire.ask(Step::Login, &command).await?;
    // XOAUTH2 explains a refusal in one more challenge, and wants an empty line before the 535.
    for answer in unsent.iter().map(String::as_str).chain([""]) {
        if reply.code == 334 {
            reply = wire.ask(Step::Login, &format!("{answer}\r\n")).await?;
        }
    }
    // Some servers quote the line that they refuse.
    let hidden = [answers.last().map(String::as_str), Some(secret.reveal()).filter(|secret| secret.len() >= 6)];
    for line in &mut reply.lines {
        for text in hidden.into_iter().flatten() {
            *line = line.replace(text, "(secret)");
        }
    }
    Ok(reply)
}
