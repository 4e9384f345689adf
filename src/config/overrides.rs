//! Command-line flags. They win over the file, also after a reload.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::gateway::Gateway;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Overrides {
    /// Never stored, because a repository's URL may hold a password.
    #[serde(skip)]
    pub repository: Option<String>,
    pub listen: Option<SocketAddr>,
    pub gateway: Vec<Gateway>,
    pub delay_time: Option<String>,
    pub http: Option<SocketAddr>,
    /// All mail is captured, whatever the config says.
    pub capture: bool,
}
