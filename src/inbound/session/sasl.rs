//! The AUTH exchange (RFC 4954), for PLAIN and LOGIN.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Action, LOGGED_IN, Session, Settings, reply};
use crate::config::{ListenerTls, Secret};

/// What the client's next line holds.
#[derive(Debug)]
pub enum Sasl {
    Plain,
    Username,
    Password(String),
}

impl Session {
    /// Why this client may not log in now, if it may not.
    pub(super) fn login_refusal(&self, settings: &Settings) -> Option<&'static str> {
        let listener = &settings.listener;
        let is_listed = listener.plaintext_auth_from.iter().any(|network| network.contains(&self.client.ip));
        let may_be_plain = (is_listed && !self.client.is_hidden) || self.needs_no_password(settings);
        if listener.users_file.is_none() && !self.needs_no_password(settings) {
            Some("502 5.5.1 This listener takes no logins")
        } else if !self.is_encrypted && (!may_be_plain || listener.tls == ListenerTls::Required) {
            Some("538 5.7.11 Logins need TLS; send STARTTLS first")
        } else {
            None
        }
    }

    fn needs_no_password(&self, Settings { listener, .. }: &Settings) -> bool {
        listener.accepts_any_login && !self.client.is_hidden && listener.allows(self.client.ip)
    }
    pub(super) fn begin_login(&mut self, mechanism: &str, initial: Option<&str>, settings: &Settings) -> Action {
        if let Some(refusal) = self.login_refusal(settings) {
            return reply(refusal);
        }
        let sasl = match mechanism.to_ascii_uppercase().as_str() {
            _ if self.user.is_some() || self.phase != super::Phase::NoSender => {
                return reply("503 5.5.1 Log in once, and before MAIL");
            }
            "PLAIN" => Sasl::Plain,
            "LOGIN" => Sasl::Username,
            _ => return reply("504 5.5.4 Use PLAIN or LOGIN"),
        };
        match initial {
            Some(response) => self.continue_login(sasl, if response == "=" { "" } else { response }, settings),
            None => self.prompt(sasl),
        }
    }

    pub(super) fn continue_login(&mut self, sasl: Sasl, response: &str, settings: &Settings) -> Action {
        if response == "*" {
            return reply("501 5.7.0 Login cancelled");
        }
        let is_username = matches!(sasl, Sasl::Username);
        let action = self.read_response(sasl, response);
        if !self.needs_no_password(settings) {
            return action;
        }
        match action {
            Action::Login(user, password) => Action::OptionalLogin(user, password),
            prompt if self.is_logging_in() => prompt,
            // Such a client may answer with any bytes.
            _ if is_username => self.prompt(Sasl::Password(String::new())),
            _ => reply(LOGGED_IN),
        }
    }

    fn read_response(&mut self, sasl: Sasl, response: &str) -> Action {
        let Some(text) = BASE64_STANDARD.decode(response).ok().and_then(|bytes| String::from_utf8(bytes).ok()) else {
            return reply("501 5.5.2 The response is not base64 of UTF-8 text");
        };
        match sasl {
            Sasl::Username => self.prompt(Sasl::Password(text)),
            Sasl::Password(user) => Action::Login(user, Secret::new(text)),
            Sasl::Plain => match text.split('\0').collect::<Vec<_>>()[..] {
                [acting_as, user, password] if acting_as.is_empty() || acting_as == user => {
                    Action::Login(user.into(), Secret::new(password))
                }
                [_, _, _] => reply("535 5.7.8 Nobody may log in as another user"),
                _ => reply("501 5.5.2 Malformed PLAIN response"),
            },
        }
    }

    fn prompt(&mut self, sasl: Sasl) -> Action {
        let prompt = match self.sasl.insert(sasl) {
            Sasl::Plain => "",
            Sasl::Username => "Username:",
            Sasl::Password(_) => "Password:",
        };
        reply(format!("334 {}", BASE64_STANDARD.encode(prompt)))
    }
}
