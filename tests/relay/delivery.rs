//! The main path: accept, deliver, retry.

use std::time::Duration;

use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn mail_arrives_unchanged_but_for_received_and_leaves_only_its_history() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).start().await;

    let id = relay.submit(&["b@example.test"]).await;

    let mail = hop.mail().await;
    assert_eq!((mail.from.as_str(), mail.below_received()), ("<ann@example.test>", MESSAGE));
    assert_has(&mail.data, &format!("from client.test ([127.0.0.1])\r\n\tby relay.test (respool) with ESMTP id {id};"));
    relay
        .shows("select id, outcome, reply from attempts", &[&format!("{id}|delivered|250 2.0.0 taken by the hop")])
        .await;
    assert_eq!(relay.sql("select (select count(*) from spool_message) + (select count(*) from (select id from spool_body union all select id from spool_chunk) as texts)"), ["0"]);
    relay.logs(&format!("delivered id={id}")).await;
    assert_has(relay.log(), &format!("accepted id={id}"));
}

#[tokio::test]
async fn each_recipient_has_its_own_result() {
    for features in [&["PIPELINING"][..], &[]] {
        let hop =
            Hop::start().offering(features).once("RCPT TO:<b@", "450 4.7.1 later").on("RCPT TO:<c@", "550 5.1.1 who?");
        let reports = Hop::start();
        let relay = Relay::to(&hop).delay_time("100ms").reports_to(&reports).start().await;

        relay.submit(&["a@example.test", "b@example.test", "c@example.test"]).await;

        assert_eq!(hop.recipients_of(2).await, ["a@example.test", "b@example.test"]);
        assert_eq!(
            relay.sql("select recipient, cause, attempts, last_error from dead_letters"),
            ["c@example.test|rejected|1|550 5.1.1 who?"]
        );
        assert_has(reports.mail().await.data, "Final-Recipient: rfc822; c@example.test");
    }
}

#[tokio::test]
async fn a_short_schedule_plays_out_into_the_error_processor() {
    let hop = Hop::start().once("RCPT", "450 4.0.0 first").on("RCPT", "451 4.0.0 last");
    let relay = Relay::to(&hop).delay_time("2*100ms, 300ms").more("[processor.error]\nbounce = false").start().await;

    relay.submit(&["b@example.test"]).await;

    relay
        .shows(
            "select cause, attempts, original_error, last_error from dead_letters",
            &["exhausted|4|450 4.0.0 first|451 4.0.0 last"],
        )
        .await;
    let tries = hop.heard("RCPT");
    for (pair, delay) in tries.windows(2).zip([99, 99, 299]) {
        assert!(pair[1] - pair[0] >= Duration::from_millis(delay));
    }
    assert_eq!(relay.sql("select outcome from attempts"), ["deferred", "deferred", "deferred", "failed"]);
}

#[tokio::test]
async fn a_built_in_timer_does_not_stretch_a_short_schedule() {
    let relay_hop = Hop::down();
    let relay = Relay::to(&relay_hop).delay_time("3*100ms").more("[processor.error]\nbounce = false").start().await;

    relay.submit(&["b@example.test"]).await;

    // The built-in pauses alone would add up to 70 seconds.
    relay.shows("select cause, attempts from dead_letters", &["exhausted|4"]).await;
}

#[tokio::test]
async fn stuck_mail_says_what_why_and_when() {
    let hop = Hop::start().on("RCPT", "450 4.2.0 greylisted");
    let relay = Relay::to(&hop).delay_time("4*15 minutes, 3*1 hour, 3*4 hours").start().await;

    relay
        .send(
            "ann@example.test",
            &["b@example.test"],
            "Subject: =?utf-8?q?Gr=C3=BC=C3=9Fe?=\r\nMessage-ID: <7@x>\r\n\r\n",
        )
        .await;

    let minutes = |column: &str| format!("(unixepoch({column}) - unixepoch(received_at)) / 60");
    let query = format!(
        "select subject, message_id, state, attempts, reason, {}, {} from stuck_mail",
        minutes("next_attempt_at"),
        minutes("gives_up_at")
    );
    relay.shows(&query, &["Grüße|7@x|waiting|1|deferred: 450 4.2.0 greylisted|15|960"]).await;
    assert_eq!(relay.sql("select destination, state, queued from destinations"), [format!("{}|up|1", hop.address)]);
}

#[tokio::test]
async fn dots_survive_at_the_start_in_the_middle_and_at_the_end() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).start().await;
    // Long enough for dots to fall on the edges of chunks too.
    let message = format!(
        "{}.\r\n..\r\n.x\r\n{}.x\r\n..\r\n.\r\n",
        MESSAGE.strip_suffix("A body.\r\n").unwrap(),
        "...........\r\n".repeat(60_000)
    );

    relay.send("ann@example.test", &["b@example.test"], &message).await;

    assert!(hop.mail().await.below_received() == message);
}

#[tokio::test]
async fn what_one_host_defers_the_next_takes() {
    let (first, second) = (Hop::start().on("RCPT TO:<b@", "450 4.2.0 not here"), Hop::start());
    let dead = Hop::down();
    let relay =
        Relay::through(&format!("['{}', '{}', '{}']", dead.address, first.address, second.address)).start().await;

    relay.submit(&["a@example.test", "b@example.test"]).await;

    relay.drained().await;
    assert_eq!([first.recipients_of(1).await, second.recipients_of(1).await], [["a@example.test"], ["b@example.test"]]);
}

