//! Logging in to a next hop (RFC 4954).

use base64::prelude::{BASE64_STANDARD, Engine};
use lettre::transport::smtp::authentication::{Credentials as Sasl, Mechanism};
use lettre::transport::smtp::extension::ServerInfo;

use super::failure::{Failure, Step};
use super::wire::{Wire, accepted};
use crate::config::{Credentials, Login, Secret};
use crate::outbound::trouble::Trouble;
use crate::retry::Symptom;

/// RFC 5321 §4.5.3.1.4. Tokens run to kilobytes, and then go on a line of their own.
const MAX_COMMAND: usize = 512;

pub async fn log_in(
    wire: &mut Wire,
    server: &ServerInfo,
    login: &Login,
    secret: &Secret,
) -> Result<Mechanism, Failure> {
    let misconfigured = |text: String| Failure::new(Step::Login, Trouble::Misconfigured(Symptom::LoginRefused), text);
    let (usable, named): (&[Mechanism], &str) = match login.credentials {
        Credentials::Password(_) => (&[Mechanism::Plain, Mechanism::Login], "PLAIN or LOGIN"),
        Credentials::OAuth(_) => (&[Mechanism::Xoauth2], "XOAUTH2"),
    };
    let mechanism = server.get_auth_mechanism(usable);
    let mechanism = mechanism
        .ok_or_else(|| misconfigured(format!("cannot log in: {} does not offer AUTH {named}", wire.patience.peer)))?;

    // Servers word LOGIN's two prompts as they like, so we go by their order.
    let prompts: &[Option<&str>] =
        if mechanism == Mechanism::Login { &[Some("Username:"), Some("Password:")] } else { &[None] };
    let sasl = Sasl::new(login.username.clone(), secret.reveal().to_owned());
    let answers =
        prompts.iter().map(|prompt| mechanism.response(&sasl, *prompt).map(|answer| BASE64_STANDARD.encode(answer)));
    let answers: Vec<String> = answers.collect::<Result<_, _>>().map_err(|error| misconfigured(error.to_string()))?;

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
    for line in &mut reply.lines {
        for hidden in answers
            .last()
            .map(String::as_str)
            .into_iter()
            .chain(Some(secret.reveal()).filter(|secret| secret.len() >= 6))
        {
            *line = line.replace(hidden, "(secret)");
        }
    }
    accepted(Step::Login, reply).map(|_| mechanism)
}
