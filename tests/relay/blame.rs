//! Whose fault a refusal is: the mail's, or the whole destination's.

use futures_util::future::join_all;

use crate::support::*;

pub const STEPS: [&str; 4] = ["MAIL", "RCPT", "DATA", "DOT"];
const KNOWN: &str = "550 5.4.5 Daily sending quota exceeded";
pub const UNKNOWN: &str = "554 5.7.9 The moon is in the wrong house";
/// With pauses this long, mail that arrives has not waited for a probe.
pub const LONG_PAUSES: &str = "[retry.failure_timer]\ninitial = '1h'\nmax = '1h'";

fn each_step_and_wording() -> impl Iterator<Item = (&'static str, &'static str)> {
    STEPS.into_iter().flat_map(|step| [(step, KNOWN), (step, UNKNOWN)])
}

/// Refuses, at `step`, whatever has the word "bad" in what it has seen of it by then.
pub fn picky(step: &'static str, reply: &'static str) -> Hop {
    Hop::start().script(move |event, mail| {
        let is_bad = [event, &mail.from, &mail.to.concat(), &mail.data].iter().any(|text| text.contains("bad"));
        (event.starts_with(step) && is_bad).then(|| reply.into())
    })
}

pub async fn paused_relay(hop: &Hop, reports: &Hop) -> Relay {
    let relay = Relay::to(hop).more(LONG_PAUSES).reports_to(reports).start().await;
    relay.run("destination pause outbound").await.ok();
    relay
}

/// The bad mail is queued first. More good mail comes while its refusals are fresh.
async fn good_mail_passes(hop: Hop, bad: Vec<(String, String, String)>) {
    let reports = Hop::start();
    let relay = paused_relay(&hop, &reports).await;
    let mut client = relay.client().await;
    for (from, to, message) in &bad {
        client.send(from, &[to], message).await.unwrap();
    }
    relay.submit_many(5, "example.test").await;

    relay.run("destination resume outbound").await.ok();
    hop.mails(5).await;
    relay.submit_many(5, "example.test").await;

    assert_eq!(hop.mails(10).await.len(), 10);
}

#[tokio::test]
async fn good_mail_passes_any_number_of_messages_from_a_refused_sender() {
    let bad = || (0..40).map(|n| ("bad@example.test".into(), format!("r{n}@d{n}.test"), MESSAGE.into())).collect();
    join_all(each_step_and_wording().map(|(step, reply)| good_mail_passes(picky(step, reply), bad()))).await;
}

#[tokio::test]
async fn good_mail_passes_a_few_refused_messages_of_its_own_sender() {
    let bad = || (0..3).map(|n| ("ann@example.test".into(), format!("bad{n}@example.test"), MESSAGE.into())).collect();
    let cases = each_step_and_wording().filter(|(step, _)| *step != "MAIL");
    join_all(cases.map(|(step, reply)| good_mail_passes(picky(step, reply), bad()))).await;
}

#[tokio::test]
async fn good_mail_passes_any_number_of_messages_to_a_refused_domain_or_by_a_refused_author() {
    let many = |to: &str, author: &str| {
        vec![("ann@example.test".to_owned(), to.to_owned(), MESSAGE.replace("ann@", author)); 40]
    };
    let to_domain = each_step_and_wording().filter(|(step, _)| *step != "MAIL");
    let to_domain = to_domain.map(|(step, reply)| (picky(step, reply), many("r@bad.test", "ann@")));
    let by_author = [KNOWN, UNKNOWN].map(|reply| (picky("DOT", reply), many("r@example.test", "bad@")));
    join_all(to_domain.chain(by_author).map(|(hop, bad)| good_mail_passes(hop, bad))).await;
}

/// A thousand messages from ten senders to ten domains.
async fn long_queue(hop: &Hop, reports: &Hop) -> Relay {
    let mut relay = paused_relay(hop, reports).await;
    relay.submit(&["r@example.test"]).await;
    relay.stop().await;
    relay.multiply(1000);
    let vary = "update spool_message set sender = 's' || substr(id, -2, 1) || '@example.test' where id < '01';
                update spool_recipient set address = 'r@d' || substr(id, -1) || '.test' where id < '01'";
    relay.database().execute_batch(vary).unwrap();
    relay.start().await;
    relay
}

#[tokio::test]
async fn a_block_in_known_words_bounces_nothing_and_is_not_hammered() {
    let case = async |step: &'static str| {
        let (hop, reports) = (Hop::start().on(step, KNOWN), Hop::start());
        let relay = long_queue(&hop, &reports).await;

        relay.run("destination resume outbound").await.ok();
        relay.shows("select refusals >= 10 from spool_destination where processor = 'outbound'", &["1"]).await;
        hop.falls_quiet().await;

        assert_eq!(relay.sql("select count(*) from dead_letters"), ["0"], "{step}");
        assert!(hop.heard("MAIL").len() <= 40, "{step}: {} tries", hop.heard("MAIL").len());
        let status = relay.run("status").await.out;
        assert_has(&status, KNOWN);
        assert_has(&status, "has refused the last");
        assert_has(&relay.sql("select reason from stuck_mail limit 1")[0], "has refused the last");

        hop.behave();
        relay.run("destination retry outbound").await.ok();
        hop.mails(50).await;
    };
    join_all(STEPS.map(case)).await;
}

