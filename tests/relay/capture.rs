//! Captured mail, and the parts of any stored message.

use serde_json::{Value, json};

use crate::sendmail::sendmail;
use crate::support::*;

const CAPTURE: &str = "--capture --http 127.0.0.1:0";
const INBOX: &str = "[processor.inbox]\ntype = 'capture'\n";
const ROUTE: &str = "[[route]]\nrecipient = '*@qa.test'\nprocessor = 'inbox'\n";
const ORDER: &str = "From: =?utf-8?q?Sh=C3=B6p?= <shop@example.test>\r\nSubject: Order\r\nMIME-Version: 1.0\r\n\
    Content-Type: multipart/mixed; boundary=outer\r\n\r\n\
    --outer\r\nContent-Type: multipart/alternative; boundary=inner\r\n\r\n\
    --inner\r\nContent-Type: text/plain; charset=iso-8859-1\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\nGr=FC=DFe\r\n\
    --inner\r\nContent-Type: text/html\r\n\r\n<b>Hello</b>\r\n--inner--\r\n\
    --outer\r\nContent-Type: application/pdf\r\nContent-Disposition: attachment; filename=\"bill.pdf\"\r\n\
    Content-Transfer-Encoding: base64\r\n\r\nJVBERg==\r\n--outer--\r\n";

async fn get(relay: &Relay, path: &str) -> reqwest::Response {
    web().get(relay.url(&format!("/api/v1/{path}"))).send().await.unwrap()
}

#[tokio::test]
async fn capture_keeps_all_mail_whatever_the_config_says_and_commands_find_it() {
    let (hop, endpoint) = (Hop::start(), Endpoint::start().await);
    let plan = Relay::to(&hop)
        .outbound("username = 'u'\npassword_file = 'absent'")
        .processor("other", &hop)
        .more("[[route]]\nrecipient = 'routed@*'\nprocessor = 'other'")
        .more("[[rule]]\nrecipient = 'held@x.test'\nhold = true\n[[rule]]\nrecipient = 'junk@x.test'\ndiscard = true")
        .more(&endpoint.hook("events = 'delivered'"));
    let relay = plan.flags(CAPTURE).start().await;

    let id = relay.submit(&["<a@x.test> NOTIFY=SUCCESS", "routed@x.test", "held@x.test", "junk@x.test"]).await;

    let outcomes: Vec<Value> = relay.json("history").await.iter().map(|row| row["outcome"].clone()).collect();
    assert_eq!(outcomes, ["delivered"; 4]);
    assert!(relay.run(&format!("queue cat {id}")).await.ok().ends_with(MESSAGE));
    assert!(get(&relay, &format!("queue/{id}/raw")).await.text().await.unwrap().ends_with(MESSAGE));
    assert_has(relay.run("status").await.ok(), "Mail is captured, and nothing is sent.");
    endpoint.events(4).await;
    assert!(relay.path("capture.db").exists() && !relay.path("respool.db").exists());
    assert!(hop.heard("").is_empty());
}

async fn no_later_run_sends_it(plan: Plan, hop: &Hop) {
    let mut relay = plan.clone().flags(CAPTURE).start().await;
    relay.run("destination pause --all").await.ok();
    let id = relay.submit(&["held@x.test"]).await;
    relay.stop().await;

    relay.plan = plan;
    relay.start().await;
    for command in ["destination resume --all", "queue release --all", "queue retry --all", "dead replay --all"] {
        relay.run(command).await;
    }
    relay.submit(&["new@x.test"]).await;

    hop.falls_quiet().await;
    assert_eq!(hop.recipients_of(1).await, ["new@x.test"]);
    assert!(relay.run(&format!("queue cat {id}")).await.ok().ends_with(MESSAGE));

    relay.submit(&["held@x.test"]).await;
    relay.stop().await;
    relay.plan = relay.plan.clone().flags(CAPTURE);
    assert!(!relay.try_start().await);
    assert_has(relay.log(), "has queued mail for 1 recipient");
}

fn holding(hop: &Hop, repository: &str) -> Plan {
    Relay::to(hop)
        .retry(&format!("repository = '{repository}'"))
        .more("[[rule]]\nrecipient = 'held@x.test'\nhold = true")
}

