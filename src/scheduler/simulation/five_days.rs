//! Outages, greylisting, failover, a rate, restarts, reloads, clock jumps and an operator, all at once.

use std::collections::HashSet;

use super::network::TIMER;
use super::*;
use crate::admin::{Admin, Order};
use crate::clock::Timestamp;
use crate::queue::Command;
use crate::repository::Store;

const JAMES_TOTAL: Duration = Duration::from_hours(16);
const PER_HOUR: usize = 4;
const DOMAINS: [&str; 8] =
    ["a.test", "b.test", "c.test", "d.test", "healthy.test", "slow.test", "metered.test", "moving.test"];
const KINDS: [&str; 9] = ["plain", "plain", "plain", "plain", "grey", "grey", "full", "unknown", "second"];

/// A reload moves the mail of one domain to the metered gateway, or back.
fn config(has_moved: bool) -> String {
    let metered = if has_moved { "['*@metered.test', '*@moving.test']" } else { "'*@metered.test'" };
    format!(
        "{JAMES}{TIMER}[processor.metered]\ngateway = 'hop.test'\nrate = '{PER_HOUR}/hour'\n\
         [[route]]\nrecipient = {metered}\nprocessor = 'metered'"
    )
}

#[derive(Default)]
struct Ledger {
    submitted: Vec<(String, Instant)>,
    /// The operator did something to these, or deleted them.
    touched: HashSet<String>,
    deleted: HashSet<String>,
    replayed: Vec<String>,
}

#[tokio::test(start_paused = true)]
async fn every_recipient_ends_once_and_every_limit_holds() {
    for seed in 1..=3 {
        let mut world = World::start(&config(false)).await;
        let mut random = fastrand::Rng::with_seed(seed);
        let ledger = five_days(&mut world, &mut random).await;
        command(&world, Store::Queue, Command::Release, None).await;
        sleep(4 * JAMES_TOTAL).await;
        while !world.rows(View::Queue).await.is_empty() && ledger.submitted[0].1.elapsed().as_secs() < 30 * 86_400 {
            sleep(JAMES_TOTAL).await;
        }

        let queued = world.rows(View::Queue).await;
        let dead = world.rows(View::Dead).await;
        let state = world.network.state.lock();
        assert!(queued.is_empty(), "seed {seed}: {queued:?}");
        assert_eq!(state.attempts_in_a_pause, [""; 0], "seed {seed}");
        for (to, at) in &ledger.submitted {
            let count = |list: &[String]| list.iter().filter(|address| *address == to).count();
            let copies = state.deliveries.get(to).map_or(0, Vec::len);
            let failures = dead.iter().filter(|row| row.text("recipient") == to).count();
            let ends = copies + failures;
            // Mail that is deleted on its way may still arrive.
            assert!(ends == 1 || (ends == 0 && ledger.deleted.contains(to)), "seed {seed}: {to} ended {ends} times");
            let expected = failures..=failures + count(&ledger.replayed);
            assert!(expected.contains(&count(&state.reported)), "seed {seed}: reports about {to}");
            if to.ends_with("healthy.test") {
                assert!(state.tries[to][0] - *at < Duration::from_secs(5), "seed {seed}: {to} was starved");
            }
        }
        let exhausted: Vec<&ViewRow> = dead.iter().filter(|row| row.text("cause") == "exhausted").collect();
        for row in &exhausted {
            let to = row.text("recipient");
            let age = row.time("failed_at").unwrap().since(row.time("received_at").unwrap());
            // A retry by hand, and a move to another hop, each bring an attempt forward.
            let was_hurried = ledger.touched.contains(to) || to.ends_with("moving.test");
            assert!(age >= JAMES_TOTAL || was_hurried, "seed {seed}: given up early: {row:?}");
        }
        let mut sends: Vec<Timestamp> = state.gateway_messages.clone();
        sends.sort();
        assert!(sends.windows(PER_HOUR + 1).all(|run| run[PER_HOUR].since(run[0]) >= Duration::from_hours(1)));

        assert!(exhausted.iter().any(|row| row.text("last_error") == "unreachable"), "seed {seed} is too tame");
        assert!(dead.iter().any(|row| row.text("cause") == "operator") && sends.len() > 50, "seed {seed} is too tame");
    }
}

