//! How many reports a sender gets, and what they look like.

use crate::support::*;

#[tokio::test]
async fn failures_at_many_domains_share_a_report() {
    let hop = Hop::start().on("RCPT TO:<r@", "550 5.1.1 no such user");
    let dns = Nameserver::start("* A 127.0.0.1").await;
    let relay = Relay::by_mx(&dns, &hop).more("[processor.error]\ntype = 'drop'").start().await;
    let to: Vec<String> = (0..200).map(|number| format!("r@d{number}.test")).collect();
    relay.submit(&to.iter().map(String::as_str).collect::<Vec<_>>()).await;
    relay.shows("select count(*) from spool_message", &["0"]).await;
    let reports = hop.mails(1).await;
    assert!(reports.len() <= 2, "{}", reports.len());
    assert_eq!(reports.iter().map(|report| report.data.matches("Action: failed").count()).sum::<usize>(), 200);
}

#[tokio::test]
async fn a_report_that_waits_for_a_silent_domain_survives_a_kill_and_goes_in_the_end() {
    let hop = Hop::start().on("RCPT TO:<gone@", "550 5.1.1 no such user").on("RCPT TO:<slow@", HANG);
    let dns = Nameserver::start("* A 127.0.0.1").await;
    let mut relay = Relay::by_mx(&dns, &hop).start().await;
    relay.submit(&["gone@a.test", "slow@b.test"]).await;
    relay.shows("select count(*) from dead_letters", &["1"]).await;
    relay.kill();
    relay.start().await;
    assert_has(hop.mail().await.data, "Final-Recipient: rfc822; gone@a.test");
}

#[tokio::test]
async fn reports_about_international_mail_follow_rfc_6533() {
    let hop = Hop::start().offering(&["SMTPUTF8", "8BITMIME"]).on("RCPT TO:<gone@", "550 5.1.1 no such user");
    let relay = Relay::to(&hop).start().await;
    relay.send("<ann@bücher.test> SMTPUTF8", &["gone@example.test"], "Subject: Grüße\r\n\r\ntext\r\n").await;
    let report = hop.mail().await;
    assert_eq!(report.fields("To"), ["<ann@xn--bcher-kva.test>"]);
    assert_has(&report.data, "Content-Type: message/global\r\n");
    assert_has(&report.data, "Content-Type: message/global-delivery-status\r\n");

    relay.send("<jörg@example.test> SMTPUTF8 RET=HDRS", &["gone@example.test"], MESSAGE).await;
    let report = hop.mails(2).await.remove(1);
    assert_has(&report.from, "SMTPUTF8");
    assert_has(&report.data, "Content-Type: text/rfc822-headers");
}

#[tokio::test]
async fn reports_on_replayed_mail_are_not_sent() {
    for answer_to_reports in ["550 5.1.1 no such user", "450 4.2.0 later"] {
        let hop = Hop::start().on("RCPT TO:<ann@", answer_to_reports).on("RCPT", "550 5.1.1 no such user");
        let relay = Relay::to(&hop).start().await;
        relay.submit(&["b@example.test", "c@example.test"]).await;
        relay.shows("select count(*) from attempts", &["3"]).await;
        hop.behave();
        relay.run("dead replay --all").await.ok();
        relay.shows("select count(*) from spool_message", &["0"]).await;
        assert_eq!(hop.recipients_of(1).await, ["b@example.test c@example.test"]);
    }
}

#[tokio::test]
async fn a_report_is_signed_with_the_key_of_the_hosts_domain() {
    let hop = Hop::start().on("RCPT TO:<gone@", "550 5.1.1 no such user");
    let plan = Relay::to(&hop).hostname("mx.example.test");
    let mut relay = plan.more("[[dkim]]\ndomain = 'example.test'\nselector = 's'\nkey = 's.pem'").prepare();
    relay.run("dkim keygen --domain example.test --key s.pem --algorithm ed25519").await.ok();
    relay.start().await;
    relay.submit(&["gone@example.test"]).await;
    assert_has(&hop.mail().await.fields("DKIM-Signature")[0], "d=example.test;");
}
