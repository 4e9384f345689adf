//! What a container needs: keys from the environment, and draining.

use rustix::process::Signal;

use crate::support::*;

async fn check(relay: &Relay, variables: &[(&str, &str)]) -> Ran {
    Ran::of(relay.command(&["check"]).envs(variables.iter().copied()), b"").await
}

#[tokio::test]
async fn variables_win_over_the_file_and_check_names_them() {
    let plan = Relay::through("'old.test'").outbound("username = 'u'\npassword_file = 'absent'");
    let relay = plan.more("[processor.My-Relay]\ngateway = 'mine.test'").prepare();
    let variables = [
        ("RESPOOL_GATEWAY", "a.test:587, [::1]:26"),
        ("RESPOOL_LISTEN", "127.0.0.1:2601,127.0.0.1:2602"),
        ("RESPOOL_ALLOW", "10.0.0.0/8, 192.168.0.0/16"),
        ("RESPOOL__LISTENER__1__ALLOW", "['172.16.0.0/12']"),
        ("RESPOOL__LISTENER__2__ADDRESS", "127.0.0.1:2603"),
        ("RESPOOL__PROCESSOR__OUTBOUND__PASSWORD", "s3cret\n"),
        ("RESPOOL__PROCESSOR__MY_RELAY__CONNECTIONS", "7"),
        ("RESPOOL__ROUTE", "[{ sender = '*@a.test', processor = 'My-Relay' }]"),
        ("RESPOOL__RETRY__DELAY_TIME", "2*1m, 1h"),
        ("RESPOOL_HTTP", ""),
        ("RESPOOL_PORT", "tcp://10.0.0.1:25"),
    ];

    let said = check(&relay, &variables).await.ok();

    for part in [
        "127.0.0.1:2601; TLS none; relays for 10.0.0.0/8, 192.168.0.0/16",
        "127.0.0.1:2602; TLS none; relays for 172.16.0.0/12",
        "127.0.0.1:2603; TLS none; relays for 127.0.0.0/8",
        "a.test:587, TLS required",
        "[::1]:26",
        "7 per destination",
        "sender *@a.test -> My-Relay",
        "RESPOOL__PROCESSOR__OUTBOUND__PASSWORD sets processor.outbound.password",
    ] {
        assert_has(&said, part);
    }
    ["s3cret", "old.test", "RESPOOL_PORT", "RESPOOL_HTTP"].iter().for_each(|part| assert_lacks(&said, part));
}

#[tokio::test]
async fn a_bad_variable_is_named_and_shows_no_secret() {
    let relay = Relay::through("'hop.test'").prepare();
    for (name, value, problem) in [
        ("RESPOOL__PROCESSOR__OUTBOUND__PASWORD", "s3cret", "the nearest known key is \"password\""),
        ("RESPOOL__NOTHING__AT_ALL", "s3cret", "unknown key"),
        ("RESPOOL__LISTENER__5__ALLOW", "::1", "numbered from 0"),
        ("RESPOOL__LISTENER__ALLOW", "::1", "needs its number"),
        ("RESPOOL__PROCESSOR__OUTBOUND", "{ username = 'u', password = 's3cret', gateway = '?' }", "write a host"),
        ("RESPOOL__RETRY__DELAY_TIME", "5 minuts", "did you mean"),
        ("RESPOOL_ALLOW", "10.0.0.0/8, nowhere", "\"nowhere\""),
    ] {
        let error = check(&relay, &[(name, value)]).await.failed(2);
        assert_has(&error, &format!("{name}: "));
        assert_has(&error, problem);
        assert_lacks(&error, "s3cret");
    }
}

#[tokio::test]
async fn a_password_is_text_whatever_it_looks_like_and_commands_know_the_gateway() {
    let hop = Hop::start().offering(&["AUTH PLAIN"]);
    let gateway = format!("RESPOOL_GATEWAY={}", hop.address);
    let plan = Relay::through("'old.test'").outbound("tls = 'none'\nusername = 'u'\npassword = 'old'");
    let relay = plan.under(&["env", &gateway, "RESPOOL__PROCESSOR__OUTBOUND__PASSWORD=[1, 2]"]).start().await;

    relay.submit(&["bob@example.test"]).await;

    assert_eq!(hop.mail().await.login.unwrap(), "PLAIN u [1, 2]");
    assert_has(relay.run("check").await.ok(), &hop.address.to_string());
    assert_lacks(relay.sql("select * from spool_setting").concat(), "[1, 2]");
}

fn draining(plan: Plan, limit: &str) -> Plan {
    plan.under(&["sh", "-c", &format!("exec \"$@\" --drain {limit}"), "sh"])
}

#[tokio::test]
async fn draining_delivers_what_is_due_and_takes_no_more() {
    let hop = Hop::start().once("DOT", HANG).on("RCPT TO:<later", "451 4.3.0 not now");
    let mut relay = draining(Relay::to(&hop).delay_time("1h").outbound("connections = 1"), "1h").start().await;
    relay.submit_many(30, "example.test").await;
    relay.submit(&["later@example.test"]).await;
    hop.hears("DOT", 1).await;

    relay.signal(Signal::TERM);
    until("the listener to close", || std::net::TcpStream::connect(("127.0.0.1", relay.port)).is_err()).await;
    hop.wake();

    relay.ended().await;
    assert_eq!(hop.state().mails.len(), 30);
    assert_eq!(relay.sql("select recipient from queue"), ["later@example.test"]);
}

