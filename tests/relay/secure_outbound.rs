//! TLS, logins, rewriting and signing on the way out.

use crate::support::*;

const LOGIN: &str = "username = 'me'\npassword = 'hunter22'";

async fn is_stuck_on(relay: &Relay, fault: &str, error: &str) {
    relay.submit(&["b@example.test"]).await;
    relay.shows("select fault from destinations", &[fault]).await;
    assert_has(&relay.sql("select reason from stuck_mail")[0], error);
}

#[tokio::test]
async fn each_mode_encrypts_as_it_says() {
    let certificate = Certificate::new();
    let pinned = format!("fingerprint = '{}'", certificate.fingerprint());
    for (settings, is_implicit, is_encrypted) in [
        ("", false, true),
        ("tls = 'none'", false, false),
        ("tls = 'required'\nca_file = 'ca.pem'", false, true),
        ("tls = 'implicit'\nca_file = 'ca.pem'", true, true),
        (&pinned, false, true),
    ] {
        let hop = Hop::start().with_tls(&certificate, is_implicit);
        let relay = Relay::to(&hop).outbound(settings).file("ca.pem", &certificate.authority).start().await;

        relay.submit(&["b@example.test"]).await;

        assert_eq!(hop.mail().await.is_encrypted, is_encrypted, "{settings}");
    }
}

#[tokio::test]
async fn the_systems_roots_are_trusted() {
    let certificate = Certificate::new();
    let hop = Hop::start().with_tls(&certificate, false);
    let plan = Relay::to(&hop).outbound("tls = 'required'").file("roots.pem", &certificate.authority);
    let relay = plan.under(&["env", "SSL_CERT_FILE=roots.pem"]).start().await;

    relay.submit(&["b@example.test"]).await;

    assert!(hop.mail().await.is_encrypted);
}

#[tokio::test]
async fn credentials_never_cross_an_unverified_or_plain_connection() {
    let (certificate, other) = (Certificate::new(), Certificate::new());
    let pinned = format!("fingerprint = '{}'", other.fingerprint());
    for (has_tls, settings, error) in [
        (false, "", "does not offer STARTTLS"),
        (true, "", "not trusted"),
        (true, "tls = 'opportunistic'", "not trusted"),
        (true, &pinned, "another fingerprint"),
    ] {
        let hop = Hop::start().offering(&["AUTH PLAIN"]);
        let hop = if has_tls { hop.with_tls(&certificate, false) } else { hop };
        let relay = Relay::to(&hop).outbound(LOGIN).outbound(settings).start().await;

        is_stuck_on(&relay, "setup", error).await;

        assert!(hop.heard("AUTH").is_empty() && hop.heard("MAIL").is_empty());
    }
}

#[tokio::test]
async fn a_broken_handshake_falls_back_only_when_tls_was_a_bonus() {
    let certificate = Certificate::new();
    let hop = Hop::start().with_tls(&certificate, false).on("HANDSHAKE", CLOSE);

    let strict = Relay::to(&hop).trusting(&certificate).start().await;
    is_stuck_on(&strict, "network", "in the TLS handshake").await;

    let lenient = Relay::to(&hop).start().await;
    lenient.submit(&["b@example.test"]).await;
    assert!(!hop.mail().await.is_encrypted);
}

#[tokio::test]
async fn tls_that_fails_before_or_after_the_handshake_falls_back_too() {
    let offering = || Hop::start().with_tls(&Certificate::new(), false);
    let late = offering().script(|event, mail| (event.starts_with("EHLO") && mail.is_encrypted).then(|| CLOSE.into()));
    for hop in [offering().on("STARTTLS", "454 4.7.0 not now"), offering().on("STARTTLS", "421 bye"), late] {
        let relay = Relay::to(&hop).start().await;

        relay.submit(&["b@example.test"]).await;

        assert!(!hop.mail().await.is_encrypted);
    }
}

#[tokio::test]
async fn the_mechanism_is_chosen_from_what_the_hop_offers() {
    for (offer, mechanism) in [("AUTH LOGIN PLAIN", "PLAIN"), ("AUTH LOGIN XOAUTH2", "LOGIN"), ("AUTH=LOGIN", "LOGIN")]
    {
        let certificate = Certificate::new();
        let hop = Hop::start().offering(&[offer]).with_tls(&certificate, false);
        let relay = Relay::to(&hop).trusting(&certificate).outbound(LOGIN).start().await;

        relay.submit(&["b@example.test"]).await;

        assert_eq!(hop.mail().await.login.unwrap(), format!("{mechanism} me hunter22"));
    }
}

