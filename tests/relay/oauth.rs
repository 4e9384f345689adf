//! OAuth2 against a token server on loopback.

use std::collections::HashMap;
use std::process::Stdio;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

async fn cast(settings: &str) -> (Hop, TokenServer, Plan) {
    let (hop, tokens) = (Hop::start().offering(&["AUTH LOGIN XOAUTH2"]), TokenServer::start().await);
    let plan = Relay::to(&hop).outbound("messages_per_connection = 1").outbound(&tokens.config());
    let plan = plan.outbound(&settings.replace("URL", &tokens.url));
    (hop, tokens, plan)
}

async fn login_of(hop: &Hop, count: usize) -> String {
    hop.mails(count).await[count - 1].login.clone().unwrap()
}

#[tokio::test]
async fn one_token_serves_many_connections() {
    let (hop, tokens, plan) = cast("client_secret = 'app-secret'\nscope = 'mail'").await;
    let relay = plan.start().await;

    relay.submit_many(30, "example.test").await;

    assert_has(login_of(&hop, 30).await, "XOAUTH2 user=me@example.test auth=Bearer access-1-");
    let requests = tokens.state().requests.clone();
    assert_eq!(
        (requests.len(), &*requests[0]["grant_type"], &*requests[0]["scope"]),
        (1, "client_credentials", "mail")
    );
}

#[tokio::test]
async fn a_refused_token_is_replaced_once_within_the_attempt() {
    let (hop, tokens, plan) = cast("client_secret = 'app-secret'").await;
    let hop = hop.once("AUTH", "535 5.7.8 revoked");
    let relay = plan.start().await;

    relay.submit(&["b@example.test"]).await;
    assert_has(login_of(&hop, 1).await, "access-2-");

    let _hop = hop.on("AUTH", "535 5.7.8 no such mailbox");
    relay.submit(&["b@example.test"]).await;
    relay.shows("select fault from destinations", &["setup"]).await;
    assert_eq!(tokens.state().issued, 3);
}

#[tokio::test]
async fn a_rotated_token_survives_a_restart_until_the_config_gives_another() {
    let (hop, tokens, plan) = cast("refresh_token = 'refresh-0'").await;
    tokens.state().lifetime = 0;
    let mut relay = plan.start().await;
    relay.submit(&["b@example.test"]).await;
    relay.drained().await;

    relay.kill();
    relay.start().await;
    relay.submit(&["b@example.test"]).await;
    assert_has(login_of(&hop, 2).await, "access-2-");

    tokens.state().refresh_token = "pasted-anew".into();
    relay.submit(&["b@example.test"]).await;
    relay.shows("select fault from destinations", &["setup"]).await;
    assert_has(
        &relay.sql("select reason from stuck_mail")[0],
        "invalid_grant not so; run `respool oauth login outbound`",
    );

    relay.reload(Relay::to(&hop).outbound(&tokens.config()).outbound("refresh_token = 'pasted-anew'")).await;
    assert_has(login_of(&hop, 3).await, "access-3-");
    let views = ["queue", "stuck_mail", "dead_letters", "destinations", "attempts"];
    let shown = views.map(|view| relay.sql(&format!("select * from {view}")).concat()).concat() + &relay.log();
    ["refresh-", "access-", "pasted-anew"].iter().for_each(|secret| assert_lacks(&shown, secret));
}

#[tokio::test]
async fn a_login_by_device_code_sets_waiting_mail_going() {
    let (hop, _tokens, plan) = cast("device_url = 'URL/device'").await;
    let relay = plan.start().await;
    relay.submit(&["b@example.test"]).await;
    relay.logs("there is no OAuth2 token yet").await;

    let output = relay.run("oauth login outbound").await.ok();

    assert_has(output, "open https://login.test/ and enter the code WXYZ");
    assert_has(login_of(&hop, 1).await, "access-1-");
}

#[tokio::test]
async fn a_login_by_redirect_checks_the_state_and_proves_the_code() {
    let (_hop, tokens, plan) = cast("device_url = 'URL/device'\nauthorize_url = 'URL/authorize?prompt=consent'").await;
    let relay = plan.prepare();
    let mut login = relay
        .command(&["oauth", "login", "outbound", "--browser"])
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(login.stdout.take().unwrap()).lines();
    lines.next_line().await.unwrap();
    let url = reqwest::Url::parse(&lines.next_line().await.unwrap().unwrap()).unwrap();
    let asked: HashMap<String, String> = url.query_pairs().into_owned().collect();

    let come_back =
        async |state: &str| web().get(format!("{}?code=granted&state={state}", asked["redirect_uri"])).send().await;
    assert_eq!(come_back("forged").await.unwrap().status(), 400);
    let _ = come_back(&asked["state"]).await;

    assert!(login.wait().await.unwrap().success());
    let sent = tokens.state().requests[0].clone();
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, sent["code_verifier"].as_bytes());
    assert_eq!((&*sent["code"], &BASE64_URL_SAFE_NO_PAD.encode(digest)), ("granted", &asked["code_challenge"]));
    assert_has(relay.run("probe").await.ok(), "as me@example.test with XOAUTH2");
}

#[tokio::test]
async fn a_secret_that_is_added_after_a_login_stops_no_mail() {
    let (hop, tokens, plan) = cast("device_url = 'URL/device'").await;
    tokens.state().is_public = true;
    tokens.state().lifetime = 0;
    let mut relay = plan.clone().prepare();
    relay.run("oauth login outbound").await.ok();
    relay.plan = plan.outbound("client_secret = 'app-secret'");
    relay.start().await;

    // The second time, the token is as one that an older version saved.
    for (count, refuses_applications, grant) in [(1, false, "client_credentials"), (2, true, "refresh_token")] {
        tokens.state().refuses_applications = refuses_applications;
        relay.submit(&["b@example.test"]).await;
        hop.mails(count).await;
        assert_eq!(tokens.state().requests.last().unwrap()["grant_type"], grant);
        relay.database().execute("update spool_oauth set is_public = null", []).unwrap();
    }
}

#[tokio::test]
async fn a_logout_reaches_the_running_relay() {
    let (hop, _tokens, plan) = cast("device_url = 'URL/device'").await;
    let relay = plan.start().await;
    relay.run("oauth login outbound").await.ok();
    relay.submit(&["b@example.test"]).await;
    hop.mail().await;

    assert_has(relay.run("oauth logout outbound").await.ok(), "forgotten");

    assert_eq!(relay.sql("select count(*) from spool_oauth"), ["0"]);
    while !relay.log().contains("there is no OAuth2 token yet") {
        relay.submit(&["b@example.test"]).await;
        hop.falls_quiet().await;
        assert!(hop.state().mails.len() < 5);
    }
    assert_has(relay.run("oauth logout outbound").await.ok(), "No tokens");
}