#[tokio::test]
async fn draining_ends_in_its_time() {
    let hop = Hop::start();
    let mut relay = draining(Relay::to(&hop).outbound("rate = '1/hour'"), "300ms").start().await;
    relay.submit_many(2, "example.test").await;

    relay.stop().await;

    assert_has(relay.log(), "the time to drain is over");
    assert_eq!(relay.sql("select count(*) from queue"), ["1"]);
}

#[tokio::test]
async fn short_forms_give_a_whole_provider_and_print_no_password() {
    let relay = Relay::through("[]").whole("").file("key", "s3cret").prepare();
    for password in [("RESPOOL_PASSWORD", "[s3cret]"), ("RESPOOL_PASSWORD_FILE", "key")] {
        let variables = [
            ("RESPOOL_HOSTNAME", "web1.example.org"),
            ("RESPOOL_POSTMASTER", "a@example.org, b@example.org"),
            ("RESPOOL_PROVIDER", "gmail"),
            ("RESPOOL_USERNAME", "ann@example.org"),
            password,
        ];

        let said = check(&relay, &variables).await.ok();

        for part in ["web1.example.org", "a@example.org, b@example.org", "smtp.gmail.com", "ann@example.org with a"] {
            assert_has(&said, part);
        }
        assert_lacks(said, "s3cret");
    }
}

#[tokio::test]
async fn a_near_miss_is_an_error_but_kubernetes_own_variables_are_not() {
    let relay = Relay::through("'hop.test'").prepare();
    for (name, meant) in [
        ("RESPOOL_GATEWAYS", "RESPOOL_GATEWAY?"),
        ("respool_gateway", "RESPOOL_GATEWAY?"),
        ("RESPOL_ALLOW", "RESPOOL_ALLOW?"),
        ("RESPOOL_PASSWD", "RESPOOL_PASSWORD?"),
        ("RESPOOL_PASSWORDFILE", "RESPOOL_PASSWORD_FILE?"),
        ("RESPOOL_RETRY__DELAY_TIME", "RESPOOL__RETRY__DELAY_TIME?"),
    ] {
        let error = check(&relay, &[(name, "s3cret")]).await.failed(2);
        assert_has(&error, meant);
        assert_lacks(error, "s3cret");
    }
    let others = ["RESPOOL_PORT", "RESPOOL_SERVICE_HOST", "RESPOOL_PORT_25_TCP", "RESPOOL_HTTP_PORT", "RESPOOL_TOKEN"];
    let ran = check(&relay, &others.map(|name| (name, "x"))).await;
    assert_eq!((ran.code, &*ran.err), (0, ""));
    assert_has(check(&relay, &[("RESPOOL_CAPTURE", "1")]).await.err, "RESPOOL_CAPTURE does nothing");
}

#[tokio::test]
async fn a_variable_that_the_config_names_is_neither_a_short_form_nor_a_near_miss() {
    for name in ["RESPOOL_PASSWORD", "RESPOOL_PASSWORD2"] {
        let other = format!("[processor.other]\ngateway = 'b.test'\nusername = 'u'\npassword_env = '{name}'");
        let relay = Relay::through("'hop.test'").more(&other).prepare();

        let said = check(&relay, &[(name, "s3cret")]).await.ok();

        assert_eq!(said.matches("with a password").count(), 1);
    }
}

#[tokio::test]
async fn a_small_size_needs_a_unit_and_a_schedule_with_none_gets_its_total() {
    let relay = Relay::through("'hop.test'").prepare();

    assert_has(check(&relay, &[("RESPOOL__LIMITS__MESSAGE_SIZE", "50")]).await.failed(2), "\"50 MiB\"");
    check(&relay, &[("RESPOOL__LIMITS__MESSAGE_SIZE", "1024")]).await.ok();
    assert_has(check(&relay, &[("RESPOOL__RETRY__DELAY_TIME", "['2*3000', '4000']")]).await.err, "add up to 10s");
    assert_lacks(check(&relay, &[("RESPOOL__RETRY__DELAY_TIME", "5000, 1 hour")]).await.err, "no unit");
}

#[tokio::test]
async fn a_relay_is_ready_while_its_hop_is_down_but_not_while_it_cannot_store_mail() {
    let hop = Hop::down();
    let mut relay = Relay::to(&hop).start().await;
    relay.submit(&["b@example.test"]).await;
    relay.says("status", "Mail is stuck").await;
    relay.run("status --ready").await.ok();

    relay.reload(Relay::to(&hop).limits("min_free_space = '1000 TiB'")).await;
    relay.run("status --ready").await.failed(1);

    relay.reload(Relay::to(&hop)).await;
    relay.stop().await;
    relay.run("status --ready").await.failed(1);
}
