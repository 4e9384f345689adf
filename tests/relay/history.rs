//! Did it arrive?

use serde_json::{Value, json};

use crate::support::*;

async fn recipients(relay: &Relay, filters: &str) -> Vec<String> {
    let rows = relay.json(format!("history {filters}").trim()).await;
    rows.iter().map(|row| row["recipient"].as_str().unwrap().split('@').next().unwrap().into()).collect()
}

#[tokio::test]
async fn history_has_each_recipient_with_its_outcome_and_finds_it_by_any_field() {
    let certificate = Certificate::new();
    let hop = Hop::start()
        .with_tls(&certificate, false)
        .on("RCPT TO:<gone", "550 5.1.1 no")
        .on("RCPT TO:<late", "450 4.2.0 later");
    let relay = Relay::to(&hop).more("[processor.error]\nbounce = false").http().start().await;
    let invoice = "Subject: =?utf-8?q?=C3=9Cberweisung_Rechnung?= 42\r\nMessage-ID: <Pay.42@shop.test>\r\n\r\ntext\r\n";
    let paid = relay.send("shop@example.test", &["done@example.test"], invoice).await;
    for to in ["gone", "late1", "late2", "late3"] {
        relay.submit(&[&format!("{to}@example.test")]).await;
        relay.shows(&format!("select count(*) from attempts where recipient like '{to}@%'"), &["1"]).await;
    }
    relay.run("queue hold --recipient late2@*").await.ok();
    let deleted = relay.json("queue list --recipient late3@*").await[0]["id"].as_str().unwrap().to_owned();
    relay.run(&format!("queue delete {deleted}")).await.ok();

    let outcomes = ["delivered|1|TLSv1.3", "failed|1|TLSv1.3", "queued|1|TLSv1.3", "held|1|TLSv1.3", "deleted|1|"];
    assert_eq!(relay.sql("select outcome, attempts, tls from history order by id"), outcomes);
    assert_eq!(recipients(&relay, "").await, ["late3", "late2", "late1", "gone", "done"]);
    for filters in [
        "--recipient DONE@example.test",
        "--sender shop@*",
        "--subject überweisung",
        "--message-id <pay.42@shop.test>",
        "--search RECHNUNG\t<done@example.test>",
        "--outcome Delivered --client 127.0.0.0/30 --since 1h --until 2999-01-01",
    ] {
        assert_eq!(recipients(&relay, filters).await, ["done"], "{filters}");
    }
    for filters in ["--until 1h", "--since 2999-01-01T00:00:00Z", "--user ann", "--client 10.0.0.0/8", "--subject %"] {
        assert!(recipients(&relay, filters).await.is_empty(), "{filters}");
    }
    assert_has(relay.run("history --since yesterdayish").await.failed(2), "write a date");
    assert_eq!(relay.json("dead list --subject hello --client 127.0.0.1").await.len(), 1);

    let story = relay.run(&format!("queue show {paid}")).await.ok();
    assert!(story.contains("Überweisung Rechnung 42") && story.contains("Finished"), "{story}");
    assert_has(relay.run(&format!("queue show {deleted}")).await.ok(), "deleted by the operator");

    let get = async |query: &str| -> Value {
        web().get(relay.url(&format!("/api/v1/history?{query}"))).send().await.unwrap().json().await.unwrap()
    };
    let rest = get(&format!("limit=3&after={}", get("limit=3").await["next"].as_str().unwrap())).await;
    assert_eq!([&rest["items"][1]["message_id"], &rest["next"]], [&json!("Pay.42@shop.test"), &Value::Null]);

    hop.behave();
    relay.run("dead replay --all").await.ok();
    relay.shows("select outcome from history where recipient like 'gone@%'", &["delivered"]).await;
}

#[tokio::test]
async fn our_reports_are_counted_apart_and_old_history_is_forgotten() {
    let hop = Hop::start().on("RCPT TO:<gone", "550 5.1.1 no");
    let relay = Relay::to(&hop).retry("history = '2s'").more("[processor.error]\ntype = 'drop'").start().await;
    relay.submit(&["gone@example.test"]).await;
    relay.says("status", "0 delivered, 0 deferred, 1 failed. 1 report sent.").await;
    relay.shows("select count(*) from history", &["0"]).await;
}
