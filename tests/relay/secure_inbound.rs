//! TLS, logins and the PROXY protocol at the listener.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::*;

async fn upgraded(relay: &Relay, certificate: &Certificate) -> std::io::Result<Client> {
    let mut client = relay.client().await;
    client.dialog("> STARTTLS\n< 220").await;
    let mut client = client.secure(certificate).await?;
    client.ask("EHLO client.test").await;
    Ok(client)
}

fn plain(user: &str, password: &str) -> String {
    format!("AUTH PLAIN {}", BASE64_STANDARD.encode(format!("\0{user}\0{password}")))
}

#[tokio::test]
async fn required_tls_comes_before_mail_and_forgets_what_was_sent_in_the_clear() {
    let (hop, certificate) = (Hop::start(), Certificate::new());
    let relay = Relay::to(&hop).certificate(&certificate).listener("tls = 'required'").start().await;
    let mut client = relay.client().await;

    client.dialog("> MAIL FROM:<a@example.test>\n< 530 5.7.0\n> STARTTLS\n> EHLO injected\n< 220").await;
    let mut client = client.secure(&certificate).await.unwrap();
    client.dialog("> NOOP\n< 250 2.0.0 Ok").await;
    assert_lacks(client.ask("EHLO client.test").await, "STARTTLS");
    client.send("a@example.test", &["b@example.test"], MESSAGE).await.unwrap();

    assert_has(hop.mail().await.data, "with ESMTPS id");
}

#[tokio::test]
async fn implicit_tls_greets_after_the_handshake() {
    let (hop, certificate) = (Hop::start(), Certificate::new());
    let relay = Relay::to(&hop).certificate(&certificate).listener("tls = 'implicit'").start().await;

    let mut client = Client::connect(relay.port).await.unwrap().secure(&certificate).await.unwrap();

    client.dialog("< 220\n> EHLO client.test\n< 250\n> STARTTLS\n< 503").await;
    client.send("a@example.test", &["b@example.test"], MESSAGE).await.unwrap();
}

#[tokio::test]
async fn a_renewed_certificate_is_picked_up_and_a_bad_one_is_not() {
    let (hop, old, new) = (Hop::start(), Certificate::new(), Certificate::new());
    let relay = Relay::to(&hop).certificate(&old).start().await;

    std::fs::write(relay.path("cert.pem"), &new.chain).unwrap();
    relay.logs("the old one stays in use").await;
    assert!(upgraded(&relay, &old).await.is_ok());

    std::fs::write(relay.path("key.pem"), &new.key).unwrap();
    relay.logs("loaded the changed certificate").await;
    assert!(upgraded(&relay, &new).await.is_ok());
}

#[tokio::test]
async fn a_login_under_tls_opens_the_relay_and_can_pick_a_route() {
    let (hop, anns, certificate) = (Hop::start(), Hop::start(), Certificate::new());
    let plan = Relay::to(&hop).certificate(&certificate).user("ann", "pässword").await;
    let relay = plan.processor("anns", &anns).more("[[route]]\nuser = 'ANN'\nprocessor = 'anns'").start().await;

    let mut clear = relay.client().await;
    assert_lacks(clear.ask("EHLO client.test").await, "AUTH");
    assert_has(clear.ask(&plain("ann", "pässword")).await, "538 5.7.11");
    assert_has(clear.send("a@example.test", &["b@example.test"], MESSAGE).await.unwrap_err(), "530 5.7.0");

    let login = format!("> AUTH LOGIN\n< 334\n> QW5u\n< 334\n> {}\n< 235", BASE64_STANDARD.encode("pässword"));
    for script in
        [format!("> {}\n< 235", plain("ann", "pässword")), format!("> AUTH PLAIN\n< 334\n> *\n< 501\n{login}")]
    {
        let mut client = upgraded(&relay, &certificate).await.unwrap();
        client.dialog(&script).await;
        client.send("a@example.test", &["b@example.test"], MESSAGE).await.unwrap();
    }

    assert_has(&anns.mails(2).await[1].data, "with ESMTPSA id");
    assert_lacks(relay.log(), "pässword");
}

#[tokio::test]
async fn wrong_logins_look_alike_and_are_slowed_and_limited() {
    let (hop, certificate) = (Hop::start(), Certificate::new());
    let relay = Relay::to(&hop).certificate(&certificate).user("ann", "right").await.start().await;
    let attempt = async |user: &str, password: &str| {
        upgraded(&relay, &certificate).await.unwrap().ask(&plain(user, password)).await
    };
    assert_has(attempt("ann", "right").await, "235");

    let started = std::time::Instant::now();
    let guesses = ["ann", "nobody"].repeat(5).into_iter().map(|user| attempt(user, "wrong"));
    let replies = futures_util::future::join_all(guesses).await;

    assert_eq!(replies, ["535 5.7.8 Authentication failed"; 10]);
    assert!(started.elapsed().as_secs() >= 1);
    assert_has(attempt("ann", "right").await, "454 4.7.0 Too many failed logins");
}

#[tokio::test]
async fn a_changed_password_ends_the_remembered_one() {
    let (hop, certificate) = (Hop::start(), Certificate::new());
    let relay = Relay::to(&hop).certificate(&certificate).user("ann", "old").await.start().await;
    let attempt =
        async |password: &str| upgraded(&relay, &certificate).await.unwrap().ask(&plain("ann", password)).await;
    assert_has(attempt("old").await, "235");

    let hash = respool(&["hash-password"], "new\r\n").await.ok();
    std::fs::write(relay.path("users"), format!("\u{feff}# staff\r\n\r\n Ann : {}\r\n", hash.trim())).unwrap();
    relay.logs("loaded the changed users file").await;

    assert_has(attempt("old").await, "535");
    assert_has(attempt("new").await, "235");
}

#[tokio::test]
async fn behind_a_proxy_allow_applies_to_the_real_client() {
    let hop = Hop::start();
    let relay =
        Relay::to(&hop).listener("proxy_from = '127.0.0.1'\nallow = ['192.0.2.0/24', '127.0.0.1']").start().await;
    let version_2 = [b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c", &[192, 0, 2, 9, 127, 0, 0, 1, 4, 0, 0, 25][..]].concat();

    for (header, outcome) in [
        (&b"PROXY TCP4 192.0.2.7 127.0.0.1 1024 25\r\n"[..], "accepted"),
        (b"PROXY TCP6 ::ffff:192.0.2.8 ::1 1024 25\r\n", "accepted"),
        (&version_2, "accepted"),
        (b"PROXY TCP4 198.51.100.1 127.0.0.1 1024 25\r\n", "554 5.7.1"),
        (b"PROXY UNKNOWN\r\n", "554 5.7.1"),
        (b"EHLO no.header.test\r\n", "closed"),
    ] {
        let mut client = Client::connect(relay.port).await.unwrap();
        client.is_byte_by_byte = header[0] == b'\r';
        client.write(header).await.unwrap();
        client.reply().await;
        client.ask("EHLO client.test").await;
        let sent = client.send("a@example.test", &["b@example.test"], MESSAGE).await;
        assert_has(sent.err().unwrap_or("accepted".into()), outcome);
    }

    assert!(hop.mails(3).await.iter().any(|mail| mail.data.contains("([192.0.2.8])")));
}

#[tokio::test]
async fn a_proxy_header_from_anyone_else_is_a_bad_command() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).listener("proxy_from = '10.0.0.5'").start().await;

    relay.client().await.dialog("> PROXY TCP4 192.0.2.7 127.0.0.1 1024 25\n< 500").await;
}
