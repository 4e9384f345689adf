//! Sloppy mail arrives as its author meant it.

use crate::support::*;

/// Sends `wire` between DATA and CRLF.CRLF exactly as it is, and gives what reaches the hop.
async fn relayed(wires: &[&str]) -> Vec<Mail> {
    let hop = Hop::start();
    let relay = Relay::to(&hop).outbound("connections = 1").start().await;
    let mut client = relay.client().await;
    let mut arrived = Vec::new();
    for wire in wires {
        for is_byte_by_byte in [false, true] {
            client.is_byte_by_byte = is_byte_by_byte;
            client.send_raw("b@example.test", wire.as_bytes()).await;
        }
        let mut pair = hop.mails(2 * arrived.len() + 2).await.split_off(2 * arrived.len());
        assert_eq!((pair[0].body(), pair[0].fields("Subject")), (pair[1].body(), pair[1].fields("Subject")));
        arrived.push(pair.remove(0));
    }
    arrived
}

#[tokio::test]
async fn dots_after_a_bare_lf_arrive_as_written_whether_or_not_the_client_doubled_them() {
    let header = MESSAGE.replace("\r\n", "\n");
    for wire in ["../run.sh\n..\n...\n...x\nend", "./run.sh\n.\n..\n..x\nend"] {
        let arrived = relayed(&[&format!("{header}{wire}")]).await;
        assert_eq!(arrived[0].below_received(), format!("{MESSAGE}./run.sh\r\n.\r\n..\r\n..x\r\nend\r\n"));
    }
}

#[tokio::test]
async fn blind_copies_and_the_other_fields_that_must_not_travel_are_removed() {
    let private = "BCC: secret@example.test,\r\n other@example.test\r\nResent-Bcc : x@example.test\r\n\
                   Return-Path: <old@example.test>\r\nContent-Length: 9\r\nbcc:\r\n";

    let arrived = relayed(&[&format!("{private}{MESSAGE}Bcc: in the body")]).await;
    assert_eq!(arrived[0].below_received(), format!("{MESSAGE}Bcc: in the body\r\n"));
}

#[tokio::test]
async fn text_that_runs_on_from_the_header_gets_its_empty_line() {
    let wires = ["Subject: x\r\ndisk 3 has failed", "Subject: x\ndisk 3 has failed\nBcc: text\n\nmore", " indented"];
    let bodies = ["disk 3 has failed\r\n", "disk 3 has failed\r\nBcc: text\r\n\r\nmore\r\n", " indented\r\n"];
    assert_eq!(relayed(&wires).await.iter().map(Mail::body).collect::<Vec<_>>(), bodies);
}

#[tokio::test]
async fn cr_only_mail_keeps_its_lines_and_a_stray_cr_never_ends_the_header() {
    let long = format!("Subject: x\r\r{}", "line\r\r".repeat(600));
    let mails = relayed(&["Subject: x\r\rone\r\rtwo", "Subject: x\r\r\n\r\r\none\r\r\ntwo", &long]).await;
    assert_eq!([mails[0].body(), mails[1].body()], ["one\r\n\r\ntwo\r\n", "one\r\ntwo\r\n"]);
    assert_eq!(mails[2].body().trim_end(), "line\r\n\r\n".repeat(600).trim_end());
    let rest = MESSAGE.trim_end();
    for stray in ["X-A: one\rtwo\r\n", "X-0: 0\r\nX-A: one\rtwo\r\n", "X-A: one\r\rtwo\r\n\r"] {
        let mail = relayed(&[&format!("{stray}{rest}")]).await.remove(0);
        assert_eq!(mail.fields("X-A")[0].split_whitespace().collect::<Vec<_>>(), ["one", "two"]);
        assert_eq!((mail.fields("Date").len(), mail.body()), (1, "A body.\r\n"));
    }
}

#[tokio::test]
async fn an_author_is_added_and_bare_names_get_the_host_name() {
    let cases = [
        ("Subject: x", "From", "ann@example.test"),
        ("From:", "From", "<ann@example.test>"),
        ("From: Office Scanner", "From", "Office Scanner <ann@example.test>"),
        ("From: root (Cron Daemon)", "From", "root@relay.test (Cron Daemon)"),
        ("from: Cron <root>", "From", "Cron <root@relay.test>"),
        ("From: Doe, John <j@example.test>", "From", "Doe, John <j@example.test>"),
        ("To: root,\r\n \"a, b\" <c@d.test>, ops", "To", "root@relay.test, \"a, b\" <c@d.test>, ops@relay.test"),
        ("Cc: team: ann, b@c.test;", "Cc", "team: ann@relay.test, b@c.test;"),
        ("To: undisclosed-recipients:;", "To", "undisclosed-recipients:;"),
        ("Reply-To: (only, a comment)", "Reply-To", "(only, a comment)"),
    ];
    let wires: Vec<String> = cases.iter().map(|(field, ..)| format!("{field}\r\n\r\ntext")).collect();
    let mails = relayed(&wires.iter().map(String::as_str).collect::<Vec<_>>()).await;
    for (mail, (_, name, value)) in mails.iter().zip(cases) {
        assert_eq!(mail.fields(name), [value]);
    }
}

#[tokio::test]
async fn nothing_that_the_client_has_signed_is_touched() {
    let signed =
        "DKIM-Signature: v=1; h=To:\r\n date : Message-ID:Content-Length; b=x\r\nTo: root\r\nContent-Length: 6\r\n";
    let mail = relayed(&[&format!("Bcc: b@example.test\r\n{signed}\r\ntext")]).await.remove(0);
    assert_eq!(mail.below_received(), format!("{signed}\r\ntext\r\n"));
}

#[tokio::test]
async fn rewriting_leaves_no_old_sender_and_keeps_a_latin_1_name() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).outbound("rewrite_sender = 'relay@new.test'\nconnections = 1").start().await;
    let others = b"Sender: ann@old.test\r\nResent-From: ann@old.test\r\n\r\ntext";
    for from in [&b"From: M\xfcller <ann@old.test>\r\n"[..], b"From: relay@new.test\r\n"] {
        relay.client().await.send_raw("b@example.test", &[from, others].concat()).await;
    }
    let mails = hop.mails(2).await;
    assert_eq!(mails[0].fields("From"), ["\"Müller\" <relay@new.test>"]);
    assert_eq!(mails[0].fields("Reply-To"), ["\"Müller\" <ann@old.test>"]);
    assert_eq!(mails[0].data.matches("old.test").count(), 1);
    assert_lacks(&mails[1].data, "old.test");
}
