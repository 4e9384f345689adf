//! Opening the repository, and going by the config file and flags that its relay was started with.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use crate::admin::Admin;
use crate::clock::Clock;
use crate::config::{Loader, Location, Overrides, Secrets};
use crate::daemon::SERVED;
use crate::repository::{self, Repository, Role};

pub async fn open(loader: &Loader) -> anyhow::Result<Admin> {
    Ok(open_with_loader(loader).await?.0)
}

/// Also gives the loader of the config that it goes by.
pub async fn open_with_loader(given: &Loader) -> anyhow::Result<(Admin, Loader)> {
    let config = given.load(Secrets::Skip)?;
    let repository = Arc::new(Repository::open(&config.repository, Role::Operator, Clock::default()).await?);
    repository.refuse_if_moved().await?;
    let served = as_served(given, &repository).await;
    let served = served.and_then(|loader| Some((loader.load(Secrets::Skip).ok()?, loader)));
    let (config, loader) = served.unwrap_or((config, given.clone()));
    Ok((Admin { repository, config: Arc::new(config), journal: None }, loader))
}

/// For a command that needs no repository, and must not upgrade a stopped one.
pub async fn loader_in_force(given: &Loader) -> Loader {
    match given.load(Secrets::Skip).map(|config| config.repository) {
        Ok(Location::Sqlite(path)) if repository::is_in_use(&path) => {
            open_with_loader(given).await.map_or_else(|_| given.clone(), |(_, loader)| loader)
        }
        _ => given.clone(),
    }
}

async fn as_served(given: &Loader, repository: &Repository) -> Option<Loader> {
    // A config file says more than the flags of a run that is over.
    if given.file.is_some() && repository.relays().await.ok()? == 0 {
        return None;
    }
    let served: Loader = serde_json::from_str(&repository.setting(SERVED).await.ok()??).ok()?;
    let file = given.file.clone().or(served.file.filter(|file| is_trusted(file)));
    let environment = given.environment.over(served.environment.harmless());
    Some(Loader {
        file,
        environment,
        overrides: Overrides { repository: given.overrides.repository.clone(), ..served.overrides },
    })
}

/// A config names files to read, so whoever can write the repository must not get to choose ours.
fn is_trusted(file: &Path) -> bool {
    file.metadata().is_ok_and(|file| [0, rustix::process::geteuid().as_raw()].contains(&file.uid()))
}
