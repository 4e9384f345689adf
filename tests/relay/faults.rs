//! Each row of the fault table, and the failure timer.

use crate::support::*;

/// Sends one message, and expects it deferred with the destination in this state.
async fn expect(hop: Hop, outbound: &str, state: &str, error: &str) -> Relay {
    let relay = Relay::to(&hop).outbound(outbound).start().await;
    relay.submit(&["b@example.test"]).await;
    relay.shows("select state, attempts from queue", &["waiting|1"]).await;
    assert_eq!(
        relay.sql("select state, fault, unixepoch(next_probe_at) - unixepoch(failing_since) from destinations"),
        [state]
    );
    assert_has(&relay.sql("select reason from stuck_mail")[0], error);
    relay
}

#[tokio::test]
async fn trouble_on_the_way_in_is_the_networks_fault() {
    expect(Hop::down(), "", "failing|network|10", "Connection refused").await;
    expect(Hop::start().on("CONNECT", CLOSE), "", "failing|network|10", "before the greeting").await;
    expect(Hop::start().on("CONNECT", "HTTP/1.1 400 Bad Request"), "", "failing|network|10", "not SMTP").await;
    expect(Hop::start().on("EHLO", FLOOD), "", "failing|network|10", "more than 32768 bytes").await;
}

#[tokio::test]
async fn a_hop_that_turns_us_away_is_busy() {
    expect(Hop::start().on("CONNECT", "554 5.3.2 go away"), "", "failing|busy|30", "554 5.3.2 go away").await;
    expect(Hop::start().on("CONNECT", "421 4.3.2 later"), "", "failing|busy|30", "421").await;
    expect(Hop::start().on("MAIL", "421 4.7.0 slow down"), "", "failing|busy|30", "slow down").await;
}

#[tokio::test]
async fn a_wrong_setup_defers_whatever_the_code_and_is_logged_as_an_error() {
    let login = "tls = 'none'\nusername = 'u'\npassword = 'p'";
    let relay =
        expect(Hop::start().offering(&["AUTH PLAIN"]).on("AUTH", "535 5.7.8 no"), login, "failing|setup|60", "535")
            .await;
    relay.logs("ERROR destination failing").await;
    expect(Hop::start(), login, "failing|setup|60", "does not offer AUTH").await;
    expect(Hop::start(), "tls = 'required'", "failing|setup|60", "STARTTLS").await;
    expect(Hop::start().on("MAIL", "530 5.7.0 Authentication required"), "", "failing|setup|60", "530").await;
    expect(Hop::start().on("RCPT", "550 SMTP authentication is required"), "", "failing|setup|60", "550").await;
}

#[tokio::test]
async fn a_recipient_that_needs_a_login_holds_up_no_other() {
    for recipients in [["far@example.test", "near@example.test"], ["near@example.test", "far@example.test"]] {
        let hop = Hop::start().on("RCPT TO:<far", "530 5.7.0 Authentication required");
        let relay = Relay::to(&hop).start().await;

        relay.submit(&recipients).await;

        assert_eq!(hop.recipients_of(1).await, ["near@example.test"]);
        relay.shows("select recipient, state, attempts from queue", &["far@example.test|waiting|1"]).await;
        assert_eq!(relay.sql("select state from destinations"), ["up"]);
    }
}

#[tokio::test]
async fn a_hop_that_hangs_up_on_ehlo_gets_helo() {
    let mut was_ehlo = false;
    let hop = Hop::start().script(move |event, _| match std::mem::replace(&mut was_ehlo, event.starts_with("EHLO")) {
        true => Some(CLOSE.into()),
        false => was_ehlo.then(|| "500 unknown command".into()),
    });
    let relay = Relay::to(&hop).start().await;

    relay.submit(&["b@example.test"]).await;

    relay.shows("select outcome from attempts", &["delivered"]).await;
    assert_eq!(hop.heard("CONNECT").len(), 2);
}

#[tokio::test]
async fn a_used_up_quota_bounces_nothing() {
    expect(Hop::start().on("DOT", "550 5.4.5 Daily user sending quota exceeded"), "", "failing|quota|900", "550 5.4.5")
        .await;
}

