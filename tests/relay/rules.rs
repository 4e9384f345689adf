//! What rules do, one thing at a time.

use crate::support::*;

fn rules(plan: Plan, all: &[&str]) -> Plan {
    all.iter().fold(plan, |plan, rule| plan.more(&format!("[[rule]]\n{rule}")))
}

#[tokio::test]
async fn a_refusal_comes_at_rcpt_if_it_can_and_a_discard_is_only_in_the_history() {
    let hop = Hop::start();
    let all = [
        "recipient = 'no@*'\nredirect = 'yes@example.test'",
        "recipient = 'no@example.test'\nreject = '450 4.7.1 not now'",
        "header = { Subject = '*größe*' }\nreject = '554 5.7.1 no such talk'",
        "name = 'noise'\nrecipient = 'noise@*'\ndiscard = true",
    ];
    let relay = rules(Relay::to(&hop), &all).start().await;
    let mut client = relay.client().await;
    let script = "> MAIL FROM:<a@example.test>\n< 250\n> RCPT TO:<\"NO\"@example.test>\n< 450 4.7.1 not now\n> DATA\n< 503\n> RSET\n< 250";
    client.dialog(script).await;
    let refused =
        client.send("a@example.test", &["b@example.test"], "Subject: =?utf-8?q?GR=C3=96=C3=9FE?=\r\n\r\n").await;
    assert_eq!(refused.unwrap_err(), "554 5.7.1 no such talk");

    relay.send("a@example.test", &["noise@example.test"], &(MESSAGE.to_owned() + &"large\r\n".repeat(100_000))).await;
    relay.submit(&["noise@example.test", "b@example.test"]).await;

    relay
        .shows("select outcome, rule from history order by 1", &["delivered|", "dropped|noise", "dropped|noise"])
        .await;
    assert_eq!(hop.recipients_of(1).await, ["b@example.test"]);
    assert_eq!(
        relay.sql("select count(*) from (select id from spool_body union all select id from spool_chunk) as texts"),
        ["0"]
    );
}

#[tokio::test]
async fn placeholders_break_neither_an_address_nor_a_header_nor_a_pattern() {
    let hop = Hop::start();
    let all = [
        "add_headers = { X-App = '{local}/{user}' }\nrewrite_sender = '{user}@first.test'",
        "rewrite_sender = '{local}@second.test'\nadd_headers = { x-app = 'later' }",
        "sender = '*@wild.test'\nunless = { from = '{local}@example.test' }\nreject = '550 5.7.1 no'",
    ];
    let relay = rules(Relay::to(&hop).outbound("rewrite_sender = 'relay@third.test'"), &all).start().await;
    relay.send("\"a b>, {user}@x\"@example.test", &["b@example.test"], MESSAGE).await;
    let mail = hop.mail().await;
    assert_eq!(mail.from, "<a_b___{user}_x@second.test>");
    assert_eq!(mail.fields("X-App"), ["\"a b>, {user}@x\"/"]);
    assert!(relay.client().await.send("*@wild.test", &["b@example.test"], MESSAGE).await.is_err());
}

#[tokio::test]
async fn a_days_count_outlasts_a_restart() {
    let hop = Hop::start();
    let rule = "over = '3 recipients/day'\nper = 'sender'\nreject = '452 4.7.1 enough'";
    let mut relay = rules(Relay::to(&hop), &[rule]).start().await;
    relay.submit(&["a@example.test", "b@example.test"]).await;
    relay.stop().await;
    relay.start().await;

    let script = "> MAIL FROM:<Ann@example.test>\n< 250\n> RCPT TO:<c@example.test>\n< 250\n> RCPT TO:<d@example.test>\n< 452 4.7.1";
    relay.client().await.dialog(script).await;
    relay.send("other@example.test", &["c@example.test", "d@example.test"], MESSAGE).await;
}

