//! Health, metrics and the JSON API.

use serde_json::{Value, json};

use crate::support::*;

async fn get(relay: &Relay, path: &str) -> Value {
    web().get(relay.url(path)).send().await.unwrap().json().await.unwrap()
}

async fn post(relay: &Relay, path: &str, body: Value) -> (u16, Value) {
    let response = web().post(relay.url(path)).json(&body).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

#[tokio::test]
async fn metrics_count_outcomes_and_name_no_address() {
    let hop = Hop::start().on("RCPT TO:<late", "450 4.2.0 later").on("RCPT TO:<gone", "550 5.1.1 no");
    let relay = Relay::to(&hop).reports_to(&Hop::down()).http().start().await;
    relay.submit(&["b@example.test", "late@example.test", "gone@example.test"]).await;
    relay.logs("destination failing").await;

    let metrics = web().get(relay.url("/metrics")).send().await.unwrap().text().await.unwrap();

    for line in [
        "accepted_total 1",
        "recipients_total{outcome=\"delivered\"} 1",
        "recipients_total{outcome=\"deferred\"} 2",
        "recipients_total{outcome=\"failed\"} 1",
        "queue_depth 2",
        "dead_letters 1",
        "destinations_failing{fault=\"network\"} 1",
        "accept_duration_seconds_count 1",
        "repository_up 1",
    ] {
        assert_has(&metrics, &format!("\nrespool_{line}\n"));
    }
    assert_lacks(metrics, "example.test");
    let open = web().get(relay.url("/metrics")).header("accept", "application/openmetrics-text").send().await.unwrap();
    assert_has(open.headers()["content-type"].to_str().unwrap(), "application/openmetrics-text");
    assert_has(open.text().await.unwrap(), "# TYPE respool_accepted counter\n");
}

#[tokio::test]
async fn the_api_pages_through_mail_and_changes_it() {
    let hop = Hop::down();
    let relay = Relay::to(&hop).http().more("[processor.error]\nbounce = false").start().await;
    relay.submit_many(5, "example.test").await;
    relay.logs("destination failing").await;

    let first = get(&relay, "/api/v1/queue?limit=3&stuck=true").await;
    let rest = get(&relay, &format!("/api/v1/queue?limit=3&after={}", first["next"].as_str().unwrap())).await;
    assert_eq!([&rest["items"][0]["recipient"], &rest["next"]], [&json!("n3@example.test"), &Value::Null]);
    assert_eq!(get(&relay, "/api/v1/status").await["problems"][0]["cause"], "network");
    assert_eq!(get(&relay, "/api/v1/destinations").await["items"][0]["queued"], 5);

    let id = first["items"][0]["id"].as_str().unwrap();
    assert_eq!(post(&relay, "/api/v1/queue/fail", json!({ "ids": [id] })).await.1["changed"], 1);
    assert_eq!(get(&relay, &format!("/api/v1/dead/{id}")).await["dead_letters"][0]["cause"], "operator");
    let raw = web().get(relay.url(&format!("/api/v1/dead/{id}/raw"))).send().await.unwrap();
    assert_has(raw.text().await.unwrap(), MESSAGE);
    for careless in [json!({}), json!({ "recipent": "n1@*" }), json!({ "search": "" })] {
        assert!((400..500).contains(&post(&relay, "/api/v1/queue/delete", careless).await.0));
    }
    assert_eq!(post(&relay, "/api/v1/queue/delete?dry_run=true", json!({ "all": true })).await.0, 400);
    for (path, code) in [("status", 405), ("queue", 405), ("queue/none", 404)] {
        let (status, body) = post(&relay, &format!("/api/v1/{path}"), json!({})).await;
        assert!(status == code && body["error"].is_string(), "{path}: {status} {body}");
    }
    for ignored in ["queue?processor=outbound", "destinations?destination=a.test"] {
        assert_eq!(web().get(relay.url(&format!("/api/v1/{ignored}"))).send().await.unwrap().status(), 400);
    }
    relay.logs(&format!("failed by the operator id={id}")).await;

    hop.come_up();
    assert_eq!(post(&relay, "/api/v1/dead/replay", json!({ "all": true })).await.1["changed"], 1);
    assert_eq!(post(&relay, "/api/v1/destinations/retry", json!({ "all": true })).await.1["changed"], 1);
    assert_eq!(hop.mails(5).await.len(), 5);
}

#[tokio::test]
async fn only_the_tokens_holder_on_our_own_site_gets_in() {
    let relay = Relay::to(&Hop::down()).http().more("token = 'open-sesame'\nhosts = 'mail.test'").start().await;
    let (token, own) = (("authorization", "Bearer open-sesame"), relay.url(""));

    for (path, headers, status) in [
        ("/healthz", vec![], 200),
        ("/", vec![], 200),
        ("/metrics", vec![], 401),
        ("/api/v1/queue", vec![("authorization", "Bearer open-sesam")], 401),
        ("/api/v1/queue", vec![token, ("origin", &own)], 200),
        ("/api/v1/queue", vec![token, ("host", "mail.test")], 200),
        ("/api/v1/queue", vec![token, ("host", "other.test")], 403),
        ("/api/v1/queue", vec![token, ("origin", "http://other.test")], 403),
        ("/api/v1/queue", vec![token, ("sec-fetch-site", "cross-site")], 403),
    ] {
        let request =
            headers.iter().fold(web().get(relay.url(path)), |request, (name, value)| request.header(*name, *value));
        assert_eq!(request.send().await.unwrap().status(), status, "{path} {headers:?}");
    }
    assert_lacks(relay.log(), "open-sesame");
}

#[tokio::test]
async fn a_change_as_of_a_dry_run_touches_only_what_was_counted() {
    let relay = Relay::to(&Hop::down()).processor("idle", &Hop::down()).http().start().await;
    relay.submit_many(3, "example.test").await;
    let preview = post(&relay, "/api/v1/queue/delete", json!({ "all": true, "dry_run": true })).await.1;
    assert_eq!(preview["senders"], json!([{ "sender": "ann@example.test", "recipients": 3 }]));

    relay.submit(&["later@example.test"]).await;

    assert_eq!(post(&relay, "/api/v1/queue/delete", json!({ "as_of": preview["as_of"] })).await.0, 400);
    let deleted = post(&relay, "/api/v1/queue/delete", json!({ "all": true, "as_of": preview["as_of"] })).await.1;
    assert_eq!([&preview["changed"], &deleted["changed"]], [3, 3]);
    assert_eq!(get(&relay, "/api/v1/destinations").await["total"], 1);
    assert_eq!(get(&relay, "/api/v1/destinations?all=true").await["items"][1]["processor"], "idle");
}

#[tokio::test]
async fn a_token_that_no_header_can_carry_is_refused() {
    for line in ["token = 'sésame'", "token = 'a'\nread_token = 'sesame '"] {
        let error = Relay::to(&Hop::down()).http().more(line).prepare().run("check").await.failed(2);
        assert!(error.contains("cannot carry") && !error.contains("same"), "{error}");
    }
}