#[tokio::test]
async fn silence_times_out_at_every_step() {
    let timeout = "timeout = '300ms'";
    expect(Hop::start().on("CONNECT", HANG), timeout, "failing|network|10", "timed out (300ms) before the greeting")
        .await;
    expect(
        Hop::start().with_tls(&Certificate::new(), false).on("HANDSHAKE", HANG),
        timeout,
        "failing|network|10",
        "TLS handshake",
    )
    .await;
    expect(Hop::start().on("DOT", HANG), timeout, "up||", "possibly delivered").await;
}

#[tokio::test]
async fn trouble_inside_a_transaction_is_the_destinations_only_when_it_repeats() {
    for (step, answer, count, fault) in [("RCPT", CLOSE, 3, "network"), ("DOT", "421 4.3.0 oops", 3, "network")] {
        let hop = Hop::start().on(step, answer);
        let relay = Relay::to(&hop).delay_time("1h").start().await;

        relay.submit_many(count + 2, "example.test").await;

        relay.shows("select fault from destinations", &[fault]).await;
        assert_eq!(relay.sql("select sum(attempts) from queue"), [count.to_string()]);
    }
}

#[tokio::test]
async fn plain_deferrals_never_pause_a_destination() {
    for (step, answer) in [("MAIL", "451 4.3.0 oops"), ("RCPT", "450 4.2.0 greylisted"), ("DOT", "452 4.3.1 full")] {
        let hop = Hop::start().on(step, answer);
        let relay = Relay::to(&hop).start().await;

        relay.submit_many(15, "example.test").await;

        relay.shows("select sum(attempts) from queue", &["15"]).await;
        // It defers everything, so it is failing, but no timer holds up the next message.
        assert_eq!(relay.sql("select state, next_probe_at from destinations"), ["failing|"]);
    }
}

#[tokio::test]
async fn other_permanent_replies_reject_at_once() {
    for (step, answer) in [
        ("MAIL", "553 5.1.8 no"),
        ("RCPT", "552 5.2.2 mailbox over quota"),
        ("RCPT", "550 5.7.1 RESOLVER.RST.AuthRequired; authentication required"),
        ("DATA", "554 no"),
        ("DOT", "571 no"),
    ] {
        let hop = Hop::start().once(step, answer);
        let relay = Relay::to(&hop).start().await;

        relay.submit(&["b@example.test"]).await;

        relay.shows("select cause, last_error from dead_letters", &[&format!("rejected|{answer}")]).await;
    }
}

#[tokio::test]
async fn a_recipient_cap_costs_no_attempt() {
    for answer in ["452 4.5.3 too many", "552 5.5.3 too many", "452 too many"] {
        let hop = Hop::start()
            .script(move |event, mail| (event.starts_with("RCPT") && mail.to.len() == 50).then(|| answer.into()));
        let relay = Relay::to(&hop).delay_time("1h").start().await;
        let all: Vec<String> = (0..120).map(|number| format!("n{number}@example.test")).collect();

        relay.submit(&all.iter().map(String::as_str).collect::<Vec<_>>()).await;

        assert_eq!(hop.recipients_of(3).await.join(" "), all.join(" "));
        relay.shows("select outcome, count(*) from attempts group by 1", &["delivered|120"]).await;
    }
}

#[tokio::test]
async fn a_hop_that_takes_few_connections_gets_few_and_no_pause() {
    let hop = Hop::start()
        .script(|event, mail| (event == "CONNECT" && mail.crowd > 2).then(|| "421 4.7.0 too many connections".into()));
    let relay = Relay::to(&hop).delay_time("1h").start().await;
    relay.run("destination pause outbound").await.ok();
    relay.submit_many(100, "example.test").await;

    relay.run("destination resume outbound").await.ok();

    relay.shows("select outcome, count(*) from attempts group by 1", &["delivered|100"]).await;
    let connections = hop.heard("CONNECT").len();
    assert!((3..20).contains(&connections), "{connections}");
}