async fn five_days(world: &mut World, random: &mut fastrand::Rng) -> Ledger {
    let end = Instant::now() + Duration::from_hours(5 * 24);
    let mut ledger = Ledger::default();
    while Instant::now() < end {
        // A delay runs from its failure, so a step back just then would rightly shorten it.
        while world.network.state.lock().failures_in_flight > 0 {
            sleep(Duration::from_millis(70)).await;
        }
        let clock = world.network.clock.clone();
        let span = Duration::from_mins(random.u64(1..240));
        match random.u8(..40) {
            0 => clock.set(clock.now() + span * 8),
            1 => {
                clock.set(clock.now() - span);
                world.network.state.lock().gateway_messages.retain(|at| *at <= clock.now());
            }
            2 | 3 => world.switch_off_for(span).await,
            4..8 => world.take_down(DOMAINS[random.usize(..4)], span * 10),
            8..16 => world.take_down(DOMAINS[random.usize(..4)], span / 4),
            16..20 => world.reload(&config(random.bool())).await,
            _ => {}
        }
        let domain = DOMAINS[random.usize(..DOMAINS.len())];
        for domain in std::iter::repeat_n(domain, random.usize(1..8)).chain(["healthy.test"]) {
            // A message's other recipients may be at any domain that is not watched for starving.
            let others: Vec<&str> =
                (0..random.usize(..3)).map(|_| [domain, DOMAINS[random.usize(..4)]][random.usize(..2)]).collect();
            let first = ledger.submitted.len();
            let address =
                |(number, domain): (usize, &str)| format!("{}-{number}@{domain}", KINDS[random.usize(..KINDS.len())]);
            let to: Vec<String> = (first..).zip([domain].into_iter().chain(others)).map(address).collect();
            world.submit(&to.iter().map(String::as_str).collect::<Vec<_>>()).await;
            ledger.submitted.extend(to.into_iter().map(|to| (to, Instant::now())));
        }
        // While the new mail is still on its way.
        operate(world, random, &mut ledger).await;
        sleep(Duration::from_secs(random.u64(60..5400))).await;
    }
    ledger
}

/// Gives a random command about one queued recipient, or one dead letter.
async fn operate(world: &World, random: &mut fastrand::Rng, ledger: &mut Ledger) {
    let chosen = Command::ALL[random.usize(..Command::ALL.len())];
    let (store, view) =
        if chosen == Command::Replay { (Store::DeadLetters, View::Dead) } else { (Store::Queue, View::Queue) };
    let mut rows = world.rows(view).await;
    rows.retain(|row| !row.text("sender").is_empty() && !row.text("recipient").ends_with("healthy.test"));
    let Some(row) = random.choice(&rows) else { return };
    let to = row.text("recipient").to_owned();
    if chosen == Command::Retry {
        let mut state = world.network.state.lock();
        state.pauses.entry(row.text("destination").into()).and_modify(|pause| pause.until = Timestamp::MIN);
    }
    command(world, store, chosen, Some(to.clone())).await;
    match chosen {
        Command::Delete => drop(ledger.deleted.insert(to.clone())),
        Command::Replay => ledger.replayed.push(to.clone()),
        _ => {}
    }
    ledger.touched.insert(to);
}

async fn command(world: &World, store: Store, command: Command, recipient: Option<String>) {
    let admin = Admin { repository: world.scheduler.repository.clone(), config: world.config.clone(), journal: None };
    let order = Order::new(store, command);
    // A change leaves out mail of the very millisecond in which it begins.
    sleep(Duration::from_millis(1)).await;
    admin.change(&order, &Selection { recipient, ..Selection::default() }, |_| ()).await.unwrap();
    world.scheduler.refresh(crate::repository::Scope::Everything).await.unwrap();
}
