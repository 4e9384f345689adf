//! The two relays behind one interface, and what the kernel knows of their processes.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::support::postfix::Postfix;
use crate::support::{Plan, Postgres, Relay};

#[derive(Clone, Copy)]
pub enum Kind {
    Postfix,
    Respool,
    RespoolOnPostgres,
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
    pub async fn start(kind: Kind, hop: u16) -> Self {
        let server = match kind {
            Kind::Postfix => return Self::Postfix(Postfix::start(hop, "")),
            Kind::Respool => None,
            Kind::RespoolOnPostgres => Some(Postgres::start("", &[])),
        };
        let repository = server.as_ref().map(|server| format!("repository = '{}'", server.url)).unwrap_or_default();
        Self::Respool { relay: Box::new(relaying_to(hop).retry(&repository).start().await), _server: server }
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

/// Seconds of CPU that a process and its children, living or not, have used.
pub fn cpu_seconds(pid: u32) -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    family(pid).iter().flat_map(|(_, stat)| &stat[11..15]).sum::<f64>() / TICKS_PER_SECOND
}

/// Megabytes of a process and its children, with shared pages counted once (PSS).
pub fn megabytes(pid: u32) -> f64 {
    let pss = |(pid, _): &(u32, Vec<f64>)| -> Option<f64> {
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        rollup.split_once("Pss:")?.1.split_whitespace().next()?.parse().ok()
    };
    family(pid).iter().filter_map(pss).sum::<f64>() * 1024.0 / 1e6
}

/// Each with the fields of its `stat` that follow its name.
fn family(head: u32) -> Vec<(u32, Vec<f64>)> {
    let member = |entry: fs::DirEntry| {
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let fields: Vec<f64> = stat.rsplit_once(") ")?.1.split(' ').map(|field| field.parse().unwrap_or(0.0)).collect();
        (pid == head || fields[1] == f64::from(head)).then_some((pid, fields))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(member).collect()
}

pub fn peak_megabytes(relay: &Relay) -> f64 {
    relay.memory("VmHWM") as f64 * 1024.0 / 1e6
}