async fn priority_orders_the_queue(plan: impl Fn(Plan) -> Plan) {
    let all = ["recipient = 'high*'\npriority = 'high'", "recipient = 'low*'\npriority = 'low'"];
    for rate in ["", "rate = '1/20ms'"] {
        let hop = Hop::down();
        let relay = plan(rules(Relay::to(&hop).outbound("connections = 1").outbound(rate), &all)).start().await;
        for name in ["low", "normal", "high"].repeat(4) {
            relay.submit(&[&format!("{name}@example.test")]).await;
        }
        relay.logs("destination failing").await;
        hop.come_up();
        relay.run("destination retry --all").await.ok();
        let names: String = hop.recipients_of(12).await.iter().map(|to| &to[..1]).collect();
        assert_eq!(names, "hhhhnnnnllll", "{rate}");
        relay.says("queue list", "empty").await;
    }
}

#[tokio::test]
async fn priority_orders_the_queue_after_an_outage_and_behind_a_rate() {
    priority_orders_the_queue(|plan| plan).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn on_postgresql_priorities_hold_and_nodes_count_together() {
    let server = Postgres::start("", &[]);
    let shared = |plan: Plan| plan.retry(&format!("repository = '{}'", server.url));
    let plan = rules(shared(Relay::to(&Hop::start())), &["over = '3/day'\ndiscard = true"]);
    let mut nodes = [plan.clone().start().await, plan.start().await];
    for (node, count) in [(0, "1"), (0, "2"), (1, "3"), (1, "4")] {
        nodes[node].submit(&["b@example.test"]).await;
        until("the count", || server.psql("select sum(amount) from spool_count") == [count]).await;
    }
    assert_eq!(server.psql("select count(*) from history where outcome = 'dropped'"), ["1"]);
    nodes[0].says("queue list", "empty").await;
    for node in &mut nodes {
        node.stop().await;
    }
    priority_orders_the_queue(shared).await;
}

#[tokio::test]
async fn low_mail_that_has_waited_gets_a_share() {
    let hop = Hop::start();
    let all = ["recipient = 'n*'\npriority = 'high'", "priority = 'low'"];
    let relay = rules(Relay::to(&hop), &all).start().await;
    relay.run("destination pause outbound").await.ok();
    relay.submit(&["low@example.test"]).await;
    relay.submit_many(250, "example.test").await;
    relay.database().execute_batch("update spool_recipient set due_at = due_at - 60000").unwrap();
    relay.run("destination resume outbound").await.ok();
    assert!(hop.recipients_of(251).await[..200].contains(&"low@example.test".into()));
}

#[tokio::test]
async fn a_loop_ends_although_received_is_removed() {
    let mut first = rules(Relay::to(&Hop::down()), &["remove_headers = 'received'"]).start().await;
    let second = Relay::through(&format!("'127.0.0.1:{}'", first.port)).start().await;
    let mut looping = first.plan.clone().more("[processor.error]\nbounce = false");
    looping.gateway = format!("'127.0.0.1:{}'", second.port);
    first.reload(looping).await;
    first.send("<>", &["b@example.test"], MESSAGE).await;
    until("the loop to be found", || (first.log() + &second.log()).contains("5.4.6")).await;
}

#[tokio::test]
async fn a_login_in_the_clear_lets_in_only_those_that_it_should() {
    let plan = Relay::to(&Hop::down()).listener("accept_any_login = true").user("ann", "sesame").await;
    let relay = plan.listener("plaintext_auth_from = '127.0.0.0/8'").start().await;
    let mut client = relay.client().await;
    assert_has(client.ask("EHLO device").await, "AUTH PLAIN LOGIN");
    client
        .dialog("> AUTH PLAIN AGEAYg==\n< 535\n> MAIL FROM:<a@example.test>\n< 250\n> RCPT TO:<b@example.test>\n< 530")
        .await;
    client.dialog("> RSET\n< 250\n> AUTH PLAIN AGFubgBzZXNhbWU=\n< 235").await;
}

#[tokio::test]
async fn explain_tells_what_would_happen() {
    let all = [
        "name = 'admins'\nrecipient = 'root@*'\nredirect = 'admins@example.test'",
        "rewrite_sender = '{user}@new.test'\nadd_headers = { X-App = '{user}' }",
        "from = 'boss@*'\nreject = '550 5.7.1 no'",
    ];
    let relay = rules(Relay::to(&Hop::down()), &all).file("boss.eml", "\u{feff}From: boss\n\ntext").prepare();
    let told = relay.run("explain --sender a@example.test --recipient root --user Ann").await.ok();
    for part in
        ["Rule admins matches", "To admins@example.test", "ann@new.test", "outbound", "Adds X-App: ann", "left out"]
    {
        assert_has(&told, part);
    }
    assert_has(
        relay.run("explain --sender <> --recipient b boss.eml").await.ok(),
        "Rejected at the final dot by rule 3",
    );
}

#[tokio::test]
async fn check_refuses_or_warns_of_rules_that_cannot_do_what_they_say() {
    for (rule, code, words) in [
        ("sender = 'a@b.test'", 2, "does nothing"),
        ("recipient = 'a@*'\nremove_headers = 'X'", 2, "no recipient condition"),
        ("rewrite_sender = '{name}@b.test'", 2, "the placeholders are"),
        ("rewrite_sender = '*@b.test'", 2, "write {local}"),
        ("reject = 'go away'", 2, "4xx or 5xx"),
        ("sender = []\ndiscard = true", 2, "the list is empty"),
        ("per = 'user'\nhold = true", 2, "no `over`"),
        ("sender = 'a@b.test'\nunless = { sender = '*@b.test' }\nhold = true", 0, "rule 1 can never match"),
        ("client = '10.0.0.0/8'\nhold = true", 0, "rule 1 can never match"),
        ("reject = '550 no'\n[[rule]]\nhold = true", 0, "rule 2 can never match"),
    ] {
        assert_has(rules(Relay::to(&Hop::down()), &[rule]).prepare().run("check").await.failed(code), words);
    }
    let public = Relay::to(&Hop::down()).listener("accept_any_login = true\nplaintext_auth_from = '192.0.2.0/24'");
    assert_has(public.prepare().run("check").await.err, "not a private network");
}

#[tokio::test]
async fn a_priority_beside_a_rate_and_a_small_recipient_limit_stops_nothing() {
    let hop = Hop::start();
    let plan = Relay::to(&hop).outbound("rate = '30/minute'\nrecipients_per_message = 2");
    let relay = plan.more("[[rule]]\nsender = 'urgent@*'\npriority = 'high'").start().await;

    relay.submit_many(4, "example.test").await;
    relay.submit(&["a@example.test", "b@example.test", "c@example.test"]).await;

    relay.drained().await;
    assert_lacks(relay.log(), "ERROR");
}

#[tokio::test]
async fn names_that_differ_in_case_are_two_recipients_under_any_rule() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).more("[[rule]]\nsender = 'other@*'\nhold = true").start().await;

    relay.submit(&["Bob@example.test", "bob@example.test"]).await;

    assert_eq!(hop.mail().await.recipients(), ["Bob@example.test", "bob@example.test"]);
}

/// Work that grew with the square of these inputs would outlast the tests' patience.
#[tokio::test]
async fn the_work_of_rules_grows_in_step_with_the_input() {
    let hop = Hop::start();
    let mut plan = Relay::to(&hop)
        .limits("recipients = 10000")
        .more("[[rule]]\nover = '9000 recipients/hour'\nreject = '550 5.7.1 too many'");
    for number in 0..20 {
        plan = plan.more(&format!("[[rule]]\nheader = {{ Subject = '*word{number}*' }}\nhold = true"));
    }
    let relay = plan.start().await;
    relay.run("destination pause outbound").await.ok();
    let recipients: Vec<String> = (0..10_000).map(|number| format!("r{number}@a.test")).collect();

    let few: Vec<&str> = recipients[..100].iter().map(String::as_str).collect();
    relay.send("ann@example.test", &few, &("Subject: x\r\n".repeat(15_000) + "\r\n")).await;
    crate::sendmail::sendmail(&relay, &recipients.join(" "), "Subject: x\n").await.ok();

    relay.shows("select count(*) from spool_recipient", &["9001"]).await;
}
