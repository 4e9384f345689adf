//! Opening the repository, and going by the config file and flags that its relay was started with.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use crate::admin::Admin;
use crate::clock::Clock;
use crate::config::{CAPTURE_REPOSITORY, Loader, Location, Overrides, Secrets};
use crate::daemon::{PORTS, SERVED};
use crate::repository::{self, Repository, Role};

/// What a command does with the config.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Reading,
    /// The command connects to next hops, and logs in there.
    Connecting,
}

pub async fn open(loader: &Loader) -> anyhow::Result<Admin> {
    Ok(open_with_loader(loader, Purpose::Reading).await?.0)
}

/// For a command that routes mail or writes bounces, and so needs the aliases and the lists.
pub async fn open_for_addressing(given: &Loader) -> anyhow::Result<Admin> {
    let (admin, loader) = open_with_loader(given, Purpose::Reading).await?;
    Ok(Admin { config: Arc::new(loader.load_for_addressing()?), ..admin })
}

/// Points `loader` at the default repository of `serve --capture`, if that is the one in use or the only one.
pub fn find_captured_mail(loader: &mut Loader) {
    if !Path::new(CAPTURE_REPOSITORY).exists() {
        return;
    }
    let capturing = Loader { overrides: Overrides { capture: true, ..loader.overrides.clone() }, ..loader.clone() };
    let location = |loader: &Loader| loader.load(Secrets::Skip).map(|config| config.repository);
    let (Ok(Location::Sqlite(usual)), Ok(Location::Sqlite(captured))) = (location(loader), location(&capturing)) else {
        return;
    };
    if usual != captured && (!usual.exists() || (repository::is_in_use(&captured) && !repository::is_in_use(&usual))) {
        loader.overrides.repository = Some(CAPTURE_REPOSITORY.into());
    }
}

/// The ports of the relay that runs on this SQLite repository. `None` if there is no such relay.
pub async fn ports_in_use(given: &Loader) -> Option<Vec<u16>> {
    let Location::Sqlite(path) = given.load(Secrets::Skip).ok()?.repository else { return None };
    if !repository::is_in_use(&path) {
        return None;
    }
    serde_json::from_str(&open(given).await.ok()?.repository.setting(PORTS).await.ok()??).ok()
}

/// Opens the repository, and also gives the loader of the config that is in force.
pub async fn open_with_loader(given: &Loader, purpose: Purpose) -> anyhow::Result<(Admin, Loader)> {
    let config = given.load(Secrets::Skip)?;
    let repository = Arc::new(Repository::open(&config.repository, Role::Operator, Clock::default()).await?);
    repository.refuse_if_moved().await?;
    let served = as_served(given, &repository, purpose).await;
    let served = served.and_then(|loader| Some((loader.load(Secrets::Skip).ok()?, loader)));
    let (config, loader) = served.unwrap_or((config, given.clone()));
    Ok((Admin { repository, config: Arc::new(config), journal: None }, loader))
}

/// For a command that needs no repository, and must not upgrade a stopped relay's repository.
pub async fn loader_in_force(given: &Loader) -> Loader {
    match given.load(Secrets::Skip).map(|config| config.repository) {
        Ok(Location::Sqlite(path)) if repository::is_in_use(&path) => {
            open_with_loader(given, Purpose::Reading).await.map_or_else(|_| given.clone(), |(_, loader)| loader)
        }
        _ => given.clone(),
    }
}

async fn as_served(given: &Loader, repository: &Repository, purpose: Purpose) -> Option<Loader> {
    // A config file says more than the flags of a run that is over.
    if given.file.is_some() && repository.relays().await.ok()? == 0 {
        return None;
    }
    let served: Loader = serde_json::from_str(&repository.setting(SERVED).await.ok()??).ok()?;
    let file = given.file.clone().or(served.file.filter(|file| is_trusted(file)));
    let mut stored_environment = served.environment.harmless();
    let mut overrides = Overrides { repository: given.overrides.repository.clone(), ..served.overrides };
    let with_flags = Loader {
        file: file.clone(),
        environment: given.environment.over(stored_environment.clone()),
        overrides: overrides.clone(),
    };
    // Whoever can write the repository must not get to choose the host that hears our password.
    if purpose == Purpose::Connecting && has_login(&with_flags) {
        stored_environment.remove_gateway();
        overrides.gateway = given.overrides.gateway.clone();
    }
    Some(Loader { file, environment: given.environment.over(stored_environment), overrides })
}

fn has_login(loader: &Loader) -> bool {
    loader.load(Secrets::Skip).is_ok_and(|config| config.outbound.login.is_some())
}

/// A config names files to read, so whoever can write the repository must not get to choose or change ours.
fn is_trusted(file: &Path) -> bool {
    let Ok(real) = file.canonicalize() else { return false };
    file.ancestors().chain(real.ancestors()).all(is_out_of_others_reach)
}

fn is_out_of_others_reach(path: &Path) -> bool {
    let Ok(facts) = path.symlink_metadata() else { return false };
    let is_ours = [0, rustix::process::geteuid().as_raw()].contains(&facts.uid());
    // A group of the same number is the user's own.
    let others_may_write = facts.mode() & 0o002 != 0 || (facts.mode() & 0o020 != 0 && facts.gid() != facts.uid());
    let is_sticky_folder = facts.is_dir() && facts.mode() & 0o1000 != 0;
    is_ours && (facts.is_symlink() || is_sticky_folder || !others_may_write)
}
