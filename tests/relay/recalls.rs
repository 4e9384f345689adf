//! What the operator holds, pauses, fails or deletes, and nothing else, is what stops.

use serde_json::{Value, json};

use crate::support::*;

/// A relay with mail for 60 domains on one host, which keeps its two connections waiting at the final dot.
async fn behind_a_slow_host() -> (Relay, Hop, Nameserver) {
    let hop = Hop::start().offering(&[]).on("DOT", HANG);
    let dns = Nameserver::start("* A 127.0.0.1").await;
    let plan = Relay::by_mx(&dns, &hop).outbound("connections = 2\nmta_sts = false");
    let relay = plan.more("[processor.error]\nbounce = false").start().await;
    crate::stalls::submit_to_domains(&relay, 60, MESSAGE).await;
    hop.hears("DOT", 2).await;
    relay.shows("select count(*) from queue where state = 'sending'", &["60"]).await;
    (relay, hop, dns)
}

#[tokio::test]
async fn no_transaction_begins_after_the_command_has_returned() {
    let case = async |(command, undo): (&str, Option<&str>)| {
        let (relay, hop, _dns) = behind_a_slow_host().await;

        let said = relay.run(command).await.ok();
        hop.behave();

        hop.falls_quiet().await;
        assert_eq!((hop.heard("MAIL").len(), hop.state().mails.len()), (2, 2), "{command}");
        if let Some(undo) = undo {
            relay.run(undo).await.ok();
            relay.drained().await;
            assert_eq!(hop.state().mails.len(), 60, "{command}");
        }
        said
    };
    let cases = [
        ("queue fail --all", None),
        ("queue delete --all --yes", None),
        ("queue hold --all", Some("queue release --all")),
        ("destination pause --all", Some("destination resume --all")),
    ];
    let said = futures_util::future::join_all(cases.map(case)).await;
    assert_has(&said[0], "58 recipients failed");
}

#[tokio::test]
async fn a_processor_that_delivers_by_mx_is_paused_as_a_whole() {
    let (hop, dns) = (Hop::start(), Nameserver::start("* A 127.0.0.1").await);
    let mut relay = Relay::by_mx(&dns, &hop).start().await;

    assert_has(relay.run("destination pause outbound").await.ok(), "outbound (every domain)");
    relay.submit(&["b@new.test"]).await;
    relay.stop().await;
    relay.start().await;
    relay.submit(&["b@newer.test"]).await;

    relay.shows("select count(*) from stuck_mail where reason = 'destination paused by the operator'", &["2"]).await;
    assert_eq!(relay.sql("select distinct state from destinations"), ["paused"]);
    assert_has(relay.run("status").await.ok(), "outbound (every domain): paused by the operator; 2 messages wait");
    assert_has(relay.run("destination resume new.test").await.failed(2), "paused as a whole");
    assert!(hop.heard("CONNECT").is_empty());
    relay.run("destination resume outbound").await.ok();
    hop.mails(2).await;
}

#[tokio::test]
async fn a_confirmed_change_reaches_only_the_mail_that_was_counted() {
    let hop = Hop::start().on("RCPT TO:<slow", HANG).on("RCPT", "450 4.2.0 later");
    let relay = Relay::to(&hop).http().start().await;
    let delete = async |body: Value| {
        let response = web().post(relay.url("/api/v1/queue/delete")).json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json::<Value>().await.unwrap())
    };
    relay.submit(&["first@example.test"]).await;
    relay.shows("select count(*) from stuck_mail", &["1"]).await;
    relay.submit(&["slow@example.test"]).await;
    let (_, stuck) = delete(json!({ "stuck": true, "dry_run": true })).await;
    let (_, old) = delete(json!({ "older_than": "2s", "dry_run": true })).await;

    relay.run("queue hold --recipient slow@*").await.ok();
    relay.shows("select count(*) from stuck_mail where age_seconds > 2", &["2"]).await;

    assert_eq!(delete(json!({ "older_than": "2s", "as_of": old["as_of"] })).await.1["changed"], old["changed"]);
    delete(json!({ "stuck": true, "as_of": stuck["as_of"] })).await;
    assert_eq!(relay.sql("select recipient from queue"), ["slow@example.test"]);
    assert_eq!(delete(json!({ "stuck": true, "as_of": "1s" })).await.0, 409);
}
