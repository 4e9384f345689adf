//! The real scheduler and repository on simulated time, with a scripted network.

mod blame;
mod five_days;
mod network;

use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use super::Scheduler;
use crate::config::{Config, Location};
use crate::mail::{Address, Envelope, QueueId};
use crate::repository::{Repository, Role, Selection, View, ViewRow};
use crate::spool::example_mail;
use network::Network;

const JAMES: &str = "[retry]\nthreads = 8\ndelay_time = '4*15 minutes, 3*1 hour, 3*4 hours'\n";

struct World {
    folder: TempDir,
    config: Arc<Config>,
    network: Arc<Network>,
    scheduler: Arc<Scheduler>,
}

impl World {
    async fn start(config: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let config = Arc::new(Config::from_text(config).unwrap());
        let network = Arc::new(Network::new());
        Self { scheduler: Self::boot(&folder, &config, &network).await, folder, config, network }
    }

    async fn boot(folder: &TempDir, config: &Arc<Config>, network: &Arc<Network>) -> Arc<Scheduler> {
        let location = Location::Sqlite(folder.path().join("respool.db"));
        let repository = Arc::new(Repository::open(&location, Role::Installer, network.clock.clone()).await.unwrap());
        network.state.lock().repository = Some(repository.clone());
        Scheduler::start(config.clone(), repository, network.clone(), Arc::default()).await.unwrap()
    }

    async fn switch_off_for(&mut self, time: Duration) {
        self.scheduler.stop().await;
        sleep(time).await;
        self.scheduler = Self::boot(&self.folder, &self.config, &self.network).await;
    }

    async fn reload(&mut self, config: &str) {
        self.config = Arc::new(Config::from_text(config).unwrap());
        self.scheduler.reconfigure(self.config.clone()).await.unwrap();
    }

    fn take_down(&self, domain: &str, time: Duration) {
        self.network.state.lock().down_until.insert(domain.into(), Instant::now() + time);
    }

    async fn submit(&self, to: &[&str]) -> QueueId {
        self.submit_from("sender@home.test", to).await
    }

    async fn submit_from(&self, sender: &str, to: &[&str]) -> QueueId {
        let envelope = Envelope { sender: Address::parse(sender, ""), ..Envelope::default() };
        let mail = example_mail(&self.config, envelope, to, "Subject: x\r\n\r\n", self.network.clock.now());
        let id = mail.message.id.clone();
        self.scheduler.enqueue(mail).await.unwrap();
        id
    }

    async fn rows(&self, view: View) -> Vec<ViewRow> {
        let page = self.scheduler.repository.page(view, &Selection::default(), None, u32::MAX).await.unwrap();
        page.into_iter().map(|(_, row)| row).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn james_own_example_retries_at_its_minutes_whoever_is_at_fault() {
    for (to, outage) in [("full-1@a.test", Duration::ZERO), ("b@a.test", Duration::from_hours(99))] {
        let world = World::start(JAMES).await;
        let started = Instant::now();
        world.take_down("a.test", outage);

        world.submit(&[to]).await;
        sleep(Duration::from_mins(961)).await;

        let tries = world.network.state.lock().tries[to].clone();
        let minutes: Vec<u64> = tries.iter().map(|at| (*at - started).as_secs() / 60).collect();
        assert_eq!(minutes, [0, 15, 30, 45, 60, 120, 180, 240, 480, 720, 960]);
        assert_eq!(world.rows(View::Dead).await[0].text("cause"), "exhausted");
    }
}

#[tokio::test(start_paused = true)]
async fn a_week_switched_off_does_not_empty_the_queue() {
    let mut world = World::start(JAMES).await;
    world.take_down("a.test", Duration::from_hours(7 * 24) + Duration::from_mins(10));
    for number in 0..20 {
        world.submit(&[&format!("n-{number}@a.test")]).await;
    }

    world.switch_off_for(Duration::from_hours(7 * 24)).await;
    sleep(Duration::from_hours(1)).await;

    assert_eq!(world.rows(View::Dead).await.len(), 0);
    assert_eq!(world.network.state.lock().deliveries.len(), 20);
}

#[tokio::test(start_paused = true)]
async fn mail_keeps_its_schedule_when_the_clock_goes_a_day_ahead_and_back() {
    const DAY: Duration = Duration::from_hours(24);
    for is_restarted in [false, true] {
        let mut world = World::start(JAMES).await;
        let clock = world.network.clock.clone();
        world.take_down("down.test", Duration::from_mins(5));
        clock.set(clock.now() + DAY);
        world.submit(&["full-1@a.test", "b@down.test"]).await;
        sleep(Duration::from_secs(1)).await;

        clock.set(clock.now() - DAY);
        if is_restarted {
            world.switch_off_for(Duration::ZERO).await;
        } else {
            world.scheduler.rewind().await.unwrap();
            world.scheduler.refresh(crate::repository::Scope::Everything).await.unwrap();
        }
        sleep(Duration::from_mins(31)).await;

        let state = world.network.state.lock();
        assert_eq!(state.tries["full-1@a.test"].len(), 3);
        assert!(state.deliveries.contains_key("b@down.test"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_panics_its_task_is_given_up_and_stops_nothing_else() {
    let world = World::start("[retry]\ndelay_time = '2*1m'").await;

    world.submit(&["poison@a.test"]).await;
    world.submit(&["b@a.test"]).await;
    sleep(Duration::from_secs(1)).await;
    assert!(world.network.state.lock().deliveries.contains_key("b@a.test"));

    sleep(Duration::from_mins(3)).await;
    assert!(world.rows(View::Dead).await[0].text("last_error").contains("internal error"));
}

#[tokio::test(start_paused = true)]
async fn mail_whose_caller_is_cancelled_during_the_commit_is_still_sent() {
    let world = World::start(JAMES).await;

    futures_util::FutureExt::now_or_never(world.submit(&["b@a.test"]));
    sleep(Duration::from_secs(1)).await;
    world.scheduler.refresh(crate::repository::Scope::Everything).await.unwrap();
    sleep(Duration::from_secs(1)).await;

    assert_eq!(world.network.state.lock().deliveries["b@a.test"].len(), 1);
}