#[tokio::test]
async fn a_wrong_password_bounces_nothing_and_a_reload_mends_it() {
    let hop = Hop::start().offering(&["AUTH PLAIN"]).on("AUTH PLAIN me hunter22", "535 5.7.8 hunter22 is wrong");
    let mut relay = Relay::to(&hop).outbound("tls = 'none'").outbound(LOGIN).start().await;

    relay.submit_many(20, "example.test").await;

    relay
        .shows(
            "select count(*), reason from stuck_mail",
            &["20|destination failing (setup): 535 5.7.8 (secret) is wrong"],
        )
        .await;
    let status = relay.run("status").await.ok();
    for part in ["Mail is stuck.", "login refused for", "20 messages wait; the first gives up on", "Check the password"]
    {
        assert_has(&status, part);
    }
    assert_eq!(hop.heard("AUTH").len(), 1);

    relay
        .reload(Relay::to(&hop).outbound("tls = 'none'\nusername = 'me'\npassword_file = 'pw'").file("pw", "right\n"))
        .await;
    assert!(hop.mails(20).await.iter().all(|mail| mail.from == "<ann@example.test>"));
    assert_lacks(relay.log(), "hunter22");
}

#[tokio::test]
async fn two_accounts_at_one_host_never_share_a_connection() {
    let hop = Hop::start().offering(&["AUTH PLAIN"]);
    let other =
        "tls = 'none'\nusername = 'other'\npassword = 'x'\n[[route]]\nrecipient = '*@other.test'\nprocessor = 'other'";
    let relay =
        Relay::to(&hop).outbound("tls = 'none'").outbound(LOGIN).processor("other", &hop).more(other).start().await;

    for _ in 0..3 {
        relay.submit(&["b@me.test", "b@other.test"]).await;
    }

    for mail in hop.mails(6).await {
        assert_eq!(mail.recipients(), [format!("b@{}.test", mail.login.as_ref().unwrap().split(' ').nth(1).unwrap())]);
    }
}

#[tokio::test]
async fn rewriting_changes_the_sender_but_not_where_replies_and_reports_go() {
    let hop = Hop::start().on("RCPT TO:<gone@", "550 5.1.1 who?");
    let relay = Relay::to(&hop).outbound("rewrite_sender = 'relay@corp.test'").start().await;

    relay.submit(&["b@example.test", "gone@example.test"]).await;

    let mails = hop.mails(2).await;
    assert_eq!(mails[0].from, "<relay@corp.test>");
    assert_has(&mails[0].data, "From: \"Ann\" <relay@corp.test>\r\nReply-To: \"Ann\" <ann@example.test>\r\n\r\n");
    assert_eq!((mails[1].from.as_str(), mails[1].recipients()), ("<relay@corp.test>", vec!["ann@example.test"]));
}

#[tokio::test]
async fn the_key_is_chosen_by_the_from_domain_after_rewriting() {
    let hop = Hop::start();
    let key = |domain: &str| format!("[[dkim]]\ndomain = '{domain}'\nselector = 's1'\nkey = 'dkim.pem'");
    let mut relay = Relay::to(&hop)
        .outbound("rewrite_sender = 'relay@Corp.test'")
        .more(&key("example.test"))
        .more(&key("corp.test"))
        .prepare();
    let keygen = "dkim keygen --domain corp.test --selector s1 --key dkim.pem --algorithm ed25519";
    assert_has(relay.run(keygen).await.ok(), "s1._domainkey.corp.test. IN TXT \"v=DKIM1; k=ed25519; p=");
    assert_has(relay.run(keygen).await.failed(1), "exists");
    relay.start().await;

    relay.submit(&["b@example.test"]).await;

    let data = hop.mail().await.data;
    assert!(data.starts_with("DKIM-Signature: v=1; a=ed25519-sha256; s=s1; d=corp.test;"), "{data}");
    assert_eq!(data.matches("DKIM-Signature").count(), 1);
}
