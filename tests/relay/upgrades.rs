//! Repositories that earlier releases wrote. The README.md beside each says what it holds.

use std::fs;

use crate::support::*;

const SQLITE: &[u8] = include_bytes!("format1/respool.db");
const POSTGRES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/relay/format1/postgres.sql");

fn plan(hop: &Hop) -> Plan {
    let mut plan = Relay::to(hop).delay_time("3*100 years").retry("history = '100 years'");
    plan = plan.more("[processor.error]\nbounce = false\nkeep = '100 years'");
    for name in ["paused", "down", "metered"] {
        plan = plan.more(&format!("[[route]]\nrecipient = '*@{name}.test'\nprocessor = '{name}'")).processor(name, hop);
    }
    plan.more("rate = '1/100 years'\ntls = 'none'\nusername = 'me@example.test'")
        .more("[processor.metered.oauth2]\nclient_id = 'app'\ntoken_url = 'http://127.0.0.1:18925/token'")
}

fn message_for(recipient: &str) -> String {
    let lines = if recipient.starts_with("large") { 10_000 } else { 1 };
    MESSAGE.to_owned() + &(0..lines).map(|line| format!(".{line:05} {recipient:>24}\r\n")).collect::<String>()
}

/// `query` gives rows of the repository that `relay` has just upgraded.
async fn every_byte_is_delivered(relay: &mut Relay, hop: &Hop, query: impl Fn(&Relay, &str) -> Vec<String>) {
    let stuck = "select recipient, attempts, reason from stuck_mail order by 1";
    let expected = [
        "b@paused.test|0|destination paused by the operator",
        "held@example.test|1|held by the operator: 450 4.2.0 later",
        "large@example.test|1|deferred: 450 4.2.0 later",
        "late@example.test|1|deferred: 450 4.2.0 later",
        "second@metered.test|0|waiting for the rate limit of 1 message per 36524d 6h",
    ];
    until("the mail that is not stuck to leave", || query(relay, stuck) == expected).await;
    assert_eq!(query(relay, "select recipient, cause from dead_letters"), ["gone@example.test|rejected"]);
    assert_eq!(query(relay, "select outcome from attempts where recipient like 'done@%'"), ["delivered"]);
    assert_has(relay.log(), "upgraded the repository");

    let mut faster = relay.plan.clone();
    faster.replace("1/100 years", "2/100 years");
    relay.reload(faster).await;
    for command in ["queue release --all", "queue retry --all", "dead replay --all", "destination resume --all"] {
        relay.run(command).await.ok();
    }

    let mails = hop.mails(8).await;
    for mail in &mails {
        assert!(mail.below_received() == message_for(mail.recipients()[0]), "{:?} was damaged", mail.to);
    }
    let metered = mails.iter().find(|mail| mail.recipients() == ["second@metered.test"]).unwrap();
    assert_has(metered.login.as_ref().unwrap(), "saved-access-token");
    until("an empty queue", || query(relay, "select count(*) from queue") == ["0"]).await;
    assert_eq!(hop.state().mails.len(), 8);
}

fn with_old_file(hop: &Hop) -> Relay {
    let relay = plan(hop).prepare();
    fs::write(relay.path("respool.db"), SQLITE).unwrap();
    relay
}

#[tokio::test]
async fn a_sqlite_file_of_format_1_is_upgraded_whole() {
    let hop = Hop::start().offering(&["AUTH XOAUTH2"]);
    let mut relay = with_old_file(&hop);

    relay.start().await;

    every_byte_is_delivered(&mut relay, &hop, Relay::sql).await;
}

#[tokio::test]
async fn a_command_upgrades_a_stopped_relays_file_but_not_a_running_ones() {
    let relay = with_old_file(&Hop::down());
    let older_relay = fs::File::create(relay.path("respool.db-lock")).unwrap();
    older_relay.lock().unwrap();

    assert_has(relay.run("status").await.failed(1), "a relay of an older version is running");
    assert_eq!(relay.sql("pragma user_version"), ["1"]);
    drop(older_relay);
    assert_has(relay.run("status").await.ok(), "unreachable for");
}

