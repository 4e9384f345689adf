//! An action on the page touches exactly what was shown.

use crate::support::*;

const LATER: &str = "450 4.2.0 later";

async fn opened(relay: &Relay, place: &str) -> Browser {
    let browser = Browser::start().await;
    browser.open(&relay.url(place)).await;
    browser
}

async fn a_click_on_a_sender_deletes_only_its_mail_and_only_what_was_counted(relay: Relay) {
    let cron = async || relay.send("cron@example.test", &["ops@a.test"], MESSAGE).await;
    cron().await;
    relay.send("e.macron@example.test", &["ops@b.test"], MESSAGE).await;
    relay.send("ann@example.test", &["cron@example.test"], MESSAGE).await;
    let browser = opened(&relay, "/#view=queue").await;
    browser.click("//span[.='cron@example.test' and starts-with(../text(), 'from')]").await;
    browser.sees("#pages", "1–1 of 1").await;
    browser.click("//button[.='Select all that match']").await;
    browser.click("//button[.='Delete']").await;
    let question = browser.question().await;
    assert_has(&question, "1 recipient will be deleted.\n\nQueued mail from cron@example.test.");
    assert_has(&question, "Main senders: cron@example.test (1)");

    cron().await;
    browser.answer("accept").await;

    browser.sees("#notice", "1 recipient deleted.").await;
    assert_eq!(relay.json("queue list").await.len(), 3);
    assert!(browser.errors().await.is_empty());
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn deleting_is_exact_through_a_gateway_and_by_mx() {
    let (hop, dns) = (Hop::start().on("RCPT", LATER), Nameserver::start("* A 127.0.0.1").await);
    for plan in [Relay::to(&hop), Relay::by_mx(&dns, &hop)] {
        a_click_on_a_sender_deletes_only_its_mail_and_only_what_was_counted(plan.http().start().await).await;
    }
}

#[tokio::test]
#[ignore = "needs Chromium and PostgreSQL"]
async fn deleting_is_exact_on_postgresql() {
    let (hop, server) = (Hop::start().on("RCPT", LATER), Postgres::start("", &[]));
    let relay = Relay::to(&hop).retry(&format!("repository = '{}'", server.url)).http().start().await;
    a_click_on_a_sender_deletes_only_its_mail_and_only_what_was_counted(relay).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn ticks_last_through_searches_and_pages_and_none_never_means_all() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    relay.submit(&["first@example.test", "sibling@example.test"]).await;
    relay.submit_many(60, "example.test").await;
    let browser = opened(&relay, "/").await;
    browser.sees("#pages", "1–50 of 62").await;
    browser.click("//button[.='Hold']").await;
    browser.click("//tr[contains(., 'first@')]//input").await;
    browser.click("//*[@id='pages']/button[.='Next']").await;
    browser.sees("#pages", "51–62 of 62").await;
    assert_eq!(browser.evaluate("document.activeElement.innerText").await, "Next");
    browser.click("//input[@id='search']").await;
    browser.press(&["n59@"]).await;
    browser.sees("#pages", "1–1 of 1").await;
    browser.click("//tr[contains(., 'n59@')]//input").await;
    browser.sees("#actions", "2 rows ticked, 1 not on this page").await;

    browser.press(&["a", Browser::TAB, Browser::ENTER]).await;
    assert_has(browser.question().await, "first@example.test, n59@example.test");
    browser.answer("accept").await;

    let held = "select recipient from queue where state = 'held' order by 1";
    relay.shows(held, &["first@example.test", "n59@example.test"]).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_double_click_acts_once_on_the_row_meant() {
    let (hop, dns) = (Hop::start().once("RCPT", "550 5.1.1 no"), Nameserver::start("* A 127.0.0.1").await);
    let relay = Relay::by_mx(&dns, &hop).more("[processor.error]\nbounce = false").http().start().await;
    let id = relay.submit(&["gone@c.test"]).await;
    relay.run("destination pause a.test b.test").await.ok();
    let browser = opened(&relay, "/").await;
    browser.sees("#destinations", "b.test").await;

    browser.double_click("//tr[contains(., 'a.test')]//button").await;
    browser.sees("#notice", "a.test (outbound) resumed.").await;
    browser.open(&relay.url(&format!("/#{id}"))).await;
    browser.sees("#story", "Replay").await;
    browser.double_click("//dialog//button[.='Replay']").await;

    browser.sees("#standing", "delivered").await;
    browser.sees("#notice", &format!("1 recipient replayed. The message {id}.")).await;
    assert_eq!(relay.sql("select destination from destinations where state = 'paused'"), ["b.test"]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn unticking_one_row_after_select_all_leaves_out_only_that_row() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    relay.submit(&["first@example.test", "sibling@example.test"]).await;
    relay.submit_many(60, "example.test").await;
    let browser = opened(&relay, "/#view=queue").await;
    browser.sees("#pages", "1–50 of 62").await;
    browser.click("//button[.='Select all that match']").await;
    browser.click("//tr[contains(., 'first@')]//input").await;
    browser.sees("#actions", "except 1 unticked").await;

    browser.click("//button[.='Delete']").await;
    assert_has(browser.question().await, "except the unticked mail to first@example.test");
    browser.answer("accept").await;

    relay.shows("select recipient from queue", &["first@example.test"]).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_story_has_its_buttons_before_its_recipients() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    let id = relay.submit(&["a@example.test", "b@example.test"]).await;
    let browser = opened(&relay, &format!("/#{id}")).await;
    browser.sees("#standing", "b@example.test").await;
    browser.sees("#story-body > :first-child", "Delete").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn signing_out_leaves_no_notice_search_or_tick() {
    let relay = Relay::to(&Hop::down()).http().more("token = 'sesame'").start().await;
    relay.submit(&["first@example.test"]).await;
    let browser = opened(&relay, "/#view=queue&search=first").await;
    browser.sees("body", "Enter the token").await;
    browser.press(&["sesame", Browser::ENTER]).await;
    browser.click("//tr[contains(., 'first@')]//input").await;
    browser.click("//button[.='Pause']").await;
    browser.sees("#notice", "paused.").await;

    browser.click("//button[.='Sign out']").await;

    browser.sees("body", "Enter the token").await;
    assert_eq!(browser.evaluate("document.querySelector('#notice').textContent + location.hash").await, "");
    browser.press(&["sesame", Browser::ENTER]).await;
    browser.click("//input[@value='queue']").await;
    browser.sees("#actions", "Tick rows first.").await;
}
