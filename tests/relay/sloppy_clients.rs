//! What real clients say in place of what the standards ask for.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::*;

#[tokio::test]
async fn a_name_in_the_envelope_is_dropped() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).start().await;
    let mut client = relay.client().await;
    let paths = [
        &b"<Build Bot <a@example.test>>"[..],
        b"<<a@example.test>>",
        b"<\"Bot, <the>\" <a@example.test>> ",
        b"Build Bot <a@example.test>",
        b"<M\xfcller <a@example.test>>",
        b"<a@example.test (Bot)>",
    ];
    for path in paths {
        client.write(&[b"MAIL FROM:", path, b" SIZE=9\r\nRCPT TO:", path, b"\r\n"].concat()).await.unwrap();
        client.dialog("< 250\n< 250\n> DATA\n< 354\n> text\n> .\n< 250").await;
    }
    for mail in hop.mails(paths.len()).await {
        assert_eq!((mail.from.as_str(), mail.recipients()), ("<a@example.test>", vec!["a@example.test"]));
    }
}

#[tokio::test]
async fn no_parameter_that_cannot_be_read_costs_the_mail() {
    let hop = Hop::start().offering(&["DSN", "SMTPUTF8"]);
    let relay = Relay::to(&hop).start().await;
    let to = [
        "<jörg@example.test> ORCPT=rfc822;j+C3+B6rg@example.test",
        "<b@example.test> ORCPT=rfc822;+FF+0D+0ARSET NOTIFY=SOMETIMES",
        "<c@example.test> ORCPT= NOTIFY",
    ];
    relay.send("<a@example.test> SMTPUTF8 RET=SOME ENVID=+zz SIZE=big BODY=8BIT", &to, MESSAGE).await;
    let mail = hop.mail().await;
    assert_eq!(mail.from, "<a@example.test> SMTPUTF8");
    let first = "<jörg@example.test> ORCPT=utf-8;j\\x{F6}rg@example.test";
    assert_eq!(mail.to, [first, "<b@example.test>", "<c@example.test>"]);
}

async fn secured(relay: &Relay, certificate: &Certificate) -> Client {
    let mut client = relay.client().await;
    client.dialog("> STARTTLS\n< 220").await;
    client.secure(certificate).await.unwrap()
}

#[tokio::test]
async fn mail_is_taken_with_no_greeting() {
    let (hop, certificate) = (Hop::start(), Certificate::new());
    let relay = Relay::to(&hop).certificate(&certificate).start().await;
    secured(&relay, &certificate).await.send("a@example.test", &["b@example.test"], MESSAGE).await.unwrap();
    assert_has(hop.mail().await.data, "Received: from [127.0.0.1] ([127.0.0.1])");
}

#[tokio::test]
async fn one_users_failed_logins_do_not_lock_out_a_neighbour() {
    let certificate = Certificate::new();
    let relay = Relay::to(&Hop::down()).certificate(&certificate).user("ann", "sesame").await.start().await;
    let log_in = async |user: &str, password: &str| {
        let response = BASE64_STANDARD.encode(format!("\0{user}\0{password}"));
        secured(&relay, &certificate).await.ask(&format!("AUTH PLAIN {response}")).await
    };
    futures_util::future::join_all((0..10).map(|_| log_in("printer", "old"))).await;
    assert_has(log_in("printer", "old").await, "454 ");
    assert_has(log_in("ann", "sesame").await, "235 ");
}

#[tokio::test]
async fn each_refusal_is_logged_with_its_command_but_no_secret_and_no_flood() {
    let relay = Relay::to(&Hop::down()).start().await;
    let script = "> RCPT TO:<early@example.test>\n< 503\n> AUTH PLAIN c2VjcmV0\n< 502\n> c2VjcmV0\n< 500";
    for _ in 0..20 {
        relay.client().await.dialog(script).await;
    }
    relay.submit(&["b@example.test"]).await;
    relay.logs("accepted").await;
    assert_has(relay.log(), "refused client=127.0.0.1 command=\"RCPT TO:<early@example.test>\" reply=\"503 ");
    assert_eq!(relay.log().matches(" refused client=").count(), 30);
    assert_lacks(relay.log(), "c2VjcmV0");
}

#[tokio::test]
#[ignore = "needs Python"]
async fn a_port_in_the_tls_server_name_is_explained() {
    let relay = Relay::to(&Hop::down()).certificate(&Certificate::new()).start().await;
    let script = format!(
        "import smtplib; client = smtplib.SMTP('localhost:{0}'); client._host = 'localhost:{0}'; client.starttls()",
        relay.port
    );
    run("/usr/bin/python3", &["-c", &script], b"").await.failed(1);
    relay.logs("smtplib.SMTP(host, port)").await;
}

const SMTPLIB: &str = "import email, smtplib, sys
client, text = smtplib.SMTP('127.0.0.1', int(sys.argv[1])), sys.stdin.read()
client.sendmail('a@example.test', 'bytes@example.test', text.encode())
client.sendmail('a@example.test', 'text@example.test', text)
client.send_message(email.message_from_string(text), 'a@example.test', 'message@example.test')";

#[tokio::test]
#[ignore = "needs Python, curl, msmtp and swaks"]
async fn real_clients_deliver_leading_dots_unchanged() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).start().await;
    let body = "./run.sh\n.\n..\n...three\n.profile\n. \n.\n.\nend\n".repeat(300);
    let (port, message) = (relay.port, format!("Subject: dots\n\n{body}"));
    run("/usr/bin/python3", &["-c", SMTPLIB, &port.to_string()], message.as_bytes()).await.ok();
    let curl = format!("curl -sS --noproxy * smtp://127.0.0.1:{port} --mail-from a@example.test -T - --mail-rcpt");
    for command in [
        format!("{curl} curl@example.test"),
        format!("{curl} crlf@example.test --crlf"),
        format!("msmtp --host=127.0.0.1 --port={port} --from=a@example.test msmtp@example.test"),
        format!("swaks -s 127.0.0.1:{port} -f a@example.test -t swaks@example.test -d -"),
    ] {
        let words: Vec<&str> = command.split(' ').collect();
        run(words[0], &words[1..], message.as_bytes()).await.ok();
    }
    for mail in hop.mails(7).await {
        assert!(mail.body().replace("\r\n", "\n").trim_end() == body.trim_end(), "{:?}: {:.200}", mail.to, mail.body());
    }
}
