//! Sloppy mail arrives as its author meant it.

use crate::support::*;

/// Sends `wire` between DATA and CRLF.CRLF exactly as it is, and gives what reaches the hop.
async fn relayed(wire: &str) -> String {
    let hop = Hop::start();
    let relay = Relay::to(&hop).start().await;
    for is_byte_by_byte in [false, true] {
        let mut client = relay.client().await;
        client.dialog("> MAIL FROM:<ann@example.test>\n< 250\n> RCPT TO:<b@example.test>\n< 250\n> DATA\n< 354").await;
        client.is_byte_by_byte = is_byte_by_byte;
        assert_has(client.ask(&format!("{wire}\r\n.")).await, "250 2.0.0");
    }
    let mails = hop.mails(2).await;
    let body = |mail: &Mail| mail.data.split_once("\r\n\r\n").unwrap().1.to_owned();
    assert_eq!(body(&mails[0]), body(&mails[1]));
    mails[0].below_received().to_owned()
}

#[tokio::test]
async fn dots_after_a_bare_lf_arrive_as_written_whether_or_not_the_client_doubled_them() {
    let header = MESSAGE.replace("\r\n", "\n");
    for wire in ["../run.sh\n..\n...\n...x\nend", "./run.sh\n.\n..\n..x\nend"] {
        let arrived = relayed(&format!("{header}{wire}")).await;
        assert_eq!(arrived, format!("{MESSAGE}./run.sh\r\n.\r\n..\r\n..x\r\nend\r\n"));
    }
}

#[tokio::test]
async fn blind_copies_and_the_other_fields_that_must_not_travel_are_removed() {
    let private = "BCC: secret@example.test,\r\n other@example.test\r\nResent-Bcc : x@example.test\r\n\
                   Return-Path: <old@example.test>\r\nContent-Length: 9\r\nbcc:\r\n";

    let arrived = relayed(&format!("{private}{MESSAGE}Bcc: in the body")).await;

    assert_eq!(arrived, format!("{MESSAGE}Bcc: in the body\r\n"));
}