#[tokio::test]
async fn mail_behind_a_failure_timer_is_not_charged_and_says_why_it_waits() {
    let hop = Hop::down();
    let mut relay = Relay::to(&hop).more("[retry.failure_timer]\ninitial = '1h'").start().await;
    relay.submit_many(5, "example.test").await;
    let query = "select sum(attempts), count(*) from stuck_mail where reason like 'destination failing (network): cannot connect%' \
                 and next_attempt_at > datetime('now', '+59 minutes') and state = 'waiting'";
    relay.shows(query, &["1|5"]).await;

    relay.kill();
    hop.come_up();
    relay.start().await;
    relay.submit(&["late@example.test"]).await;

    assert_eq!(relay.sql(query), ["1|6"]);
    assert!(hop.heard("CONNECT").is_empty());
}

#[tokio::test]
async fn a_failed_probe_changes_a_handful_of_rows_however_many_wait() {
    let hop = Hop::down();
    let mut relay = Relay::to(&hop).more("[retry.failure_timer]\ninitial = '200ms'\nmultiplier = 1").start().await;
    relay.run("destination pause outbound").await.ok();
    relay.submit(&["b@example.test"]).await;
    relay.stop().await;
    relay.multiply(100_000);
    let mut counters = String::from("create table tally as select 0 as changed;");
    for table in relay.sql("select name from sqlite_schema where type = 'table'") {
        for change in ["insert", "update", "delete"] {
            counters += &format!(
                "create trigger {change}_{table} after {change} on {table} begin update tally set changed = changed + 1; end;"
            );
        }
    }
    relay.database().execute_batch(&counters).unwrap();
    relay.start().await;

    relay.run("destination resume outbound").await.ok();
    until("ten probes", || relay.log().matches("destination failing").count() >= 10).await;
    relay.stop().await;

    let number = |query: &str| relay.sql(query)[0].parse::<u64>().unwrap();
    let (rows, probes) = (number("select changed from tally"), number("select count(*) from attempts"));
    assert!(rows <= 8 * probes, "{probes} probes changed {rows} rows");
    assert_eq!(number("select count(*) from stuck_mail"), 100_000);
}

#[tokio::test]
async fn recovery_frees_the_backlog_but_not_greylisted_mail() {
    let hop = Hop::start().on("RCPT TO:<grey@", "450 4.2.0 greylisted").on("RSET", CLOSE);
    let relay = Relay::to(&hop).delay_time("1h").more("[retry.failure_timer]\nmax = '20ms'").start().await;
    relay.submit(&["grey@example.test"]).await;
    relay.shows("select attempts from queue", &["1"]).await;
    let hop = hop.on("CONNECT", CLOSE);
    relay.submit_many(5, "example.test").await;
    relay.shows("select sum(attempts) from queue", &["6"]).await;

    hop.behave();
    relay.submit(&["new@example.test"]).await;

    relay.shows("select recipient, attempts from queue", &["grey@example.test|1"]).await;
    assert_eq!(hop.mails(6).await.len(), 6);
}

#[tokio::test]
async fn waiting_mail_is_exhausted_with_the_destinations_error() {
    let hop = Hop::down();
    let relay = Relay::to(&hop).delay_time("3*200ms").more("[processor.error]\nbounce = false").start().await;

    relay.submit_many(40, "example.test").await;

    relay
        .shows(
            "select count(*) from dead_letters where cause = 'exhausted' and last_error like 'cannot connect%'",
            &["40"],
        )
        .await;
    assert_ne!(relay.sql("select count(*) from dead_letters where attempts = 0"), ["0"]);
}

#[tokio::test]
async fn a_slow_destination_leaves_threads_for_the_others() {
    let (slow, quick) = (
        Hop::start().script(|event, mail| (event == "DOT" && mail.to[0].starts_with("<n")).then(|| HANG.into())),
        Hop::start(),
    );
    let route = "[[route]]\nrecipient = '*@quick.test'\nprocessor = 'quick'";
    let relay = Relay::to(&slow).retry("threads = 4").processor("quick", &quick).more(route).start().await;
    for _ in 0..6 {
        relay.submit(&["warm@slow.test"]).await;
    }
    relay.submit_many(10, "slow.test").await;
    slow.hears("DOT", 6 + 3).await;

    relay.submit(&["b@quick.test"]).await;

    quick.mail().await;
    assert_eq!(slow.heard("DOT").len(), 6 + 3);
}
