//! A message on the web page, in a real browser.

use std::net::TcpListener;

use crate::support::*;

/// Three pixels wide.
const IMAGE: &str = "R0lGODlhAwABAIAAAAAAAP///yH5BAAAAAAALAAAAAADAAEAAAIChAsAOw==";

fn with_html(html: &str) -> String {
    format!(
        "From: shop@example.test\r\nSubject: Order\r\nContent-Type: multipart/related; boundary=b\r\n\r\n\
         --b\r\nContent-Type: text/html\r\n\r\n{}\r\n\
         --b\r\nContent-Type: image/gif; name=\"<i>logo.gif\"\r\nContent-ID: <logo@shop>\r\n\
         Content-Transfer-Encoding: base64\r\n\r\n{IMAGE}\r\n--b--\r\n",
        html.replace('\n', "\r\n")
    )
}

/// Opens the page of a capturing relay, signs in, and opens this message.
async fn open(message: &str) -> (Relay, Browser) {
    let plan = Relay::to(&Hop::down()).http().more("token = 's3cret'");
    let (relay, browser) = (plan.flags("--capture").start().await, Browser::start().await);
    relay.send("shop@example.test", &["a@x.test"], message).await;
    browser.open(&relay.url("/")).await;
    browser.sees("#login", "Token").await;
    browser.press(&["s", "3", "c", "r", "e", "t", Browser::ENTER]).await;
    browser.click("//a[.='Order']").await;
    browser.sees("#message", "shop@example.test").await;
    (relay, browser)
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn captured_mail_shows_with_its_styles_inline_images_links_and_attachments() {
    let html = "<style>p { color: rgb(1, 2, 3) }</style><p>Thank you</p><img src='cid:logo@shop'>\n\
                <a href=\"https://shop.test/reset?a=1&amp;b=2\">Reset</a>";
    let (_relay, browser) = open(&with_html(html)).await;
    browser.sees("#attachments", "<i>logo.gif").await;
    assert_eq!(browser.evaluate("document.querySelector('#links a').href").await, "https://shop.test/reset?a=1&b=2");

    browser.enter_frames(2, "Thank you").await;

    browser.finds("document.querySelector('img').naturalWidth === 3").await;
    assert_eq!(browser.evaluate("getComputedStyle(document.querySelector('p')).color").await, "rgb(1, 2, 3)");
    browser.enter_frames(0, "respool").await;
    browser.screenshot("message").await;
    browser.click("//input[@value='header']").await;
    browser.sees("#message", "multipart/related").await;
    assert!(browser.errors().await.is_empty());
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn hostile_html_runs_no_script_opens_no_connection_and_cannot_reach_the_page() {
    let outside = TcpListener::bind("127.0.0.1:0").unwrap();
    outside.set_nonblocking(true).unwrap();
    let hostile = "<p>Harmless</p><script>document.title = top.document.title = 'owned'; fetch('URL')</script>
        <img src=x onerror=\"document.title = 'owned'\"><svg onload=\"document.title = 'owned'\"><image href=URL /></svg>
        <meta http-equiv=refresh content='0; url=URL'><base href=URL target=_top><LINK/rel=preconnect href=URL>
        <link rel=stylesheet href=URL><link rel=prefetch href=URL><img src=URL srcset='URL 2x'>
        <style>@import 'URL'; @font-face { font-family: f; src: url(URL) } p { background: url(URL); font-family: f }</style>
        <video src=URL poster=URL autoplay></video><object data=URL></object><embed src=URL>
        <iframe src=URL></iframe><iframe srcdoc='&lt;link rel=preconnect href=URL>'></iframe>
        <form action=URL><button>Send</button></form><a id=top href=URL target=_top>Top</a>
        <a id=script href=\"javascript:document.title = 'owned'\">Script</a><a id=new href=URL target=_blank>New</a>";
    let url = format!("http://{}/x", outside.local_addr().unwrap());
    let (relay, browser) = open(&with_html(&hostile.replace("URL", &url))).await;

    browser.enter_frames(2, "Harmless").await;
    let probe = "(() => { try { return top.sessionStorage.getItem('token') } catch { return 'refused' } })()";
    assert_eq!(browser.evaluate(probe).await, "refused");
    browser.evaluate("[...document.querySelectorAll('button, a')].forEach((element) => element.click())").await;
    assert_ne!(browser.evaluate("document.title").await, "owned");

    browser.enter_frames(0, "respool").await;
    // By the time that the page shows new mail, the browser has had time to connect.
    relay.send("a@x.test", &["b@x.test"], MESSAGE).await;
    browser.finds("document.querySelector('#mail').textContent.includes('Hello')").await;
    assert_has(browser.evaluate("document.title").await.as_str().unwrap(), "respool: Mail is captured");
    assert!(outside.accept().is_err(), "the message had the browser connect");
}
