//! Trying what only a restart would put to use, so that a reload refuses a config that the relay cannot start with.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use rustix::fs::Access;

use crate::config::{Config, ConfigError, Location};

/// `own_ports` are those of the running relay, which a restart would free. `None` if they are not known. Blocks.
pub fn try_restart(config: &Config, own_ports: Option<&[u16]>) -> Result<(), ConfigError> {
    let of_listeners = config.listeners.iter().map(|listener| listener.address);
    for address in of_listeners.chain(config.http.as_ref().map(|http| http.address)) {
        try_address(address, own_ports)?;
    }
    match &config.repository {
        Location::Sqlite(path) => try_repository(path),
        Location::Postgres(_) => Ok(()),
    }
}

fn try_address(address: SocketAddr, own_ports: Option<&[u16]>) -> Result<(), ConfigError> {
    let may_be_ours = own_ports.is_none_or(|ports| ports.contains(&address.port()));
    match TcpListener::bind(address) {
        Err(error) if error.kind() != ErrorKind::AddrInUse || !may_be_ours => {
            Err(ConfigError::new(format!("a restart would fail: cannot listen on {address}: {error}")))
        }
        _ => Ok(()),
    }
}

/// SQLite also writes files beside the repository.
fn try_repository(path: &Path) -> Result<(), ConfigError> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let existing = if path.exists() { Some(path) } else { None };
    for needed in [folder].into_iter().chain(existing) {
        rustix::fs::access(needed, Access::WRITE_OK).map_err(|error| {
            ConfigError::new(format!(
                "a restart would fail: the repository needs to write {}: {error}",
                needed.display()
            ))
        })?;
    }
    Ok(())
}
