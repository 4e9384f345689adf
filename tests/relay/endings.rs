//! Error processors and reports.

use mail_parser::{MessageParser, MimeHeaders};

use crate::support::*;

#[tokio::test]
async fn recipients_that_end_together_share_one_report() {
    let hop = Hop::start().on("RCPT TO:<b@", "550 5.1.1 no such user").on("RCPT TO:<c@", "554 blocked");
    let relay = Relay::to(&hop).start().await;

    relay.submit(&["b@example.test", "c@example.test"]).await;

    let report = hop.mail().await;
    assert_eq!((report.from.as_str(), report.recipients()), ("<>", vec!["ann@example.test"]));
    let parsed = MessageParser::default().parse(&report.data).unwrap();
    assert_eq!(parsed.content_type().unwrap().attribute("report-type"), Some("delivery-status"));
    let types: Vec<_> = parsed.parts.iter().map(|part| part.content_type().unwrap().subtype().unwrap()).collect();
    assert_eq!(types, ["report", "plain", "delivery-status", "rfc822"]);
    assert_has(
        &report.data,
        "b@example.test\r\nAction: failed\r\nStatus: 5.1.1\r\nRemote-MTA: dns; 127.0.0.1\r\nDiagnostic-Code: smtp; 550 5.1.1 no such user\r\n",
    );
    assert_has(&report.data, "c@example.test\r\nAction: failed\r\nStatus: 5.0.0\r\n");
    assert_has(&report.data, MESSAGE);
}

#[tokio::test]
async fn a_report_is_kept_and_never_bounced_even_across_a_restart() {
    let hop = Hop::start().on("RCPT", "550 5.7.1 no");
    let mut relay = Relay::to(&hop).outbound("rewrite_sender = 'relay@example.test'").start().await;
    relay.submit(&["b@example.test"]).await;
    relay
        .shows(
            "select sender, recipient from dead_letters order by id",
            &["ann@example.test|b@example.test", "|ann@example.test"],
        )
        .await;

    relay.kill();
    relay.start().await;

    assert_eq!(relay.sql("select count(*) from queue"), ["0"]);
    assert_eq!([hop.heard("MAIL").len(), hop.heard("MAIL FROM:<relay@").len()], [2, 2]);
}

#[tokio::test]
async fn drop_keeps_nothing_but_a_report_that_cannot_be_delivered() {
    let hop = Hop::start().on("RCPT", "550 5.7.1 no");
    let relay = Relay::to(&hop).more("[processor.error]\ntype = 'drop'").start().await;

    let id = relay.submit(&["b@example.test"]).await;

    relay.shows("select recipient from dead_letters", &["ann@example.test"]).await;
    relay.logs(&format!("dropped id={id}")).await;
}

#[tokio::test]
async fn hold_leaves_mail_in_the_queue_until_it_is_released() {
    let hop = Hop::start().once("RCPT", "550 5.7.1 no");
    let relay = Relay::to(&hop).retry("errorProcessor = 'desk'").more("[processor.desk]\ntype = 'Hold'").start().await;
    let id = relay.submit(&["b@example.test"]).await;
    relay.shows("select state, reason from stuck_mail", &["held|held by processor desk: 550 5.7.1 no"]).await;
    relay.logs(&format!("ERROR held id={id}")).await;

    relay.run(&format!("queue release {id}")).await.ok();

    assert_eq!(hop.recipients_of(1).await, ["b@example.test"]);
}

#[tokio::test]
async fn a_fallback_gets_exhausted_mail_but_not_rejected_mail() {
    let hop = Hop::start().on("RCPT TO:<late@", "450 4.2.0 first").on("RCPT", "550 5.1.1 who?");
    let backup = Hop::start().on("RCPT", "451 4.2.0 last");
    let tables = "[processor.backup.retry]\ndelay_time = '2*50ms'\nerror_processor = 'archive'\n[processor.archive]\ntype = 'dead_letter'\nbounce = false";
    let relay = Relay::to(&hop)
        .delay_time("50ms")
        .retry("error_processor = 'backup'")
        .processor("backup", &backup)
        .more(tables)
        .start()
        .await;

    relay.submit(&["late@example.test", "nobody@example.test"]).await;

    let rows = [
        "late@example.test|archive|backup|exhausted|450 4.2.0 first|451 4.2.0 last",
        "nobody@example.test|archive|outbound|rejected|550 5.1.1 who?|550 5.1.1 who?",
    ];
    relay.shows("select recipient, processor, source_processor, cause, original_error, last_error from dead_letters order by 1", &rows).await;
    assert_eq!([backup.heard("RCPT").len(), backup.heard("RCPT TO:<late@").len()], [3, 3]);
}

#[tokio::test]
async fn mail_is_warned_about_once_and_expires_on_time_behind_a_failure_timer() {
    let (hop, reports) = (Hop::down(), Hop::start());
    let own_policy =
        "[processor.outbound.retry]\nwarn_after = '300ms'\nexpire_after = '2s'\nfailure_timer = { initial = '1h' }";
    let relay = Relay::to(&hop).reports_to(&reports).more(own_policy).start().await;

    relay.submit_many(2, "example.test").await;

    relay
        .shows(
            "select count(*) from dead_letters where cause = 'expired' and last_error like 'cannot connect%'",
            &["2"],
        )
        .await;
    relay.drained().await;
    let count = |text: &str| reports.state().mails.iter().filter(|mail| mail.data.contains(text)).count();
    assert_eq!([count("Action: delayed"), count("Action: failed\r\nStatus: 4.4.7")], [2, 2]);
}

#[tokio::test]
async fn the_report_of_a_message_too_large_for_the_hop_fits_through_it() {
    let hop = Hop::start().offering(&["SIZE 20000"]);
    let relay = Relay::to(&hop).start().await;

    relay.send("a@example.test", &["b@example.test"], &(MESSAGE.to_owned() + &"filler\r\n".repeat(4000))).await;

    let report = hop.mail().await.data;
    assert_has(&report, "Status: 5.3.4");
    assert_has(&report, "text/rfc822-headers");
}