#[tokio::test]
async fn other_mail_passes_known_words_however_many_senders_have_had_them() {
    let case = async |step: &'static str| {
        let (hop, reports) = (picky(step, KNOWN), Hop::start());
        let relay = paused_relay(&hop, &reports).await;
        let mut client = relay.client().await;
        for number in 0..80 {
            client.send(&format!("bad{}@example.test", number % 40), &["r@example.test"], MESSAGE).await.unwrap();
        }
        relay.run("destination resume outbound").await.ok();
        hop.hears("MAIL", 40).await;

        relay.submit_many(20, "example.test").await;

        hop.mails(20).await;
        hop.falls_quiet().await;
        relay.submit(&["last@example.test"]).await;
        assert_has(relay.says("status", "refuses some mail").await, "Mail is flowing, but some of it waits.");
        assert_eq!(relay.sql("select count(*) from dead_letters"), ["0"], "{step}");
        assert_eq!(relay.log().matches("destination failing").count(), 1, "{step}");
    };
    join_all(STEPS.map(case)).await;
}

#[tokio::test]
async fn one_message_that_always_gets_known_words_pauses_the_gateway_only_once() {
    let hop = picky("DOT", KNOWN);
    let relay = Relay::to(&hop).more(LONG_PAUSES).start().await;
    relay.send("ann@example.test", &["b@example.test"], &MESSAGE.replace("Hello", "bad")).await;
    relay.logs("destination failing").await;

    relay.submit_many(5, "example.test").await;

    relay.shows("select reason like '%refuses this message, and takes others%' from stuck_mail", &["1"]).await;
    assert_eq!(relay.log().matches("destination failing").count(), 1);
}

#[tokio::test]
async fn a_providers_words_count_only_at_that_providers_host() {
    let hop = Hop::start().on("DOT", "554 Access denied: not for this user");
    let dns = Nameserver::start("* A 127.0.0.1").await;
    for (host, query) in [
        ("email-smtp.eu-west-1.amazonaws.com", "select count(*) from destinations where fault = 'setup'"),
        ("postfix.test", "select count(*) from dead_letters"),
    ] {
        let plan = Relay::through(&format!("'{host}:{}'", hop.address.port())).nameserver(dns.port);
        let relay = plan.more("[processor.error]\nbounce = false").start().await;

        relay.submit(&["b@example.test"]).await;

        relay.shows(query, &["1"]).await;
    }
}

#[tokio::test]
async fn an_ordinary_rejection_bounces_at_once() {
    let case = async |step: &'static str| {
        let (hop, reports) = (picky(step, UNKNOWN), Hop::start());
        let relay = Relay::to(&hop).reports_to(&reports).start().await;

        relay.send("bad@example.test", &["bob@example.test"], MESSAGE).await;

        assert_has(reports.mail().await.data, "wrong house");
        assert_lacks(relay.log(), "destination failing");
    };
    join_all(STEPS.map(case)).await;
}

#[tokio::test]
async fn a_run_of_unknown_users_pauses_nothing_whatever_their_addresses_say() {
    let replies = [
        "550 5.1.1 <submissionquotaexceeded@example.test>: Recipient address rejected",
        "550 No such user here",
        "552 5.2.2 The recipient's daily quota is exceeded; the mailbox is full",
    ];
    let case = async |(step, reply): (&'static str, &'static str)| {
        let (hop, reports) = (picky(step, reply), Hop::start());
        let relay = Relay::to(&hop).reports_to(&reports).start().await;

        for number in 0..12 {
            relay.submit(&[&format!("bad@d{number}.test")]).await;
        }

        reports.mails(12).await;
        assert_lacks(relay.log(), "destination failing");
    };
    join_all(replies.into_iter().flat_map(|reply| [("RCPT", reply), ("DOT", reply)]).map(case)).await;
}

#[tokio::test]
async fn the_general_forms_of_a_block_bounce_nothing() {
    let replies = [
        ("550 5.2.253 Sender throttled", "quota"),
        ("554 Sending paused for this account", "setup"),
        ("550 Domain example.test has exceeded the max emails per hour (200/200)", "quota"),
        ("554 5.7.1 Your sending rate is too high", "busy"),
        ("550 Please try again later", "busy"),
        ("550 Please turn on SMTP Authentication in your mail client", "setup"),
    ];
    let case = async |(reply, fault): (&str, &str)| {
        let hop = Hop::start().on("RCPT", reply);
        let relay = Relay::to(&hop).start().await;

        relay.submit(&["bob@example.test"]).await;

        relay.shows("select fault, queued from destinations", &[&format!("{fault}|1")]).await;
    };
    join_all(replies.map(case)).await;
}