#[tokio::test]
async fn no_later_run_sends_captured_mail_and_capture_refuses_queued_mail() {
    let hop = Hop::start();
    no_later_run_sends_it(holding(&hop, "respool.db"), &hop).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn on_postgresql_capture_works_and_shares_no_repository_with_an_ordinary_relay() {
    let (server, hop) = (Postgres::start("", &[]), Hop::start());
    let plan = holding(&hop, &server.url);
    let mut capturing = plan.clone().flags(CAPTURE).start().await;
    let mut ordinary = plan.clone().prepare();
    assert!(!ordinary.try_start().await);
    assert_has(ordinary.log(), "cannot share");
    capturing.stop().await;

    no_later_run_sends_it(plan, &hop).await;
}

#[tokio::test]
async fn capture_takes_from_its_own_drop_folder() {
    let relay = Relay::to(&Hop::down()).flags(CAPTURE).start().await;

    sendmail(&relay, "a@x.test", "Subject: Local\n\nx").await.ok();

    relay.says("history", "captured, and not sent").await;
}

#[tokio::test]
async fn a_capture_processor_keeps_its_share_of_a_message_until_its_time_is_over() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).more(INBOX).more("keep = '2s'").more(ROUTE).start().await;

    let id = relay.submit(&["a@qa.test", "b@x.test"]).await;

    assert_eq!(hop.recipients_of(1).await, ["b@x.test"]);
    relay.shows("select count(*) from history where outcome = 'delivered'", &["2"]).await;
    relay.shows("select count(*) from spool_body", &["0"]).await;
    assert_has(relay.run(&format!("queue cat {id}")).await.failed(1), "no stored message");
}

#[tokio::test]
async fn queued_mail_is_captured_once_a_route_or_a_fallback_says_so() {
    let hop = Hop::start().on("RCPT", "450 4.2.0 later");
    let plan = Relay::to(&hop).delay_time("1h").retry("error_processor = 'inbox'").more(INBOX);
    let mut relay = plan.clone().start().await;
    let ids = [relay.submit(&["a@qa.test"]).await, relay.submit(&["b@x.test"]).await];
    relay.shows("select sum(attempts) from queue", &["2"]).await;

    relay.reload(plan.more(ROUTE)).await;
    relay.run("queue fail --recipient b@x.test").await.ok();

    relay.drained().await;
    for id in ids {
        assert!(relay.run(&format!("queue cat {id}")).await.ok().ends_with(MESSAGE));
    }
}

#[tokio::test]
async fn salvage_keeps_captured_mail() {
    let mut relay = Relay::to(&Hop::down()).more(INBOX).more(ROUTE).start().await;
    let id = relay.submit(&["a@qa.test"]).await;
    relay.stop().await;

    relay.run("salvage --to new.db").await.ok();

    assert!(relay.run(&format!("queue cat {id} --repository new.db")).await.ok().ends_with(MESSAGE));
}

#[tokio::test]
async fn parts_gives_the_decoded_fields_text_html_and_attachments_of_any_stored_message() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    let id = relay.send("shop@example.test", &["a@x.test"], ORDER).await;

    let parts: Value = get(&relay, &format!("queue/{id}/parts")).await.json().await.unwrap();

    let from = json!({ "name": "From", "value": "Shöp <shop@example.test>" });
    assert!(parts["headers"].as_array().unwrap().contains(&from), "{parts}");
    assert_eq!([&parts["text"], &parts["html"]], ["Grüße", "<b>Hello</b>"]);
    let bill =
        json!({ "number": 0, "name": "bill.pdf", "content_type": "application/pdf", "content_id": null, "size": 4 });
    assert_eq!(parts["attachments"], json!([bill]));
    let download = get(&relay, &format!("queue/{id}/parts/0")).await;
    assert_eq!(download.headers()["content-disposition"], "attachment");
    assert_eq!(download.text().await.unwrap(), "%PDF");
    for path in [format!("queue/{id}/parts/1"), format!("queue/{id}/parts/x"), "queue/NONE/parts".into()] {
        assert_eq!(get(&relay, &path).await.status(), 404);
    }
}

#[tokio::test]
async fn a_message_that_nests_without_end_is_refused_and_does_no_harm() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    for (field, depth, status) in
        [("Content-Type", 499, 200), ("Content-Type", 30_000, 422), ("Con tent-Type", 30_000, 422)]
    {
        let nested = format!("{field}: message/rfc822\r\n\r\n").repeat(depth);
        let id =
            relay.send("a@x.test", &["b@x.test"], &format!("Content-Type: message/rfc822\r\n\r\n{nested}x\r\n")).await;

        assert_eq!(get(&relay, &format!("queue/{id}/parts")).await.status(), status);
    }
}

#[tokio::test]
async fn a_text_file_is_downloaded_in_the_character_set_that_it_was_sent_in() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    let table = ORDER.replace("application/pdf", "text/csv; charset=windows-1252").replace("JVBERg==", "Y2Fm6Q==");
    let id = relay.send("shop@example.test", &["a@x.test"], &table).await;

    assert_eq!(&*get(&relay, &format!("queue/{id}/parts/0")).await.bytes().await.unwrap(), b"caf\xe9");
}

#[tokio::test]
async fn check_warns_of_a_capture_that_gets_no_mail_or_gets_failed_mail() {
    for (retry, warning) in
        [("", "no route names processor inbox"), ("retry_processor = 'inbox'", "counts as delivered")]
    {
        let relay = Relay::through("'hop.test'").retry(retry).more(INBOX).prepare();

        assert_has(relay.run("check").await.err, warning);
    }
}
