//! Finding a PostgreSQL server, and what the relay costs it.

use crate::support::*;

fn at(url: &str, plan: Plan) -> Plan {
    plan.retry(&format!("repository = '{url}'"))
}

fn host_of(server: &Postgres) -> &str {
    server.url.rsplit_once('@').unwrap().1.trim_end_matches("/postgres")
}

async fn delivers(plan: Plan, hop: &Hop) {
    let (relay, before) = (plan.start().await, hop.state().mails.len());
    relay.submit(&["b@example.test"]).await;
    hop.mails(before + 1).await;
}

#[tokio::test]
async fn a_setting_that_is_not_supported_is_named() {
    for (query, named) in [("gssencmode=require", "gssencmode"), ("sslmode=maybe", "sslmode"), ("sslcert=a", "sslkey")]
    {
        let relay = at(&format!("postgres://u:hunter2@127.0.0.1:1/d?{query}"), Relay::to(&Hop::down())).prepare();

        let error = relay.run("check").await.failed(2);

        assert_has(&error, named);
        assert_lacks(error, "hunter2");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_primary_is_found_behind_hosts_that_hang_or_only_read_and_again_after_a_failover() {
    let (standby, primary) = (Postgres::start("default_transaction_read_only = on", &[]), Postgres::start("", &[]));
    let (silent, hop) = (Hop::start().on("CONNECT", HANG), Hop::start());
    let hosts = format!("{},{},{}", silent.address, host_of(&standby), host_of(&primary));
    let url = primary.url.replace(host_of(&primary), &hosts) + "?connect_timeout=1&target_session_attrs=primary";
    let relay = at(&url, Relay::to(&hop)).start().await;
    relay.submit(&["b@example.test"]).await;
    hop.mail().await;

    standby.psql("alter system set default_transaction_read_only = off");
    standby.psql("select pg_reload_conf()");
    at(&standby.url, Relay::to(&hop)).start().await.stop().await;
    primary.crash();

    while relay.client().await.send("a@example.test", &["c@example.test"], MESSAGE).await.is_err() {}
    hop.mails(2).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_settings_of_psql_work() {
    let (certificate, hop) = (Certificate::new(), Hop::start());
    let files = [
        ("server.crt", certificate.chain.as_str()),
        ("server.key", &certificate.key),
        ("ca.crt", &certificate.authority),
    ];
    let server = Postgres::start("ssl = on\nssl_ca_file = 'ca.crt'", &files);
    let plan = Relay::to(&hop).file("ca.pem", &certificate.authority).file("me.pem", &certificate.chain);
    let plan = plan
        .file("me.key", &certificate.key)
        .file("pgpass", "# hosts\r\nother:*:*:*:no\r\n*:*:postgres:relay:s3cret\\-word\r\n");

    // The certificate does not have this name.
    let renamed = server.url.replace("127.0.0.1", "other.test") + "?hostaddr=127.0.0.1&sslrootcert=ca.pem";
    delivers(at(&format!("{renamed}&sslmode=verify-ca"), plan.clone()), &hop).await;
    assert!(!at(&format!("{renamed}&sslmode=verify-full"), plan.clone()).prepare().try_start().await);
    delivers(at(&(server.url.replace(":s3cret-word", "") + "?sslmode=allow&passfile=pgpass"), plan.clone()), &hop)
        .await;
    let _relay = at(&format!("{}?sslcert=me.pem&sslkey=me.key", server.url), plan).start().await;
    assert_eq!(server.psql("select count(*) > 0 from pg_stat_ssl where client_dn is not null"), ["t"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and openssl"]
async fn a_version_1_certificate_will_do_where_none_is_verified() {
    let (key, hop) = (Certificate::new().key, Hop::start());
    let scratch = Relay::to(&hop).file("key.pem", &key).prepare();
    let key_file = scratch.path("key.pem").display().to_string();
    let request = run("openssl", &["req", "-new", "-subj", "/CN=db", "-key", &key_file], b"").await.ok();
    let certificate = run("openssl", &["x509", "-req", "-signkey", &key_file], request.as_bytes()).await.ok();
    let server = Postgres::start("ssl = on", &[("server.crt", &certificate), ("server.key", &key)]);

    delivers(at(&server.url, Relay::to(&hop)), &hop).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_commit_that_outlasts_our_patience_leaves_no_row_claimed() {
    let (server, hop) = (Postgres::start("", &[]), Hop::start());
    let relay = at(&server.url, Relay::to(&hop)).start().await;
    server.psql(
        "create function dawdle() returns trigger language plpgsql as 'begin perform pg_sleep(18); return null; end';
         create constraint trigger slow after insert on spool_message initially deferred
         for each row execute function dawdle()",
    );
    let reply = relay.client().await.send("a@example.test", &["b@example.test"], MESSAGE).await;

    assert_has(reply.unwrap_err(), "451");
    hop.mail().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_lock_time_out_speaks_of_postgresql() {
    let server = Postgres::start("", &[]);
    let relay = at(&server.url, Relay::to(&Hop::start())).start().await;
    let hold = ["-c", "begin; lock spool_message; select pg_sleep(8)", &server.url];
    let submit = async {
        until("the lock", || server.psql("select 1 from pg_stat_activity where wait_event = 'PgSleep'").len() == 1)
            .await;
        relay.client().await.send("a@example.test", &["b@example.test"], MESSAGE).await.unwrap_err()
    };

    tokio::join!(run("psql", &hold, b""), submit);

    assert_has(relay.log(), "locked by another PostgreSQL session");
}

/// Once a relay has stopped, the server has all its statistics.
async fn rows_read(server: &Postgres) -> u64 {
    let sessions = "select count(*) from pg_stat_activity where application_name = 'respool'";
    until("the sessions to end", || server.psql(sessions) == ["0"]).await;
    let query =
        "select (select sum(idx_tup_read) from pg_stat_user_indexes) + sum(seq_tup_read) from pg_stat_user_tables";
    server.psql(query)[0].parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn plans_and_statistics_from_an_empty_queue_do_not_read_a_backlog_again_and_again() {
    const BACKLOG: usize = 6000;
    let (server, hop) = (Postgres::start("autovacuum = off", &[]), Hop::start());
    let mut relay = at(&server.url, Relay::to(&hop)).start().await;
    server.psql("vacuum analyze");
    for count in [200, BACKLOG] {
        relay.run("destination pause outbound").await.ok();
        relay.submit(&["b@example.test"]).await;
        server.multiply(count);
        relay.run("destination resume outbound").await.ok();
        until("the queue to drain", || server.psql("select count(*) from spool_recipient") == ["0"]).await;
    }
    relay.stop().await;

    let rows = rows_read(&server).await;
    assert!(rows < 100 * BACKLOG as u64, "{rows} rows read");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn an_idle_relay_reads_its_destinations_once() {
    let (server, hop) = (Postgres::start("autovacuum = off", &[]), Hop::start().on("RCPT", "450 4.2.0 greylisted"));
    let dns = Nameserver::start("* A 127.0.0.1").await;
    let mut relay = at(&server.url, Relay::by_mx(&dns, &hop).delay_time("1h")).start().await;
    let recipients: Vec<String> = (0..1000).map(|number| format!("r@d{number}.test")).collect();
    relay.submit(&recipients.iter().map(String::as_str).collect::<Vec<_>>()).await;
    until("the deferrals", || server.psql("select sum(attempts) from queue") == ["1000"]).await;
    until("the counters to settle", || server.psql("select count(*) from spool_tally_change") == ["0"]).await;
    relay.stop().await;
    // The next start would prune these, which is not a reading of destinations.
    server.psql("delete from spool_tally where recipients = 0");
    server.psql("vacuum");
    let before = rows_read(&server).await;

    relay.start().await;
    let first_seen = server.psql("select seen_at from spool_node").remove(0);
    let beats = format!("select seen_at > {first_seen} + 15000 from spool_node");
    until("three surveys", || server.psql(&beats) == ["t"]).await;
    relay.stop().await;

    let rows = rows_read(&server).await - before;
    assert!(rows < 2000, "{rows} rows read");
}
