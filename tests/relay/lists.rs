//! List files, for `allow` and for the conditions of rules and routes.

use std::fs;

use crate::support::*;

async fn is_accepted(relay: &Relay, from: &str, to: &str) -> bool {
    relay.client().await.send(from, &[to], MESSAGE).await.is_ok()
}

/// Replaces a file, and waits until the relay has read it.
pub async fn replace(relay: &Relay, name: &str, text: &str) {
    let count_loads = || relay.log().matches("loaded a changed file").count();
    let before = count_loads();
    fs::write(relay.path("new"), text).unwrap();
    fs::rename(relay.path("new"), relay.path(name)).unwrap();
    until("the file to be read", || count_loads() > before).await;
}

#[tokio::test]
async fn allow_file_replaces_the_default_and_follows_its_file() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).listener("allow_file = 'allowed'").file("allowed", "# nobody yet\n").start().await;
    assert!(!is_accepted(&relay, "a@x.test", "b@x.test").await);

    replace(&relay, "allowed", "\u{feff}10.0.0.0/8 \r\n\r\n127.0.0.1  # this machine").await;
    assert!(is_accepted(&relay, "a@x.test", "b@x.test").await);

    fs::write(relay.path("allowed"), "10.0.0.0/8\nprinter\n").unwrap();
    relay.says("status", "allowed:2").await;
    assert!(is_accepted(&relay, "a@x.test", "b@x.test").await);

    replace(&relay, "allowed", "10.0.0.0/8 # was 0.0.0.0/0").await;
    assert!(!is_accepted(&relay, "a@x.test", "b@x.test").await);
}

#[tokio::test]
async fn a_files_entries_add_to_the_written_ones_and_an_empty_list_matches_nothing() {
    let hop = Hop::start();
    let rules = "[[rule]]\nrecipient = 'written@x.test'\nrecipient_file = 'blocked'\nreject = '550 5.7.1 no'\n\
                 [[rule]]\nsender_file = 'empty'\nreject = '550 5.7.1 never'";
    let blocked = "Listed@X.test\r\n*@gone.test\r\nnews@*\r\n*-owner-*@x.test";
    let relay = Relay::to(&hop).more(rules).file("blocked", blocked).file("empty", "").start().await;

    for to in ["written@x.test", "listed@x.TEST", "any@gone.test", "news@y.test", "a-owner-b@x.test"] {
        assert!(!is_accepted(&relay, "a@x.test", to).await, "{to}");
    }
    for to in ["other@x.test", "any@notgone.test", "goodnews@y.test"] {
        assert!(is_accepted(&relay, "a@x.test", to).await, "{to}");
    }
}

#[tokio::test]
async fn each_condition_may_be_a_file() {
    for (key, entry) in [
        ("sender", "a@x.test"),
        ("recipient", "b@x.test"),
        ("from", "c@x.test"),
        ("user", "Ann"),
        ("client", "10.0.0.0/8"),
    ] {
        let rule = format!("[[rule]]\n{key}_file = 'list'\nreject = '550 5.7.1 listed'");
        let relay =
            Relay::through("'hop.test'").more(&rule).file("list", entry).file("mail", "From: c@x.test\n\n").prepare();

        let ran = relay.run("explain --sender a@x.test --recipient b@x.test --user ann --client 10.1.1.1 mail").await;

        assert_has(ran.out, "550 5.7.1 listed");
    }
}

#[tokio::test]
async fn queued_mail_follows_a_routes_changed_file() {
    let (down, other) = (Hop::down(), Hop::start());
    let plan =
        Relay::to(&down).processor("other", &other).more("[[route]]\nrecipient_file = 'moved'\nprocessor = 'other'");
    let relay = plan.delay_time("100*100ms").file("moved", "").start().await;
    relay.submit(&["b@x.test"]).await;

    replace(&relay, "moved", "*@x.test").await;

    assert_eq!(other.recipients_of(1).await, ["b@x.test"]);
}

#[tokio::test]
async fn a_bad_line_is_named_at_the_start() {
    for (key, text, problem) in [
        ("recipient", "a@x.test\nexample.org\n", "list:2"),
        ("recipient", "a@x.test b@x.test\n", "one entry on each line"),
        ("client", "10.0.0.0/33\n", "list:1"),
        ("sender", "a\0@\0x\0", "UTF-8"),
    ] {
        let rule = format!("[[rule]]\n{key}_file = 'list'\nhold = true");
        let relay = Relay::through("'hop.test'").more(&rule).file("list", text).prepare();

        assert_has(relay.run("check").await.failed(2), problem);
    }
}
