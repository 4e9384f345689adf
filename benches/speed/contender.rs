//! The relays behind one interface.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::slow_disk::SlowDisk;

use crate::support::postfix::Postfix;
use crate::support::{Plan, Postgres, Relay};

/// What Postfix's processes need of their environment.
const POSTFIX_VARIABLES: &str = "MAIL_CONFIG MAIL_LOGTAG TZ LANG=C POSTLOG_SERVICE POSTLOG_HOSTNAME";

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Postfix,
    Respool,
    RespoolOnPostgres,
    /// Another build of respool.
    Other(&'a Path),
}

pub enum Contender {
    Postfix(Postfix),
    /// The server only has to outlive the relay.
    Respool {
        relay: Box<Relay>,
        _server: Option<Postgres>,
    },
}

pub fn relaying_to(port: u16) -> Plan {
    Relay::through(&format!("'127.0.0.1:{port}'"))
}

impl Contender {
    /// With an empty queue, relaying to `hop`.
    pub async fn start(kind: Kind<'_>, hop: u16, slow_disk: Option<&SlowDisk>) -> Self {
        let variable = slow_disk.map(SlowDisk::variable);
        let plan = match &variable {
            Some(variable) => relaying_to(hop).under(&["env", variable]),
            None => relaying_to(hop),
        };
        let (plan, server) = match kind {
            Kind::Postfix => {
                let import = variable.map(|variable| format!("import_environment = {POSTFIX_VARIABLES} {variable}"));
                return Self::Postfix(Postfix::start(hop, &import.unwrap_or_default()));
            }
            Kind::Respool => (plan, None),
            Kind::Other(binary) => (plan.binary(binary), None),
            Kind::RespoolOnPostgres => {
                let server = Postgres::start("", &[]);
                (plan.retry(&format!("repository = '{}'", server.url)), Some(server))
            }
        };
        Self::Respool { relay: Box::new(plan.start().await), _server: server }
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Postfix(postfix) => postfix.port,
            Self::Respool { relay, .. } => relay.port,
        }
    }

    pub fn log(&self) -> PathBuf {
        match self {
            Self::Postfix(postfix) => postfix.path("log"),
            Self::Respool { relay, .. } => relay.path("log"),
        }
    }

    /// Prints one line of JSON for each queued message.
    pub fn list(&self) -> Command {
        self.command("-j", &["queue", "list", "--json"])
    }

    /// Has all deferred mail tried now.
    pub fn flush(&self) -> Command {
        self.command("-f", &["destination", "retry", "--all"])
    }

    fn command(&self, postqueue: &str, respool: &[&str]) -> Command {
        match self {
            Self::Postfix(postfix) => {
                let mut command = postfix.command("postqueue");
                command.arg(postqueue);
                command
            }
            Self::Respool { relay, .. } => relay.command(respool).into_std(),
        }
    }

    pub fn pid(&self) -> u32 {
        match self {
            Self::Postfix(postfix) => {
                fs::read_to_string(postfix.path("queue/pid/master.pid")).unwrap().trim().parse().unwrap()
            }
            Self::Respool { relay, .. } => relay.pid(),
        }
    }
}
