//! The web page, in a real browser.

use crate::support::*;

const MARKUP: &str = "<img src=x onerror=\"document.title='owned'\"><b>Invoice</b>";

/// One message with markup in its subject is deferred, a plain one too, and a third is a dead letter.
async fn troubled(plan: impl FnOnce(Plan) -> Plan) -> (Hop, Relay) {
    let hop = Hop::start().on("RCPT TO:<late", "450 4.2.0 <i>greylisted</i>").on("RCPT TO:<gone", "550 5.1.1 unknown");
    let relay = plan(Relay::to(&hop).more("[processor.error]\nbounce = false").http()).start().await;
    relay.send("ann@example.test", &["late1@example.test"], &MESSAGE.replace("Hello", MARKUP)).await;
    relay.submit(&["late2@example.test"]).await;
    relay.submit(&["b@example.test", "gone@example.test"]).await;
    relay.shows("select count(*) from attempts", &["4"]).await;
    (hop, relay)
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_operator_finds_holds_deletes_retries_and_replays_mail() {
    let ((hop, relay), browser) = (troubled(|plan| plan).await, Browser::start().await);
    browser.open(&relay.url("/")).await;
    browser.sees("#summary", "Mail is flowing, but some of it waits.").await;
    browser.sees("#legend", "1 delivered").await;
    browser.sees("#destinations", &hop.address.to_string()).await;
    browser.sees("#mail", MARKUP).await;

    browser.click("//a[contains(., 'Invoice')]").await;
    browser.sees("#story", "450 4.2.0 <i>greylisted</i>").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('img, b, i').length").await, 0);
    browser.click("//dialog//button[.='Hold']").await;
    browser.sees("#story", "held by the operator").await;
    browser.click("//button[.='Close']").await;

    browser.click("//tr[contains(., 'Invoice')]//input").await;
    for answer in ["dismiss", "accept"] {
        assert_eq!(relay.sql("select count(*) from queue"), ["2"]);
        browser.click("//main//button[.='Delete']").await;
        browser.answer(answer).await;
    }
    browser.sees("#notice", "1 recipient deleted.").await;

    hop.behave();
    browser.sees("#actions", "Tick rows first.").await;
    browser.click("//button[.='Select all that match']").await;
    browser.click("//main//button[.='Retry']").await;
    browser.answer("accept").await;
    browser.sees("#pages", "No mail is stuck.").await;
    browser.click("//input[@value='dead']").await;
    browser.click("//tr[contains(., 'gone@')]//input").await;
    browser.click("//main//button[.='Replay']").await;

    assert_eq!(hop.recipients_of(3).await[1..], ["late2@example.test", "gone@example.test"]);
    assert!(browser.errors().await.is_empty());
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_keyboard_alone_gives_the_token_searches_and_opens_a_timeline() {
    let ((_hop, relay), browser) = (troubled(|plan| plan.more("token = 'sesame'")).await, Browser::start().await);
    let tab_to = async |selector: &str| {
        for _ in 0..20 {
            if browser.evaluate(&format!("document.activeElement.matches({selector:?})")).await == true {
                return;
            }
            browser.press(&[Browser::TAB]).await;
        }
        panic!("Tab does not reach {selector}");
    };
    browser.open(&relay.url("/")).await;
    browser.sees("body", "Enter the token").await;
    browser.press(&["sesame", Browser::ENTER]).await;
    browser.sees("#mail", "late1@").await;

    tab_to("#search").await;
    browser.press(&["nobody"]).await;
    browser.sees("#pages", "Nothing matches.").await;
    browser.press(&[&"\u{e003}".repeat(6), "example"]).await;
    tab_to("[name=view]").await;
    browser.press(&[Browser::RIGHT, Browser::RIGHT]).await;
    browser.sees("#mail", "gone@").await;
    tab_to("#mail a").await;
    browser.press(&[Browser::ENTER]).await;

    browser.sees("#story", "250 2.0.0 taken by the hop").await;
    browser.press(&[Browser::ESCAPE]).await;
    assert_eq!(browser.evaluate("document.activeElement.matches('#mail a')").await, true);
    browser.click("//button[.='Sign out']").await;
    browser.sees("body", "Enter the token").await;
    assert_eq!(
        browser.evaluate("[sessionStorage.length, document.querySelector('#mail')]").await.to_string(),
        "[0,null]"
    );
    assert!(browser.errors().await.is_empty());
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_fits_a_phone_follows_the_colour_scheme_and_says_when_the_relay_is_gone() {
    let ((_hop, mut relay), browser) = (troubled(|plan| plan).await, Browser::start().await);
    let mut backgrounds = Vec::new();
    for (screen, scheme) in
        [((1280, 1100), "light"), ((360, 2200), "dark"), ((1280, 1100), "dark"), ((360, 2200), "light")]
    {
        browser.emulate(screen, scheme).await;
        browser.open(&relay.url("/")).await;
        browser.sees("#mail", "late2@").await;
        browser.sees("#legend", "1 failed").await;
        browser.screenshot(&format!("{scheme}-{}", screen.0)).await;

        assert!(browser.evaluate("document.documentElement.scrollWidth").await.as_u64() <= Some(screen.0.into()));
        assert_eq!(browser.evaluate("!!document.querySelector('#chart rect.failed')").await, true);
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor").await);
    }
    assert_ne!(backgrounds[0], backgrounds[1]);

    relay.stop().await;
    browser.sees("#summary", "The relay is not answering").await;
}
