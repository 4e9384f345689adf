//! Wiring, signals and reload.

mod background;
mod logging;
mod reload;
mod vitals;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use reload::Prepared;

use crate::clock::Clock;
use crate::config::{Config, Loader};
use crate::http;
use crate::inbound::{Inbound, Sockets};
use crate::journal::Journal;
use crate::outbound::Outbound;
use crate::repository::{Repository, Role};
use crate::scheduler::Scheduler;
use crate::sendmail::Pickup;
use crate::spool::Spool;
use logging::Logging;
use reload::{Cause, FileWatch};

/// The setting that has the running relay's config file and flags.
pub const SERVED: &str = "served";

/// On the way down: how long a client may take to finish its message, and a next hop to answer
/// a final dot.
const CLIENT_GRACE: Duration = Duration::from_secs(10);
const HOP_GRACE: Duration = Duration::from_secs(30);

struct Daemon {
    loader: Loader,
    config: watch::Sender<Arc<Config>>,
    logging: Logging,
    repository: Arc<Repository>,
    journal: Arc<Journal>,
    outbound: Arc<Outbound>,
    scheduler: Arc<Scheduler>,
    spool: Arc<Spool>,
    inbound: Inbound,
    pickup: TaskTracker,
    stop_pickup: CancellationToken,
}

/// `drain` is how long due mail may go on being delivered after a signal to stop.
pub async fn serve(loader: Loader, drain: Option<Duration>) -> anyhow::Result<()> {
    // First, so that a signal during start-up is not fatal.
    let (mut hang_up, mut terminate, mut interrupt) =
        (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop_signal = async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
    // The usual soft limit, 1024, is below our own limit on connections.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let Prepared { config, listeners, setup } = Prepared::load(&loader)?;
    let mut files = FileWatch::of(&config).await;
    let logging = Logging::start(config.log)?;
    let repository = Arc::new(Repository::open(&config.repository, Role::Relay, Clock::default()).await?);
    let sockets = Sockets::bind(&config)?;
    let web = match &config.http {
        Some(http) => Some(
            TcpListener::bind(http.address)
                .await
                .with_context(|| format!("cannot listen for HTTP on {}", http.address))?,
        ),
        None => None,
    };

    let (journal, stop_sending) = (Arc::new(Journal::default()), CancellationToken::new());
    let outbound = Arc::new(Outbound::new(setup, repository.clone(), stop_sending.clone()));
    let scheduler = Scheduler::start(config.clone(), repository.clone(), outbound.clone(), journal.clone()).await?;
    let config = watch::Sender::new(config);
    let spool = Arc::new(Spool::new(config.subscribe(), repository.clone(), scheduler.clone(), journal.clone()));
    if let Err(error) = spool.load_counts().await {
        tracing::warn!(%error, "cannot read the counts of rules with `over`, so they start from zero");
    }
    let inbound = Inbound::new(listeners, spool.clone());
    let (pickup, stop_pickup) = Default::default();
    let daemon = Arc::new(Daemon {
        loader,
        config,
        logging,
        repository,
        journal,
        outbound,
        scheduler,
        spool,
        inbound,
        pickup,
        stop_pickup,
    });
    let mut background = daemon.open(sockets, web).await?;
    notify(&[NotifyState::Ready]);

    loop {
        tokio::select! {
            _ = hang_up.recv() => daemon.reload(Cause::Signal, &mut files).await,
            () = files.changed() => daemon.reload(Cause::ChangedFile, &mut files).await,
            () = stop_signal() => break,
        }
    }
    tracing::info!("stopping; mail in flight may finish");
    notify(&[NotifyState::Stopping]);
    let finish = async {
        if let Some(limit) = drain {
            daemon.drain(limit).await;
        }
        // The scheduler stops first, or it would start again what the cancellation ends.
        tokio::join!(timeout(HOP_GRACE, daemon.scheduler.stop()), daemon.stop_accepting(), async {
            stop_sending.cancel()
        })
    };
    tokio::select! {
        _ = finish => {}
        () = stop_signal() => tracing::warn!("signalled again, so not waiting"),
    }
    background.shutdown().await;
    daemon.close().await;
    Ok(())
}

impl Daemon {
    fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    async fn open(self: &Arc<Self>, sockets: Sockets, web: Option<TcpListener>) -> anyhow::Result<JoinSet<()>> {
        let config = self.config();
        config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        tracing::info!(version = env!("CARGO_PKG_VERSION"), repository = self.repository.name(), "started");
        for smtp in config.smtp.values() {
            tracing::info!(
                processor = &**smtp.name(),
                to = smtp.gateway_list().as_deref().unwrap_or("each domain's MX"),
                "delivering"
            );
        }
        let file = self.loader.file.as_deref().map(std::path::absolute).transpose()?;
        let environment = self.loader.environment.harmless();
        if let Ok(served) = serde_json::to_string(&Loader { file, environment, ..self.loader.clone() }) {
            self.repository.set(SERVED, served).await?;
        }
        let mut background = background::start(self).await;
        let (spool, clock) = (self.spool.clone(), self.repository.clock().clone());
        self.pickup
            .spawn(Pickup { config: self.config.subscribe(), spool, clock }.start(self.stop_pickup.clone()).await);
        if let Some(listener) = web {
            tracing::info!(url = format!("http://{}/", listener.local_addr()?), "serving HTTP");
            let relay = http::Relay {
                config: self.config.subscribe(),
                repository: self.repository.clone(),
                journal: self.journal.clone(),
                scheduler: self.scheduler.clone(),
                spool: self.spool.clone(),
                addresses: sockets.addresses(),
            };
            background.spawn(http::serve(listener, relay));
        }
        for (address, listener) in sockets.addresses().into_iter().zip(&config.listeners) {
            tracing::info!(%address, tls = listener.tls.as_str(), "listening");
        }
        self.inbound.listen(sockets);
        Ok(background)
    }

    async fn stop_accepting(&self) {
        self.stop_pickup.cancel();
        self.pickup.close();
        let _ = timeout(CLIENT_GRACE, async { tokio::join!(self.inbound.stop(), self.pickup.wait()) }).await;
    }

    async fn drain(&self, limit: Duration) {
        let drained = async {
            self.stop_accepting().await;
            self.scheduler.run_dry().await;
        };
        match timeout(limit, drained).await {
            Ok(()) => tracing::info!("drained; no mail is due"),
            Err(_) => tracing::warn!("the time to drain is over; mail that is still due stays in the repository"),
        }
    }

    async fn close(&self) {
        self.outbound.close_idle(true);
        let leave = async {
            self.journal.save_activity(&self.repository).await;
            self.spool.save_counts().await?;
            self.repository.leave().await?;
            self.repository.fold_tallies().await?;
            self.repository.close().await
        };
        // The next start, or another relay, does the same.
        if !matches!(timeout(Duration::from_secs(5), leave).await, Ok(Ok(()))) {
            tracing::warn!("could not tidy the repository; no mail is lost");
        }
        tracing::info!("stopped");
        self.logging.flush();
    }
}

/// Does nothing unless systemd started us.
fn notify(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(states);
}
