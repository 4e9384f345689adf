//! Command-line flags. They win over the file, also after a reload.

use std::net::SocketAddr;

use super::gateway::Gateway;

#[derive(Clone, Default)]
pub struct Overrides {
    pub repository: Option<String>,
    pub listen: Option<SocketAddr>,
    pub gateway: Vec<Gateway>,
    pub delay_time: Option<String>,
    pub http: Option<SocketAddr>,
}
