//! The relay as a process: its log, its signals, and what it tells systemd.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use super::logging::Logging;
use super::reload::{Cause, FileWatch};
use super::{Daemon, Prepared};
use crate::clock::Clock;
use crate::config::Loader;

/// `drain` is how long due mail may go on being delivered after a signal to stop.
pub async fn serve(loader: Loader, drain: Option<Duration>) -> anyhow::Result<()> {
    // First, so that a signal during start-up is not fatal.
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut stop_signal = async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
    raise_file_limit();

    let prepared = Prepared::load(&loader)?;
    let mut files = FileWatch::of(&prepared.config).await;
    let logging = Logging::start(prepared.config.log)?;
    let (daemon, mut background) = tokio::select! {
        started = Daemon::start(loader, prepared, Clock::default()) => started?,
        () = stop_signal() => {
            tracing::info!("stopped before it had started");
            logging.flush();
            return Ok(());
        }
    };
    notify(&[NotifyState::Ready]);

    loop {
        tokio::select! {
            _ = hang_up.recv() => reload(&daemon, Cause::Signal, &mut files, &logging).await,
            () = files.changed() => reload(&daemon, Cause::ChangedFile, &mut files, &logging).await,
            () = stop_signal() => break,
        }
    }
    tracing::info!("stopping; mail in flight may finish");
    notify(&[NotifyState::Stopping]);
    tokio::select! {
        () = daemon.stop(drain) => {}
        () = stop_signal() => tracing::warn!("signalled again, so not waiting"),
    }
    background.shutdown().await;
    daemon.close().await;
    logging.flush();
    Ok(())
}

/// The usual soft limit, 1024, is below our own limit on connections.
fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

async fn reload(daemon: &Daemon, cause: Cause, files: &mut FileWatch, logging: &Logging) {
    notify(&[NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect::<Vec<_>>());
    match daemon.reload(cause).await {
        Ok(()) => {
            let config = daemon.config();
            logging.set_level(config.log.level);
            config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            if cause == Cause::ChangedFile {
                tracing::info!("loaded a changed secret or key");
            } else {
                *files = FileWatch::of(&config).await;
                tracing::info!("reloaded the config");
            }
        }
        Err(error) if cause == Cause::ChangedFile => {
            tracing::error!(error = error.to_string(), "a changed secret or key is bad, so the old one stays in use")
        }
        Err(error) => tracing::error!(error = error.to_string(), "reload failed; the old config stays in force"),
    }
    notify(&[NotifyState::Ready]);
}

/// Does nothing unless systemd started us.
fn notify(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(states);
}
