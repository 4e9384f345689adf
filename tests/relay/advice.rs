//! What the relay tells its operator must not mislead.

use crate::support::*;

#[tokio::test]
async fn probe_tries_the_envelope_of_stuck_mail_and_claims_only_the_steps_that_it_took() {
    let hop = Hop::start().on("MAIL FROM:<ann@", "451 4.7.1 not this sender");
    let relay = Relay::to(&hop).start().await;
    assert_has(relay.run("probe").await.ok(), "No sender or recipient was tried");

    relay.submit(&["b@example.test"]).await;
    relay.logs("deferred").await;

    assert_has(relay.run("probe").await.failed(1), "failed at the step \"sender\"");
    hop.behave();
    assert_has(relay.run("probe").await.ok(), "RCPT TO:<b@example.test>");
}

#[tokio::test]
async fn commands_go_by_the_flags_and_the_file_of_the_running_relay() {
    let hop = Hop::start();
    let flags = format!("exec \"$@\" --gateway {} --delay-time 7*11s", hop.address);
    let relay = Relay::to(&Hop::down()).under(&["sh", "-c", &flags, "sh"]).start().await;

    assert_has(relay.run("probe").await.ok(), &hop.address.to_string());
    assert_has(relay.run("schedule").await.ok(), "7*11s");
    respool(&["probe", "--repository", relay.path("respool.db").to_str().unwrap()], "").await.ok();
    assert_eq!(hop.heard("EHLO relay.test").len(), 2);
}

#[tokio::test]
async fn a_changed_password_file_is_picked_up_unasked_but_a_half_edited_config_is_not() {
    let hop = Hop::start().offering(&["AUTH PLAIN"]).on("AUTH PLAIN ann old", "535 5.7.8 wrong");
    let plan = Relay::to(&hop).outbound("tls = 'none'\nusername = 'ann'\npassword_file = 'password'");
    let relay = plan.file("password", "old\n").start().await;
    relay.submit(&["b@example.test"]).await;
    relay.logs("destination failing").await;

    std::fs::write(relay.path("respool.toml"), "half [").unwrap();
    std::fs::write(relay.path("password"), "new\n").unwrap();

    assert_eq!(hop.mail().await.login.unwrap(), "PLAIN ann new");
}

#[tokio::test]
async fn times_are_told_as_a_person_would() {
    let certificate = Certificate::ending_in(-3);
    let hop = Hop::start().with_tls(&certificate, false);
    let relay = Relay::to(&hop).trusting(&certificate).delay_time("2*8m").start().await;
    relay.submit(&["b@example.test"]).await;
    assert_has(relay.says("status", "it expired on 20").await, "the first gives up in 15 minutes");
}

#[tokio::test]
async fn a_key_is_suggested_only_if_it_is_like_the_one_written() {
    for (line, advice) in [("smarthost = 'a'", "lists the keys"), ("pasword = 'a'", "key is \"password\"")] {
        assert_has(Relay::to(&Hop::down()).outbound(line).prepare().run("check").await.failed(2), advice);
    }
}
