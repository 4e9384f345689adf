//! The config file, as validated types.

mod error;
mod gateway;
mod listener;
mod load;
mod login;
mod oauth;
mod overrides;
mod processor;
mod provider;
mod reader;
mod retry;
mod route;
mod secret;
mod validate;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use error::ConfigError;
pub use gateway::Gateway;
pub use listener::{Limits, Listener, ListenerTls};
pub use load::Loader;
pub use login::{Credentials, Login, Mechanism};
pub use oauth::OAuth;
pub use overrides::Overrides;
pub use processor::{Ending, EndingKind, Smtp, Tls, Trust};
pub use reader::{Secrets, parse_socket};
pub use retry::schedule_from_argument;
pub use route::Route;
pub use secret::Secret;

use crate::retry::Name;

#[derive(Debug)]
pub struct Config {
    pub hostname: String,
    pub listeners: Vec<Listener>,
    pub limits: Limits,
    pub repository: Location,
    pub threads: usize,
    pub debug: bool,
    pub history: Duration,
    /// Takes the mail that no route matches. It is in `smtp` too.
    pub outbound: Arc<Smtp>,
    pub smtp: BTreeMap<Name, Arc<Smtp>>,
    pub endings: BTreeMap<Name, Ending>,
    pub routes: Vec<Route>,
    pub dkim: Vec<Dkim>,
    pub nameservers: Vec<SocketAddr>,
    pub http: Option<Http>,
    pub log: Log,
    pub warnings: Vec<String>,
}

/// Where the repository is.
#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(Secret),
}

#[derive(Debug)]
pub struct Dkim {
    /// In lower-case ASCII.
    pub domain: String,
    pub selector: String,
    pub key: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Http {
    pub address: SocketAddr,
    pub token: Option<Secret>,
    /// Further names by which it is reached, such as a reverse proxy's.
    pub hosts: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Log {
    pub is_json: bool,
    pub level: tracing::Level,
}
