use std::time::Duration;

use super::*;
use crate::mail::{Envelope, Message, QueueId};
use crate::queue::{Claim, NodeId, Token};
use crate::repository::Body;
use crate::retry::{Evidence, Parties, Policy, Record, Symptom};

pub fn at(seconds: u64) -> Moment {
    static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    let elapsed = Duration::from_secs(seconds);
    Moment { wall: Timestamp::from_millis(1 << 40) + elapsed, steady: *START + elapsed }
}

pub fn domain(name: &str) -> Destination {
    Destination { processor: "outbound".into(), domain: name.into() }
}

pub fn delivery(destination: &Destination) -> Delivery {
    let message = Message::example(QueueId::new(at(0).wall), Envelope::default(), 1, at(0).wall);
    Delivery {
        body: Body::example(&message.id),
        message: Arc::new(message),
        destination: destination.clone(),
        claim: Claim { node: NodeId(1), token: Token::fresh() },
        recipients: Vec::new(),
    }
}

fn dispatcher(threads: usize) -> Dispatcher {
    Dispatcher::new(Arc::new(Config::from_text(&format!("[retry]\nthreads = {threads}")).unwrap()))
}

/// Answers each claim as if the repository had endless mail, and gives the sends that start.
fn run(dispatcher: &mut Dispatcher, now: Moment) -> Vec<Turn> {
    let mut sends = Vec::new();
    while let Some(job) = dispatcher.next(now) {
        match job {
            Job::Take { turn, count, .. } => {
                let deliveries = (0..count).map(|_| delivery(&turn.destination)).collect();
                dispatcher.taken(&turn, Taken { deliveries, next_due: Some(now.wall), ..Taken::default() }, now);
            }
            Job::Send(turn, _) => sends.push(turn),
            _ => {}
        }
    }
    sends
}

pub fn case<'a>(turn: &'a Turn, evidence: &'a Evidence, policy: &'a Policy) -> Case<'a> {
    Case {
        evidence,
        error: "said",
        errand: turn.errand,
        began_at: turn.started.wall,
        health: &turn.health,
        parties: &Parties::default,
        record: Record::Clean,
        is_gateway: true,
        policy,
        delay: Duration::MAX,
    }
}

fn finish(dispatcher: &mut Dispatcher, turn: &Turn, evidence: Evidence, now: Moment) {
    let config = dispatcher.config().clone();
    dispatcher.judge(turn, &case(turn, &evidence, &config.outbound.policy), now);
    dispatcher.sent(turn, now);
}

#[test]
fn destinations_take_turns() {
    let mut dispatcher = dispatcher(1);
    for name in ["a", "b", "c"] {
        dispatcher.note_due(&domain(name), at(0).wall, at(0));
    }

    let mut order = String::new();
    for _ in 0..6 {
        let [turn] = &run(&mut dispatcher, at(0))[..] else { panic!("one thread gives one send") };
        order += &turn.destination.domain;
        finish(&mut dispatcher, turn, Evidence::Nothing, at(0));
    }

    assert_eq!(order, "abcabc");
}

#[test]
fn one_busy_destination_leaves_a_quarter_of_the_threads() {
    let mut dispatcher = dispatcher(8);
    dispatcher.note_due(&domain("busy"), at(0).wall, at(0));
    for _ in 0..5 {
        run(&mut dispatcher, at(0)).iter().for_each(|turn| finish(&mut dispatcher, turn, Evidence::Works, at(0)));
    }

    assert_eq!(run(&mut dispatcher, at(0)).len(), 6);
    dispatcher.note_due(&domain("other"), at(0).wall, at(0));
    assert_eq!(run(&mut dispatcher, at(0))[0].destination, domain("other"));
}

#[test]
fn failing_destinations_sleep_and_then_probe_on_a_quarter_of_the_threads() {
    let mut dispatcher = dispatcher(8);
    for name in ["a", "b", "c", "d", "e"] {
        dispatcher.note_due(&domain(name), at(0).wall, at(0));
    }
    for turn in run(&mut dispatcher, at(0)) {
        finish(&mut dispatcher, &turn, Evidence::Fault(Symptom::Unreachable), at(0));
    }

    assert_eq!(dispatcher.wake_at(), Some(at(10).wall));
    assert!(run(&mut dispatcher, at(9)).is_empty());
    assert_eq!(run(&mut dispatcher, at(10)).iter().map(Turn::is_test).collect::<Vec<_>>(), [true; 2]);
}

#[test]
fn nothing_starts_while_a_write_is_stalled_or_the_lease_has_lapsed() {
    let mut dispatcher = dispatcher(8);
    dispatcher.note_due(&domain("a"), at(0).wall, at(0));
    dispatcher.renew_lease(at(5).steady, at(0));

    dispatcher.stall();
    assert!(dispatcher.next(at(0)).is_none() && !dispatcher.admit(&domain("b"), 1, at(0)));
    dispatcher.unstall();
    assert!(dispatcher.next(at(6)).is_none());
    dispatcher.renew_lease(at(20).steady, at(6));
    assert_eq!(run(&mut dispatcher, at(6)).len(), 1);
}

#[test]
fn mail_that_arrives_while_stopping_is_given_back() {
    let mut dispatcher = dispatcher(8);
    assert!(dispatcher.admit(&domain("a"), 1, at(0)));

    dispatcher.stop(at(0));
    dispatcher.arrived(&domain("a"), Some(delivery(&domain("a"))), at(0));

    assert!(matches!(dispatcher.next(at(0)), Some(Job::GiveBack(deliveries)) if deliveries.len() == 1));
    assert!(dispatcher.next(at(0)).is_none());
}
