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
async fn new_events_go_at_once_however_many_have_been_refused() {
    let endpoint = Endpoint::start().await;
    endpoint.state().refuses = Some("@refused.test");
    let relay = Relay::to(&Hop::down()).more(&endpoint.hook("events = 'accepted'")).start().await;
    relay.submit_many(200, "refused.test").await;
    until("each to have had a try", || endpoint.state().refused.len() >= 200).await;

    relay.submit(&["b@example.test"]).await;

    endpoint.events(1).await;
    assert_eq!(endpoint.state().taken[0].headers["user-agent"], concat!("respool/", env!("CARGO_PKG_VERSION")));
}

#[tokio::test]
async fn retry_after_is_obeyed() {
    let endpoint = Endpoint::start().await;
    endpoint.state().retry_after = Some("3");
    let relay = Relay::to(&Hop::down()).more(&endpoint.hook("events = 'accepted'")).start().await;
    relay.submit(&["a@example.test"]).await;
    relay.logs("HTTP 429").await;

    relay.submit(&["b@example.test"]).await;

    endpoint.events(2).await;
    let second_of =
        |headers: &std::collections::HashMap<String, String>| headers["webhook-timestamp"].parse::<u64>().unwrap();
    let state = endpoint.state();
    assert!(second_of(&state.taken[0].headers) >= second_of(&state.refused[0].headers) + 3);
}

#[tokio::test]
async fn a_hook_that_works_loses_nothing_of_a_burst() {
    let endpoint = Endpoint::start().await;
    let mut relay = Relay::to(&Hop::down()).more(&endpoint.hook("events = 'accepted'")).start().await;
    relay.stop().await;
    let burst = "with recursive event(n) as (select 1 union all select n + 1 from event where n < 120000)
        insert into spool_event select hook, n, n, n, unixepoch() * 1000, 0, n from spool_hook, event";
    relay.database().execute_batch(burst).unwrap();

    relay.start().await;

    until("some events", || endpoint.state().taken.len() >= 2000).await;
    assert_eq!(relay.sql("select dropped from spool_hook"), ["0"]);
}

#[tokio::test]
async fn a_command_that_runs_too_long_is_ended_with_its_children() {
    let hook = "[[hook]]\ncommand = ['sh', '-c', 'sleep 600 & echo $! >> child; wait']\nevents = 'accepted'";
    let mut relay = Relay::to(&Hop::down()).more(hook).start().await;
    relay.submit(&["b@example.test"]).await;

    relay.logs("it did not end in 15 seconds").await;
    relay.stop().await;

    for child in std::fs::read_to_string(relay.path("child")).unwrap().lines() {
        let command_line = format!("/proc/{child}/cmdline");
        until("the child to end", || std::fs::read(&command_line).unwrap_or_default().is_empty()).await;
    }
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
