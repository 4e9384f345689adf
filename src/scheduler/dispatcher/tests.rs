use super::*;
use crate::mail::{Envelope, Message, QueueId};
use crate::queue::{Claim, NodeId, Token};
use crate::repository::{MessageStart, Upload};
use crate::retry::{Evidence, Policy, Symptom};

pub fn at(seconds: u64) -> Moment {
    static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    let elapsed = Duration::from_secs(seconds);
    Moment { wall: Timestamp::from_millis(1 << 40) + elapsed, steady: *START + elapsed }
}

pub fn domain(name: &str) -> Destination {
    Destination { processor: "outbound".into(), domain: name.into() }
}

pub fn delivery(destination: &Destination) -> Delivery {
    let message = Message::bare(QueueId::new(at(0).wall), Envelope::default(), 1, at(0).wall);
    Delivery {
        body: Upload::new(message.id.clone()).body(&MessageStart { header: "".into(), lines: "".into() }),
        message: Arc::new(message),
        destination: destination.clone(),
        claim: Claim { node: NodeId(1), token: Token::fresh() },
        checked_at: at(0).steady,
        recipients: Vec::new(),
    }
}

fn dispatcher(threads: usize) -> Dispatcher {
    Dispatcher::new(Arc::new(Config::from_text(&format!("[retry]\nthreads = {threads}")).unwrap()), 1000)
}

/// Answers each claim as if the repository had endless mail, and gives the sends that start.
fn run(dispatcher: &mut Dispatcher, now: Moment) -> Vec<Turn> {
    let mut sends = Vec::new();
    while let Some(job) = dispatcher.next(now) {
        match job {
            Job::Claim { turn, count, .. } => {
                let deliveries = (0..count).map(|_| delivery(&turn.destination)).collect();
                dispatcher.claimed(&turn, Claimed { deliveries, next_due: Some(now.wall), ..Claimed::default() }, now);
            }
            Job::Send(turn, _) => sends.push(turn),
            _ => {}
        }
    }
    sends
}

pub fn case<'a>(turn: &'a Turn, evidence: &'a Evidence, policy: &'a Policy) -> Case<'a> {
    Case {
        retry_after: None,
        evidence,
        error: "said",
        attempt_kind: turn.attempt_kind,
        began_at: turn.started.wall,
        health: &turn.health,
        names: &Vec::new,
        last_deferral: None,
        policy,
        delay: Duration::MAX,
    }
}

fn finish(dispatcher: &mut Dispatcher, turn: &Turn, evidence: Evidence, now: Moment) {
    let config = dispatcher.config().clone();
    dispatcher.judge(turn, &case(turn, &evidence, &config.outbound.policy), false, now);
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

    assert_eq!(dispatcher.wake_at(at(0)), Some(at(10).wall));
    assert!(run(&mut dispatcher, at(9)).is_empty());
    assert_eq!(run(&mut dispatcher, at(10)).iter().map(Turn::is_test).collect::<Vec<_>>(), [true; 2]);
}

#[test]
fn nothing_starts_while_a_write_is_stalled_or_the_lease_has_lapsed() {
    let mut dispatcher = dispatcher(8);
    dispatcher.note_due(&domain("a"), at(0).wall, at(0));
    dispatcher.renew_lease(at(5).steady, at(0));

    dispatcher.stall();
    assert!(dispatcher.next(at(0)).is_none() && dispatcher.reserve(&domain("b"), 1, at(0)).is_none());
    dispatcher.unstall();
    assert!(dispatcher.next(at(6)).is_none());
    dispatcher.renew_lease(at(20).steady, at(6));
    assert_eq!(run(&mut dispatcher, at(6)).len(), 1);
}

#[test]
fn mail_that_arrives_while_stopping_is_given_back() {
    let mut dispatcher = dispatcher(8);
    let reservation = dispatcher.reserve(&domain("a"), 1, at(0)).unwrap();

    dispatcher.stop(at(0));
    dispatcher.fill(reservation, delivery(&domain("a")), at(0));

    assert!(matches!(dispatcher.next(at(0)), Some(Job::GiveBack(deliveries)) if deliveries.len() == 1));
    assert!(dispatcher.next(at(0)).is_none());
}

#[test]
fn overdue_sends_give_up_their_threads_within_a_bound_and_a_newcomer_does_not_wait_for_them_all() {
    let mut dispatcher = dispatcher(8);
    for number in 0..2000 {
        dispatcher.note_due(&domain(&format!("silent{number}")), at(0).wall, at(0));
    }
    assert_eq!(run(&mut dispatcher, at(0)).len(), 8);

    dispatcher.note_due(&domain("healthy"), at(0).wall, at(0));
    assert!(dispatcher.wake_at(at(0)) < Some(at(1).wall));
    assert!(run(&mut dispatcher, at(1)).iter().any(|turn| turn.destination == domain("healthy")));

    let later: usize = (2..300).map(|second| run(&mut dispatcher, at(second)).len()).sum();
    assert_eq!(16 + later, 1000 + 8);
}

#[test]
fn a_place_in_a_rate_is_offered_to_one_destination_at_a_time_and_in_order() {
    let mut dispatcher = dispatcher(8);
    let claim_in_vain = |dispatcher: &mut Dispatcher, second: u64| {
        let mut asked = Vec::new();
        while let Some(Job::Claim { turn, .. }) = dispatcher.next(at(second)) {
            let rate_room = RateRoom::NoneUntil(at(second + 10).wall);
            dispatcher.claimed(
                &turn,
                Claimed { rate_room, next_due: Some(at(0).wall), ..Claimed::default() },
                at(second),
            );
            asked.push(turn.destination);
        }
        asked
    };
    for number in 0..500 {
        dispatcher.note_due(&domain(&format!("d{number}")), at(0).wall, at(0));
    }

    assert_eq!(claim_in_vain(&mut dispatcher, 0).len(), 500);
    assert_eq!(claim_in_vain(&mut dispatcher, 10), [domain("d0")]);
    assert_eq!(claim_in_vain(&mut dispatcher, 20), [domain("d0")]);
}

#[test]
fn clients_are_held_back_for_a_quick_hop_and_not_for_a_dead_one() {
    for (evidence, is_held_back) in [(Evidence::Works, true), (Evidence::Fault(Symptom::Unreachable), false)] {
        let mut dispatcher = dispatcher(8);
        dispatcher.note_due(&domain("a"), at(0).wall, at(0));
        let turn = run(&mut dispatcher, at(0)).remove(0);
        finish(&mut dispatcher, &turn, evidence, at(0));

        while dispatcher.reserve(&domain("a"), 1, at(0)).is_some() {}

        assert_eq!(dispatcher.is_behind(at(0).steady), is_held_back);
        assert!(!dispatcher.is_behind(at(2).steady));
    }
}
