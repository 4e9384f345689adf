//! A recipient ends once, whatever the operator does meanwhile.

use std::collections::HashSet;

use crate::support::*;

async fn metrics(relay: &Relay) -> String {
    web().get(relay.url("/metrics")).send().await.unwrap().text().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn failing_everything_during_a_drain_gives_nobody_both_a_delivery_and_a_report() {
    const MESSAGES: usize = 1500;
    let hop = Hop::start();
    let relay = Relay::to(&hop).reports_to(&Hop::down()).start().await;
    relay.run("destination pause outbound").await.ok();
    futures_util::future::join_all(["a", "b", "c"].map(|domain| relay.submit_many(MESSAGES / 3, domain))).await;

    relay.run("destination resume outbound").await.ok();
    hop.hears("DOT", 20).await;
    relay.run("queue fail --sender ann@*").await.ok();

    relay.shows("select count(*) from queue where sender <> ''", &["0"]).await;
    let delivered: HashSet<String> = hop.recipients_of(0).await.into_iter().collect();
    let failed: HashSet<String> = relay.sql("select recipient from dead_letters").into_iter().collect();
    assert_eq!(delivered.intersection(&failed).count(), 0);
    assert_eq!(delivered.len() + failed.len(), MESSAGES);
    assert_eq!(relay.sql("select count(*) from queue"), [failed.len().to_string()]);
}

#[tokio::test]
async fn mail_in_flight_is_not_failed_even_once_it_is_held() {
    let hop = Hop::start().once("DOT", HANG);
    let relay = Relay::to(&hop).start().await;
    let id = relay.submit(&["b@example.test"]).await;
    hop.hears("DOT", 1).await;

    assert_eq!(relay.run(&format!("queue hold {id}")).await.ok(), "1 recipient held.\n");
    assert_eq!(relay.run(&format!("queue fail {id}")).await.ok(), "0 recipients failed.\n");

    hop.wake();
    relay.drained().await;
    assert_eq!(hop.recipients_of(1).await, ["b@example.test"]);
    assert_eq!(relay.sql("select count(*) from dead_letters"), ["0"]);
}

#[tokio::test]
async fn mail_that_waits_for_a_rate_gives_up_a_whole_schedule_after_its_next_try() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).delay_time("2*10m").outbound("rate = '1/day'").start().await;

    relay.submit_many(2, "example.test").await;

    let query = "select (unixepoch(gives_up_at) - unixepoch(next_attempt_at)) / 60 from stuck_mail \
                 where next_attempt_at > datetime('now', '+23 hours')";
    relay.shows(query, &["20"]).await;
}

#[tokio::test]
async fn a_change_from_the_command_line_is_logged_and_counted_by_the_relay() {
    let relay = Relay::to(&Hop::down()).http().more("[processor.error]\nbounce = false").start().await;
    let id = relay.submit(&["b@example.test"]).await;
    relay.logs("destination failing").await;

    relay.run(&format!("queue fail {id}")).await.ok();

    assert_has(metrics(&relay).await, "respool_recipients_total{outcome=\"failed\"} 1\n");
    assert_eq!(relay.json("status").await[0]["last_hour"]["failed"], 1);
    relay.logs(&format!("failed by the operator id={id}")).await;
}

#[tokio::test]
async fn a_result_for_deleted_mail_is_kept_as_an_attempt_and_not_counted() {
    let hop = Hop::start().once("DOT", HANG);
    let relay = Relay::to(&hop).http().start().await;
    let id = relay.submit(&["b@example.test"]).await;
    hop.hears("DOT", 1).await;

    relay.run(&format!("queue delete {id}")).await.ok();
    hop.wake();

    relay.shows("select outcome from attempts", &["delivered"]).await;
    assert_has(metrics(&relay).await, "respool_recipients_total{outcome=\"delivered\"} 0\n");
}
