//! Several relays on one PostgreSQL repository.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::*;

fn shared(plan: Plan, server: &Postgres) -> Plan {
    plan.retry(&format!("repository = '{}'", server.url))
}

/// They start together, on a database that has no tables yet.
async fn nodes(count: usize, plan: Plan, server: &Postgres) -> Vec<Relay> {
    join_all((0..count).map(|_| shared(plan.clone(), server).start())).await
}

async fn shows(server: &Postgres, query: &str, rows: &[&str]) {
    until(&format!("{query} to give {rows:?}"), || server.psql(query) == rows).await;
}

async fn drained(server: &Postgres) {
    shows(server, "select count(*) from queue", &["0"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn three_nodes_deliver_twenty_thousand_messages_once_each() {
    let (server, ledger, mut whims) = (Postgres::start("", &[]), Ledger::default(), fastrand::Rng::with_seed(1));
    let hop = Hop::start()
        .script(move |event, _| (event.starts_with("RCPT") && whims.u8(..20) == 0).then(|| "450 later".into()));
    let nodes = nodes(3, Relay::to(&hop).delay_time("20*50ms"), &server).await;

    join_all(nodes.iter().map(|node| ledger.send_until_refused(node.port, 8, 20_000))).await;

    drained(&server).await;
    assert_eq!((ledger.acknowledged(), ledger.audit(&hop.state().mails, &[])), (20_000, 0));
    assert_eq!(
        server.psql("select count(*) from (select id from spool_body union all select id from spool_chunk) as texts"),
        ["0"]
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn nothing_is_lost_with_nodes_killed_and_postgresql_restarted() {
    const CONNECTIONS: usize = 5;
    let (server, hop, ledger) = (Postgres::start("", &[]), Hop::start(), Ledger::default());
    let mut nodes = nodes(3, Relay::to(&hop).outbound(&format!("connections = {CONNECTIONS}")), &server).await;

    for round in 1..=8 {
        let (ports, goal) = (nodes.iter().map(|node| node.port).collect::<Vec<_>>(), round * 2500);
        let load = async |port: u16| {
            while ledger.acknowledged() < goal {
                ledger.send_until_refused(port, 8, ledger.acknowledged() + 2500).await;
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let trouble = async {
            until("half of the round", || ledger.acknowledged() > goal - 1250).await;
            if round % 4 == 0 {
                server.crash();
                server.resume();
            } else {
                nodes[round % 3].kill();
                nodes[round % 3].start().await;
            }
        };
        tokio::join!(join_all(ports.into_iter().map(load)), trouble);
    }

    drained(&server).await;
    let duplicates = ledger.audit(&hop.state().mails, &[]);
    assert!(duplicates <= 6 * CONNECTIONS, "{duplicates} duplicates");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_stalled_nodes_mail_is_taken_over_but_not_a_slow_nodes() {
    let server = Postgres::start("", &[]);
    let hop = Hop::start().times(2, "DOT", HANG);
    let nodes = nodes(2, Relay::to(&hop), &server).await;
    nodes[0].submit(&["stalled@example.test"]).await;
    nodes[1].submit(&["slow@example.test"]).await;
    hop.hears("DOT", 2).await;

    nodes[0].signal(Signal::STOP);
    let stalled = Instant::now();

    // The one connection of a destination that has not answered yet is in use, so a third node sends.
    let third = shared(Relay::to(&hop), &server).start().await;
    assert_eq!(hop.recipients_of(1).await, ["stalled@example.test"]);
    assert!(stalled.elapsed() < Duration::from_secs(30));
    shows(&server, "select recipient, state from queue", &["slow@example.test|sending"]).await;
    nodes[0].signal(Signal::CONT);
    hop.wake();
    drained(&server).await;
    assert_eq!(hop.heard("RCPT TO:<slow").len(), 1);
    assert_has(third.run("status").await.ok(), "Mail is flowing.");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn while_postgresql_is_down_clients_wait_and_nothing_is_sent_again() {
    let (server, hop) = (Postgres::start("", &[]), Hop::start().once("DOT", HANG));
    let node = shared(Relay::to(&hop).http(), &server).start().await;
    let health = async || web().get(node.url("/healthz")).send().await.unwrap().status();
    node.submit(&["b@example.test"]).await;
    hop.hears("DOT", 1).await;

    server.crash();
    hop.wake();

    assert_has(
        node.client().await.send("a@example.test", &["c@example.test"], MESSAGE).await.unwrap_err(),
        "451 4.3.0",
    );
    assert_eq!(health().await, 503);
    node.logs("cannot record results").await;
    server.resume();
    node.logs("can be recorded again").await;
    node.submit(&["d@example.test"]).await;
    drained(&server).await;
    assert_eq!(hop.recipients_of(2).await, ["b@example.test", "d@example.test"]);
    assert_eq!(health().await, 200);
    assert_lacks(node.log(), "s3cret-word");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_cluster_has_one_timer_one_token_and_one_rate() {
    let (server, tokens) = (Postgres::start("", &[]), TokenServer::start().await);
    let hop = Hop::start().offering(&["AUTH XOAUTH2"]).on("CONNECT", "421 4.3.2 closed");
    let plan = Relay::to(&hop)
        .outbound("rate = '5/second'")
        .outbound(&tokens.config())
        .outbound("refresh_token = 'refresh-0'");
    let nodes = nodes(3, plan.more("[retry.failure_timer]\ninitial = '500ms'\nmultiplier = 1"), &server).await;
    nodes[0].submit(&["first@example.test"]).await;
    shows(&server, "select state from destinations", &["failing"]).await;

    join_all(nodes.iter().map(|node| node.submit_many(6, "example.test"))).await;

    hop.hears("CONNECT", 5).await;
    assert!(hop.heard("CONNECT").windows(2).all(|two| two[1] - two[0] > Duration::from_millis(450)));
    hop.behave();
    drained(&server).await;
    assert!(hop.heard("DOT").windows(6).all(|six| six[5] - six[0] >= Duration::from_secs(1)));
    assert_eq!((hop.mails(19).await.len(), tokens.state().issued), (19, 1));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn migrate_moves_everything_once_and_the_views_and_commands_are_the_same() {
    let server = Postgres::start("", &[]);
    let hop = Hop::start().on("RCPT TO:<late", "450 4.2.0 later").on("RCPT TO:<gone", "550 5.1.1 no");
    let plan = Relay::to(&hop).delay_time("1h").http().more("[processor.error]\nbounce = false");
    let mut relay = plan.clone().start().await;
    let id = relay.submit(&["b@example.test", "late@example.test", "gone@example.test"]).await;
    relay.shows("select count(*) from attempts", &["3"]).await;
    let migrate = format!("migrate --to {}", server.url);
    assert_has(relay.run(&migrate).await.failed(1), "another relay is already running");
    relay.stop().await;
    let story = relay.json(&format!("queue show {id}")).await.remove(0);
    relay.multiply(5000);

    let mut interrupted = relay.command(&migrate.split(' ').collect::<Vec<_>>()).spawn().unwrap();
    shows(&server, "select count(*) from pg_tables where tablename = 'spool_message'", &["1"]).await;
    shows(&server, "select count(*) > 0 from spool_message", &["t"]).await;
    interrupted.kill().await.unwrap();
    assert_lacks(relay.run(&migrate).await.ok(), "s3cret-word");

    for view in ["queue", "stuck_mail", "dead_letters", "destinations", "attempts"] {
        let columns = relay.sql(&format!("select name from pragma_table_info('{view}')"));
        let query = format!(
            "select column_name from information_schema.columns where table_name = '{view}' order by ordinal_position"
        );
        assert_eq!(server.psql(&query), columns);
        let rows = format!("select {} from {view} order by 1, 2, 3", columns.join(", ").replace("age_seconds", "0"));
        let moved: Vec<String> = server.psql(&rows).iter().map(|row| row.replace("+00", "")).collect();
        assert!(moved == relay.sql(&rows), "{view} differs: {:?}", moved.first());
    }
    assert_has(relay.run("serve").await.failed(1), "was moved to PostgreSQL");
    assert_has(relay.run("queue hold --all").await.failed(1), "was moved to PostgreSQL");
    for (encoding, complaint) in [("UTF8", "was moved to PostgreSQL"), ("LATIN1", "its encoding is LATIN1")] {
        server.psql(&format!("create database \"{encoding}\" encoding '{encoding}' template template0"));
        let other = format!("{}{encoding}", migrate.trim_end_matches("postgres"));
        assert_has(relay.run(&other).await.failed(1), complaint);
    }
    relay.plan = shared(plan, &server);
    relay.start().await;
    hop.behave();
    assert_eq!(relay.json(&format!("queue show {id}")).await[0]["attempts"], story["attempts"]);
    for path in ["/metrics", "/api/v1/status", "/api/v1/activity", "/api/v1/destinations", "/api/v1/queue?search=late"]
    {
        assert_eq!(web().get(relay.url(path)).send().await.unwrap().status(), 200, "{path}");
    }
    for command in ["queue hold --all", "queue release --all", "queue retry --all"] {
        relay.run(command).await.ok();
    }
    // Replayed any sooner, the dead letter could share a transaction with its message's other recipient.
    drained(&server).await;
    relay.run("dead replay --all").await.ok();
    drained(&server).await;
    assert_eq!(hop.mails(5002).await.iter().map(|mail| mail.to.len()).sum::<usize>(), 5002);
    assert_lacks(relay.log(), "ERROR");
    assert_lacks(relay.log(), "cannot prune");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_servers_certificate_is_verified_on_request() {
    let (certificate, hop) = (Certificate::new(), Hop::start());
    let server = Postgres::start("ssl = on", &[("server.crt", &certificate.chain), ("server.key", &certificate.key)]);
    let trusting = |authority: &str| {
        let url = format!("repository = '{}?sslmode=verify-full&sslrootcert=ca.pem'", server.url);
        Relay::to(&hop).retry(&url).file("ca.pem", authority)
    };

    let refused = trusting(&Certificate::new().authority).prepare().run("serve").await.failed(1);
    let node = trusting(&certificate.authority).start().await;

    assert_has(&refused, "certificate");
    assert_lacks(refused, "s3cret-word");
    node.submit(&["b@example.test"]).await;
    let query =
        "select distinct ssl from pg_stat_ssl join pg_stat_activity using (pid) where application_name = 'respool'";
    assert_eq!(server.psql(query), ["t"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn nodes_share_a_pause_that_lets_other_mail_pass() {
    let server = Postgres::start("", &[]);
    let hop = Hop::start().on("MAIL FROM:<bad", "550 5.4.5 Daily sending quota exceeded");
    let nodes = nodes(2, Relay::to(&hop), &server).await;

    for node in nodes.iter().cycle().take(40) {
        node.send("bad@example.test", &["bob@example.test"], MESSAGE).await;
    }
    shows(&server, "select refusals >= 10 from spool_destination", &["t"]).await;
    assert!(hop.heard("MAIL").len() <= 14, "{} tries", hop.heard("MAIL").len());

    nodes[1].submit(&["good@example.test"]).await;
    assert_eq!(hop.recipients_of(1).await, ["good@example.test"]);
    shows(&server, "select count(*) from stuck_mail where reason like '%other mail gets through%'", &["40"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn nodes_bounce_five_together_and_share_the_kept_mail() {
    let server = Postgres::start("", &[]);
    let hop = Hop::start().on("RCPT", crate::blame::UNKNOWN);
    let plan = Relay::to(&hop).more(crate::blame::LONG_PAUSES).more("[processor.error]\nbounce = false");
    let nodes = nodes(2, plan, &server).await;

    tokio::join!(nodes[0].submit_many(30, "a.test"), nodes[1].submit_many(30, "b.test"));

    shows(&server, "select count(*) from stuck_mail where reason like 'kept:%reply: 55;%'", &["55"]).await;
    assert_eq!(server.psql("select count(*) from dead_letters"), ["5"]);
    hop.behave();
    nodes[1].run("destination retry outbound").await.ok();
    assert_eq!(hop.mails(55).await.len(), 55);
}
