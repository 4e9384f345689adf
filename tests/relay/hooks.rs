//! Events and alerts.

use serde_json::Value;

use crate::support::*;

const ALL: &str = "events = ['accepted', 'deferred', 'delivered', 'failed']";
const SECRET: &str = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";

#[tokio::test]
async fn events_carry_the_history_row_and_survive_a_kill() {
    let hop = Hop::start().once("RCPT TO:<b@", "450 4.2.0 later").on("RCPT TO:<gone", "550 5.1.1 <!channel>");
    let endpoint = Endpoint::start().await;
    endpoint.state().refuses = Some("");
    let mut relay = Relay::to(&hop).delay_time("10ms").more(&endpoint.hook(ALL)).start().await;
    relay.submit(&["b@example.test", "gone@example.test"]).await;
    hop.mails(2).await;
    relay.drained().await;
    assert_lacks(relay.says("status", "hook 1 (127.0.0.1) has been failing").await, "private-path");

    relay.kill();
    endpoint.state().refuses = None;
    relay.start().await;

    let mut events = endpoint.events(5).await;
    events.sort_by_key(|event| event["type"].to_string());
    let kinds: Vec<&Value> = events.iter().map(|event| &event["type"]).collect();
    assert_eq!(kinds, ["accepted", "accepted", "deferred", "delivered", "failed"]);
    assert_eq!(events[3]["data"], relay.json("history --recipient b@example.test").await[0]);
    assert_lacks(events[4]["text"].as_str().unwrap(), "<!channel>");
    let first_id = endpoint.state().refused[0].headers["webhook-id"].clone();
    assert!(endpoint.state().taken.iter().any(|post| post.headers["webhook-id"] == first_id));
    relay.says("status", "Mail is flowing.").await;
    assert_lacks(relay.log(), "private-path");
}

#[tokio::test]
async fn an_event_that_is_always_refused_holds_up_no_other_and_a_command_gets_its_body() {
    let endpoint = Endpoint::start().await;
    endpoint.state().refuses = Some("n0@");
    let script = "[[hook]]\ncommand = ['tee', '-a', 'a file; true']\nevents = 'failed'";
    let plan = Relay::to(&Hop::down()).more("[processor.error]\nbounce = false");
    let relay = plan.more(&endpoint.hook("events = 'accepted'")).more(script).start().await;
    relay.submit_many(20, "example.test").await;
    assert_eq!(endpoint.events(19).await.len(), 19);

    relay.run("queue fail --recipient n7@*").await.ok();

    let written = || serde_json::from_slice::<Value>(&std::fs::read(relay.path("a file; true")).ok()?).ok();
    until("the command to run", || written().is_some()).await;
    assert_eq!(written().unwrap()["data"]["outcome"], "failed");
}

#[tokio::test]
async fn an_alert_comes_once_when_trouble_has_lasted_and_once_when_it_clears() {
    let (hop, endpoint, patient) = (Hop::down(), Endpoint::start().await, Endpoint::start().await);
    let mut relay = Relay::to(&hop).more(&endpoint.hook("after = '1s'")).more(&patient.hook("")).start().await;
    relay.submit(&["b@example.test"]).await;
    assert_has(endpoint.events(1).await[0]["text"].as_str().unwrap(), "Mail is stuck. outbound");
    relay.shows("select sum(is_alerted) from spool_hook", &["1"]).await;
    relay.kill();
    relay.start().await;

    hop.come_up();
    relay.run("destination retry --all").await.ok();

    let events = endpoint.events(2).await;
    assert_eq!(events.iter().map(|event| &event["data"]["health"]).collect::<Vec<_>>(), ["stuck", "ok"]);
    assert!(patient.state().taken.is_empty());
}

#[tokio::test]
async fn an_alert_comes_while_nothing_can_be_written() {
    let (hop, endpoint) = (Hop::start(), Endpoint::start().await);
    let limit = ["sh", "-c", "trap '' XFSZ; ulimit -f 4000; exec \"$@\"", "sh"];
    let relay = Relay::to(&hop).more(&endpoint.hook("after = '0s'")).under(&limit).start().await;
    relay.run("destination pause outbound").await.ok();
    let message = MESSAGE.to_owned() + &"some text\r\n".repeat(10_000);
    while relay.client().await.send("a@example.test", &["b@example.test"], &message).await.is_ok() {}

    assert_eq!(endpoint.events(1).await[0]["data"]["health"], "down");
    relay.says("status", "cannot be written").await;
}

#[tokio::test]
async fn a_bad_hook_is_refused_without_showing_its_secrets() {
    for (lines, advice) in [
        ("events = 'alert'", "needs a url or a command"),
        ("url = 'ftp://a.test/hidden'", "must begin with https://"),
        ("command = '/bin/page hidden'", "write it as a list"),
        ("url = 'http://127.0.0.1:1/'\nsecret = 'hidden!'", "base64"),
        ("url = 'http://127.0.0.1:1/'\nevents = 'failed'\nafter = '1m'", "only for a hook whose events"),
    ] {
        let error = Relay::to(&Hop::down()).more(&format!("[[hook]]\n{lines}")).prepare().run("check").await.failed(2);
        assert!(error.contains(advice) && !error.contains("hidden"), "{error}");
    }
}

/// Runs the manual's application on each event.
const TRACK: &str = "import json, sys
for post in json.load(sys.stdin):
    receive(post['body'], post['headers'])";

#[tokio::test]
#[ignore = "needs Python's standardwebhooks"]
async fn the_manuals_application_verifies_events_and_tracks_bounces() {
    let (hop, endpoint) = (Hop::start().on("RCPT TO:<gone", "550 5.1.1 no"), Endpoint::start().await);
    let relay = Relay::to(&hop).more(&endpoint.hook(&format!("{ALL}\nsecret = '{SECRET}'"))).start().await;
    relay.send("a@example.test", &["b@example.test", "gone@example.test"], &MESSAGE.replace("Hello", "Grüße")).await;
    endpoint.events(4).await;
    let recipe = include_str!("../../docs/hooks.md").split("```python").nth(1).unwrap().split("```").next().unwrap();
    let (program, posts) = (format!("{recipe}\n{TRACK}"), serde_json::to_vec(&endpoint.state().taken).unwrap());
    let track = async |secret: &str| {
        run("env", &[&format!("HOOK_SECRET={secret}"), "/usr/bin/python3", "-c", &program], &posts).await
    };
    assert_eq!(track(SECRET).await.ok(), "gone@example.test bounced: 550 5.1.1 no\n");
    assert_has(track("whsec_AAAA").await.failed(1), "No matching signature");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_cluster_sends_one_alert_and_each_event_once() {
    let (server, hop, endpoint) = (Postgres::start("", &[]), Hop::down(), Endpoint::start().await);
    let hook = endpoint.hook("events = ['delivered', 'alert']\nafter = '1s'");
    let plan = Relay::to(&hop).retry(&format!("repository = '{}'", server.url)).more(&hook);
    let nodes = [plan.clone().start().await, plan.start().await];
    for node in &nodes {
        node.submit_many(10, "example.test").await;
    }
    endpoint.events(1).await;

    hop.come_up();
    nodes[0].run("destination retry --all").await.ok();
    endpoint.events(22).await;
    hop.falls_quiet().await;
    assert_eq!(endpoint.state().taken.len(), 22);

    server.crash();
    assert_eq!(endpoint.events(23).await[22]["data"]["health"], "down");
    server.resume();
    assert_eq!(endpoint.events(24).await[23]["data"]["health"], "ok");
}