#[tokio::test]
async fn a_421_before_data_leaves_every_recipient_owed() {
    let (first, second) = (Hop::start().on("RCPT TO:<b@", "421 4.3.0 closing"), Hop::start());
    let relay = Relay::through(&format!("['{}', '{}']", first.address, second.address)).start().await;

    relay.submit(&["a@example.test", "b@example.test"]).await;

    assert_eq!(second.recipients_of(1).await, ["a@example.test b@example.test"]);
    assert!(first.state().mails.is_empty());
}

#[tokio::test]
async fn a_deferral_stands_when_the_next_host_is_down() {
    let (first, second) = (Hop::start().on("RCPT", "450 4.2.0 later"), Hop::down());
    let relay = Relay::through(&format!("['{}', '{}']", first.address, second.address)).start().await;

    relay.submit(&["a@example.test"]).await;

    relay.shows("select attempts, reason from stuck_mail", &["1|deferred: 450 4.2.0 later"]).await;
}

#[tokio::test]
async fn connections_are_reused_also_after_a_refusal() {
    let hop = Hop::start().on("RCPT TO:<n1@", "450 4.2.0 later").once("DATA", "451 4.3.0 later");
    let relay = Relay::to(&hop).outbound("connections = 1").start().await;

    relay.submit_many(10, "example.test").await;

    hop.mails(8).await;
    assert_eq!(hop.heard("CONNECT").len(), 1);
}

#[tokio::test]
async fn a_stale_connection_is_replaced_at_no_charge() {
    let hop = Hop::start().once("DOT", "250 2.0.0 ok\r\n421 4.4.2 idle too long").times(1, "MAIL FROM:<second", CLOSE);
    let relay = Relay::to(&hop).delay_time("1h").start().await;

    for sender in ["first@example.test", "between@example.test", "second@example.test"] {
        relay.send(sender, &["b@example.test"], MESSAGE).await;
        relay.drained().await;
    }

    assert_eq!(relay.sql("select outcome from attempts"), ["delivered"; 3]);
}

#[tokio::test]
async fn the_schedule_carries_on_after_a_kill() {
    let hop = Hop::start().once("RCPT", "450 4.2.0 later");
    let mut relay = Relay::to(&hop).delay_time("1500ms").start().await;
    relay.submit(&["b@example.test"]).await;
    relay.shows("select count(*) from attempts where outcome = 'deferred'", &["1"]).await;

    relay.kill();
    relay.start().await;

    hop.mail().await;
    let tries = hop.heard("RCPT");
    assert!(tries[1] - tries[0] >= Duration::from_millis(1499));
}

#[tokio::test]
async fn sigterm_lets_final_dots_finish_on_both_sides() {
    let hop = Hop::start().once("DOT", HANG);
    let mut relay = Relay::to(&hop).start().await;
    relay.submit(&["going@example.test"]).await;
    hop.hears("DOT", 1).await;
    let (mut idle, mut sending) = (relay.client().await, relay.client().await);
    sending.dialog("> MAIL FROM:<>\n< 250\n> RCPT TO:<coming@example.test>\n< 250\n> DATA\n< 354").await;

    relay.signal(Signal::TERM);

    idle.dialog("< 421 4.3.2").await;
    sending.dialog("> Subject: late\n> .\n< 250 2.0.0 Ok: queued as\n< 421").await;
    hop.wake();
    relay.ended().await;
    assert_eq!(relay.sql("select recipient, state, attempts from queue"), ["coming@example.test|waiting|0"]);
}

#[tokio::test]
async fn history_and_dead_letters_are_pruned() {
    let hop = Hop::start().on("RCPT TO:<c@", "550 5.1.1 who?");
    let relay = Relay::to(&hop).retry("history = '1s'").more("[processor.error]\nkeep = '1s'").start().await;

    relay.submit(&["b@example.test", "c@example.test"]).await;

    relay.logs("dead letter").await;
    relay.shows("select (select count(*) from attempts), (select count(*) from dead_letters), (select count(*) from (select id from spool_body union all select id from spool_chunk) as texts)", &["0|0|0"]).await;
}

#[tokio::test]
async fn serve_needs_no_config_file() {
    let (hop, place) = (Hop::start(), Relay::through("[]").prepare());
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_respool"));
    command
        .args(["serve", "--listen", "127.0.0.1:0", "--gateway", &hop.address.to_string()])
        .env("RESPOOL_CONFIG", "/dev/null");
    command
        .args(["--repository", "respool.db"])
        .current_dir(place.path(""))
        .stderr(std::fs::File::create(place.path("log")).unwrap());
    let _relay = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
    place.logs("listening").await;

    let mut client = Client::greeted(place.logged_port("listening")).await.unwrap();
    client.send("ann@example.test", &["b@example.test"], MESSAGE).await.unwrap();

    assert_eq!(hop.mail().await.below_received(), MESSAGE);
    assert_has(place.log(), place.path("respool.db").canonicalize().unwrap().to_str().unwrap());
}
