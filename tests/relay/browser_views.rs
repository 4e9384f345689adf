//! The page finds any message, stays put, and tells the truth.

use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_search_points_to_the_tab_that_has_a_match_and_the_address_keeps_the_place() {
    let hop = Hop::start().times(4, "RCPT", "450 4.2.0 later");
    let relay = Relay::to(&hop).delay_time("9*10ms").http().start().await;
    let message = "Subject: Überweisung 42\r\nMessage-ID: <pay@shop.test>\r\n\r\ntext\r\n";
    relay.send("a@example.test", &["b@example.test"], message).await;
    relay.drained().await;
    let browser = Browser::start().await;
    for search in ["42+überweisung", "<a@example.test>", "<pay@shop.test>"] {
        browser.open(&relay.url(&format!("/#search={search}"))).await;
        browser.sees("#pages", "There is a match in:\nHistory").await;
    }
    browser.click("//a[.='History']").await;
    browser.click("//a[.='Überweisung 42']").await;

    browser.navigate("refresh").await;
    browser.sees("#timeline", "deferred 4 times").await;
    browser.finds("document.querySelector('#story-body').innerText.startsWith('delivered b@example.test')").await;
    browser.screenshot("story").await;
    browser.navigate("back").await;
    browser.finds("!document.querySelector('dialog').open").await;
    browser.sees("#pages", "1–1 of 1").await;
    assert_eq!(browser.evaluate("document.querySelector('#search').value").await, "<pay@shop.test>");
    assert!(browser.errors().await.is_empty());
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_refresh_leaves_the_scroll_position_selected_text_and_focus_alone() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    relay.submit_many(40, "example.test").await;
    let browser = Browser::start().await;
    browser.open(&relay.url("/#view=queue")).await;
    browser.sees("#mail tr:last-child td:last-child", "destination failing (network)").await;
    browser.click("//tr[contains(., 'n0@')]//input").await;
    let select = "getSelection().selectAllChildren(document.querySelector('#mail tbody tr:last-child .value'))";
    browser.evaluate(&format!("({select}, scrollTo(0, 1500))")).await;
    let state = "[scrollY, String(getSelection()), document.activeElement.checked]";
    let before = browser.evaluate(state).await;

    relay.submit(&["more@example.test"]).await;
    browser.sees("#pages", "of 41").await;

    assert_eq!(browser.evaluate(state).await, before);
    assert_eq!(before[1], "ann@example.test");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_new_relay_says_how_to_start_and_a_frozen_one_is_marked_stale() {
    let hop = Hop::start();
    let (relay, browser) = (Relay::to(&hop).http().start().await, Browser::start().await);
    browser.open(&relay.url("/")).await;
    browser.sees("#welcome", &format!("{} (outbound)", hop.address)).await;
    let test = browser.evaluate("document.querySelector('#welcome code').innerText").await;
    run("env", &["no_proxy=*", "sh", "-c", test.as_str().unwrap()], b"").await.ok();
    hop.mail().await;
    browser.finds("!document.querySelector('#welcome')").await;

    browser.click("//button[.='Pause']").await;
    browser.sees("#summary", "paused by the operator").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('.failing').length").await, 0);

    relay.signal(Signal::STOP);
    browser.finds("document.title.startsWith('Stale')").await;
    browser.sees("#health", "The relay is not answering.").await;
    relay.signal(Signal::CONT);
    browser.sees("#summary", "paused by the operator").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn many_problems_are_counted_and_every_destination_can_be_reached() {
    let hop = Hop::down();
    let plan = (10..39).fold(Relay::to(&hop).http(), |plan, number| plan.processor(&format!("site{number}"), &hop));
    let (relay, browser) = (plan.start().await, Browser::start().await);
    relay.run("destination pause --all").await.ok();
    browser.open(&relay.url("/")).await;
    browser.sees("#problem-count", "30 problems; these are the worst 3.").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('#problems button').length").await, 3);
    for place in ["1–10 of 30", "11–20 of 30"] {
        browser.sees("#hop-pages", place).await;
        browser.click("//*[@id='hop-pages']/button[.='Next']").await;
    }
    browser.sees("#destinations", "site38").await;

    browser.click("//input[@id='hop-search']").await;
    browser.press(&["site22"]).await;
    browser.finds("document.querySelectorAll('#destinations button').length === 1").await;
    browser.click("//table//button[.='Resume']").await;

    browser.sees("#problem-count", "29 problems").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_list_is_current_soon_after_a_freeze() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    relay.submit_many(1, "example.test").await;
    let browser = Browser::start().await;
    browser.open(&relay.url("/#view=queue")).await;
    browser.sees("#pages", "1–1 of 1").await;

    relay.signal(Signal::STOP);
    tokio::time::sleep(std::time::Duration::from_secs(16)).await;
    browser.sees("#list", "Stale: from").await;
    browser.sees("#hops", "Stale: from").await;
    relay.signal(Signal::CONT);
    browser.finds("!document.body.innerText.includes('Stale: from')").await;

    relay.submit(&["more@example.test"]).await;
    browser.sees("#pages", "1–2 of 2").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn positions_stay_true_while_mail_leaves() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    let first = relay.submit(&["a@example.test", "b@example.test"]).await;
    relay.submit_many(49, "example.test").await;
    let browser = Browser::start().await;
    browser.open(&relay.url("/#view=queue")).await;
    browser.sees("#pages", "1–50 of 51").await;
    browser.click("//*[@id='pages']/button[.='Next']").await;
    browser.sees("#pages", "51–51 of 51").await;

    relay.run(&format!("queue delete {first} --yes")).await.ok();
    browser.sees("#pages", "49–49 of 49").await;

    browser.click("//table[@id='mail']//input").await;
    browser.click("//button[.='Delete']").await;
    browser.answer("accept").await;
    browser.sees("#pages", "1–48 of 48").await;
    browser.click("//input[@value='history']").await;
    browser.sees("#pages", "1–50 of 51").await;
    browser.click("//*[@id='pages']/button[.='Next']").await;
    browser.sees("#pages", "51–51 of 51").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn next_lands_at_the_top_of_the_list_and_a_reload_keeps_the_place() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    relay.submit_many(100, "example.test").await;
    let browser = Browser::start().await;
    browser.open(&relay.url("/#view=queue")).await;
    browser.sees("#pages", "1–50 of 100").await;
    browser.click("//*[@id='pages']/button[.='Next']").await;
    browser.sees("#pages", "51–100 of 100").await;
    browser.finds("Math.abs(document.querySelector('#list').getBoundingClientRect().top) < 100").await;

    browser.evaluate("scrollTo(0, 1500)").await;
    browser.navigate("refresh").await;

    browser.sees("#pages", "51–100 of 100").await;
    browser.finds("Math.abs(scrollY - 1500) < 100").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_bad_age_is_explained_at_its_field() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    relay.submit_many(1, "example.test").await;
    let browser = Browser::start().await;
    browser.open(&relay.url("/#view=queue&older_than=soon")).await;
    browser.sees("#filters #filter-error", "Older than:").await;
    browser.finds("document.querySelector('[aria-invalid]').name === 'older_than'").await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn pasted_patterns_headers_domains_and_names_match_only_their_mail() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    let message = "Subject: Paid\r\nMessage-ID: <pay@shop.test>\r\n\r\ntext\r\n";
    relay.send("shop@a.test", &["wanted@b.test"], message).await;
    relay.send("other@c.test", &["other@b.test.example"], MESSAGE).await;
    let browser = Browser::start().await;
    for filter in
        ["search=*@b.test", "search=Message-ID:+<pay@shop.test>", "recipient=b.test", "sender=Shop+<shop@a.test>"]
    {
        browser.open(&relay.url("/#view=queue&search=*")).await;
        browser.sees("#pages", "Nothing matches.").await;
        browser.open(&relay.url(&format!("/#view=queue&{filter}"))).await;
        browser.sees("#pages", "1–1 of 1").await;
        browser.sees("#mail", "wanted@b.test").await;
    }
}