#[tokio::test]
async fn a_kill_during_the_upgrade_leaves_a_repository_that_opens() {
    let mut relay = with_old_file(&Hop::down());
    relay.database().execute_batch("delete from spool_recipient where address <> 'late@example.test'").unwrap();
    let unqueued = "where id not in (select id from spool_recipient)";
    relay
        .database()
        .execute_batch(&format!("delete from spool_chunk {unqueued}; delete from spool_message {unqueued}"))
        .unwrap();
    relay.multiply(50_000);
    let log = fs::File::create(relay.path("log")).unwrap();

    let mut upgrading = relay.command(&["serve"]).stderr(log).spawn().unwrap();
    until("the upgrade to write", || fs::metadata(relay.path("respool.db-wal")).is_ok_and(|wal| wal.len() > 0)).await;
    upgrading.kill().await.unwrap();

    assert_eq!(relay.sql("pragma user_version"), ["1"]);
    relay.start().await;
    assert_eq!(relay.sql("select count(*) from queue where last_error like '450%'"), ["50000"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_database_of_format_1_is_upgraded_whole_once_no_older_node_runs() {
    let (server, hop) = (Postgres::start("", &[]), Hop::start().offering(&["AUTH XOAUTH2"]));
    server.restore(POSTGRES);
    server.psql("create view operators_own as select * from stuck_mail");
    let mut relay = plan(&hop).retry(&format!("repository = '{}'", server.url)).prepare();
    let sign_in = || server.psql("update spool_node set seen_at = extract(epoch from clock_timestamp()) * 1000");

    sign_in();
    let older_node = async {
        loop {
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
            sign_in();
        }
    };
    let refused = tokio::select! { ran = relay.run("serve") => ran.failed(1), () = older_node => unreachable!() };
    assert_has(refused, "a relay of an older version is running");
    assert_eq!(server.psql("select max(version) from spool_migration"), ["1"]);

    server.psql("update spool_node set seen_at = 0");
    relay.start().await;
    every_byte_is_delivered(&mut relay, &hop, |_, query| server.psql(query)).await;
}

fn plan_for_format_2(hop: &Hop, endpoint: &Endpoint) -> Plan {
    let mut plan = Relay::to(hop).delay_time("3*100 years").retry("history = '100 years'");
    plan =
        plan.more("[processor.error]\nbounce = false\nkeep = '100 years'").more(&endpoint.hook("events = 'delivered'"));
    plan = plan.more("[[rule]]\nname = 'urgent'\nrecipient = 'late@*'\npriority = 'high'");
    for name in ["paused", "blocked"] {
        plan = plan.more(&format!("[[route]]\nrecipient = '*@{name}.test'\nprocessor = '{name}'")).processor(name, hop);
    }
    plan
}

fn hop_that_still_blocks() -> Hop {
    let is_blocked = |event: &str, mail: &Mail| event == "DOT" && mail.to[0].contains("blocked");
    Hop::start().script(move |event, mail| is_blocked(event, mail).then(|| "554 5.7.9 Other words now".into()))
}

/// `query` gives rows of the repository that `relay` has just upgraded.
async fn the_block_bounces_nothing_and_every_byte_is_delivered(
    relay: &Relay,
    hop: &Hop,
    endpoint: &Endpoint,
    query: impl Fn(&Relay, &str) -> Vec<String>,
) {
    assert_eq!(endpoint.events(1).await[0]["data"]["recipient"], "done@example.test");
    relay.run("queue retry --destination blocked").await.ok();
    let kept = "select count(*) from stuck_mail where reason like 'kept: %'";
    until("the blocked mail to be kept", || query(relay, kept) == ["15"]).await;
    assert_eq!(query(relay, "select count(*) from dead_letters"), ["6"]);
    assert_eq!(query(relay, "select reason from stuck_mail where state = 'held'"), ["held by rule review"]);
    assert_eq!(query(relay, "select outcome from history where recipient like 'done@%'"), ["delivered"]);

    hop.behave();
    for command in ["queue release --all", "queue retry --all", "dead replay --all", "destination resume --all"] {
        relay.run(command).await.ok();
    }

    for mail in hop.mails(25).await {
        assert!(mail.below_received() == message_for(mail.recipients()[0]), "{:?} was damaged", mail.to);
    }
    until("an empty queue", || query(relay, "select count(*) from queue") == ["0"]).await;
    assert_eq!(hop.state().mails.len(), 25);
}

#[tokio::test]
async fn a_sqlite_file_of_format_2_is_upgraded_whole_in_the_middle_of_a_block() {
    let (hop, endpoint) = (hop_that_still_blocks(), Endpoint::start().await);
    let mut relay = plan_for_format_2(&hop, &endpoint).prepare();
    fs::write(relay.path("respool.db"), include_bytes!("format2/respool.db")).unwrap();

    relay.start().await;

    the_block_bounces_nothing_and_every_byte_is_delivered(&relay, &hop, &endpoint, Relay::sql).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_database_of_format_2_is_upgraded_whole_in_the_middle_of_a_block() {
    let (server, hop, endpoint) = (Postgres::start("", &[]), hop_that_still_blocks(), Endpoint::start().await);
    server.restore(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/relay/format2/postgres.sql"));
    server.psql("create view operators_own as select * from stuck_mail");

    let relay = plan_for_format_2(&hop, &endpoint).retry(&format!("repository = '{}'", server.url)).start().await;

    the_block_bounces_nothing_and_every_byte_is_delivered(&relay, &hop, &endpoint, |_, query| server.psql(query)).await;
}