#[tokio::test]
async fn reply_rules_teach_a_hops_words_and_check_lists_them() {
    let rules = "[[processor.outbound.reply]]\nmatch = '*WRONG house*'\nmeans = 'quota'\n\
                 [[processor.outbound.reply]]\nmatch = '450 *gone for good'\nmeans = 'reject'\n\
                 [[processor.outbound.reply]]\nmatch = '550 *on holiday*'\nmeans = 'defer'";
    let hop = Hop::start()
        .on("RCPT TO:<gone", "450 4.2.0 <gone@example.test> gone for good")
        .on("RCPT TO:<away", "550-5.1.1 The user is\r\n550 5.1.1 on holiday")
        .on("DOT", UNKNOWN);
    let reports = Hop::start();
    let relay = Relay::to(&hop).more(rules).reports_to(&reports).start().await;

    relay.submit(&["gone@example.test", "away@example.test"]).await;
    relay.shows("select recipient from dead_letters", &["gone@example.test"]).await;
    relay.submit(&["bob@example.test"]).await;

    relay.shows("select fault, queued from destinations where processor = 'outbound'", &["quota|2"]).await;
    assert_has(relay.run("check").await.ok(), "\"*wrong house*\" means quota");
}

#[tokio::test]
async fn a_refusal_of_one_message_does_not_advise_a_password() {
    let hop = picky("RCPT", "530 5.7.0 Authentication required");
    let relay = Relay::to(&hop).start().await;
    relay.submit(&["good@example.test"]).await;
    hop.mail().await;

    relay.submit(&["bad@example.test"]).await;

    relay.shows("select count(*) from stuck_mail", &["1"]).await;
    assert_lacks(relay.run("status").await.out, "password");
}

#[tokio::test]
async fn a_temporary_refusal_of_the_login_is_no_fault_of_the_setup() {
    let hop = Hop::start().offering(&["AUTH PLAIN"]).on("AUTH", "454 4.7.0 Temporary authentication failure");
    let relay = Relay::to(&hop).outbound("tls = 'none'\nusername = 'u'\npassword = 'p'").start().await;

    relay.submit(&["bob@example.test"]).await;

    relay.shows("select fault from destinations", &["busy"]).await;
}

#[tokio::test]
async fn a_session_that_is_capped_without_a_421_is_replaced_at_no_cost() {
    let case = async |step: &'static str| {
        let mut carried = 0;
        let hop = Hop::start().script(move |event, _| {
            carried = if event == "CONNECT" { 0 } else { carried + u32::from(event == "DOT") };
            (event.starts_with(step) && carried == 2).then(|| "451 4.7.0 That will do".into())
        });
        let relay = Relay::to(&hop).outbound("connections = 1").start().await;

        relay.submit_many(7, "example.test").await;

        relay.drained().await;
        assert_eq!(relay.sql("select distinct outcome from attempts"), ["delivered"]);
    };
    join_all(["MAIL", "DATA"].map(case)).await;
}

#[tokio::test]
async fn too_many_recipients_is_never_a_rejection() {
    let replies = ["452 Too many recipients", "550 5.5.3 Too many recipients", "552 too many recipients"];
    let case = async |(step, reply): (&'static str, &'static str)| {
        let most = if step == "RCPT" { 1 } else { 2 };
        let hop = Hop::start()
            .script(move |event, mail| (event.starts_with(step) && mail.to.len() > most).then(|| reply.into()));
        let relay = Relay::to(&hop).start().await;

        relay.submit(&["a@example.test", "b@example.test", "c@example.test", "d@example.test", "e@example.test"]).await;

        relay.drained().await;
        assert_eq!(hop.state().mails.iter().map(|mail| mail.to.len()).sum::<usize>(), 5, "{step} {reply}");
    };
    join_all(replies.into_iter().flat_map(|reply| [("RCPT", reply), ("DATA", reply), ("DOT", reply)]).map(case)).await;
}

#[tokio::test]
async fn a_greylisted_body_goes_to_two_hosts_at_most() {
    let hops: Vec<Hop> = (0..4).map(|_| Hop::start().on("DOT", "451 4.7.1 Greylisted")).collect();
    let gateways: Vec<String> = hops.iter().map(|hop| hop.address.to_string()).collect();
    let relay = Relay::through(&format!("{gateways:?}")).start().await;

    relay.submit(&["bob@example.test"]).await;

    relay.shows("select attempts from queue", &["1"]).await;
    assert_eq!(hops.iter().map(|hop| hop.heard("DOT").len()).collect::<Vec<_>>(), [1, 1, 0, 0]);
}
