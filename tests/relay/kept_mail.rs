//! A refusal in unknown words holds up only the mail that was refused, and bounces at most five.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use crate::blame::{LONG_PAUSES, STEPS, UNKNOWN, paused_relay, picky};
use crate::support::*;

const KEPT: &str = "select count(*) from stuck_mail where reason like 'kept: %' and state = 'waiting'";
const BOUNCED: &str = "select count(distinct id) from dead_letters where sender <> ''";
const QUICK_PROBES: &str = "[retry.failure_timer]\ninitial = '200ms'\nmax = '200ms'";

/// It has no PIPELINING. A message that is refused with an envelope behind its dot goes again, and would be counted twice.
fn plain_hop() -> Hop {
    Hop::start().offering(&[])
}

/// Each is from a sender of its own, which tells it apart at any step.
async fn submit_from_many(relay: &Relay, name: &str, count: usize) {
    let mut client = relay.client().await;
    for number in 0..count {
        client.send(&format!("{name}{number}@example.test"), &["r@out.test"], MESSAGE).await.unwrap();
    }
}

#[tokio::test]
async fn a_block_bounces_five_and_keeps_the_rest_until_the_operator_retries() {
    let case = async |step: &'static str| {
        let (hop, reports) = (plain_hop().on(step, UNKNOWN), Hop::start());
        let mut relay = paused_relay(&hop, &reports).await;
        submit_from_many(&relay, "s", 60).await;

        relay.run("destination resume outbound").await.ok();
        relay.shows(KEPT, &["55"]).await;
        relay.kill();
        relay.start().await;
        submit_from_many(&relay, "late", 1).await;
        relay.shows(KEPT, &["56"]).await;

        assert_eq!((relay.sql(BOUNCED), hop.heard("MAIL").len()), (vec!["5".into()], 61), "{step}");
        assert_lacks(relay.log(), "destination failing");
        let status = relay.run("status").await.out;
        assert_has(&status, "Mail is stuck.");
        assert_has(&status, &format!("56 recipients kept for \"{UNKNOWN}\""));
        let reason = relay.sql("select reason from stuck_mail limit 1").remove(0);
        for part in [UNKNOWN, "56", "destination retry", "queue fail", "`reply` rule"] {
            [&status, &reason].iter().for_each(|text| assert_has(text, part));
        }

        relay.run("destination retry outbound").await.ok();
        hop.hears("MAIL", 66).await;
        hop.falls_quiet().await;
        assert_eq!((relay.sql(BOUNCED), hop.heard("MAIL").len()), (vec!["5".into()], 66), "{step}");
        assert_eq!(relay.sql("select max(attempts) from queue"), ["1"]);

        hop.behave();
        relay.run("destination retry outbound").await.ok();
        relay.drained().await;
        assert_eq!(hop.state().mails.len(), 56, "{step}");
    };
    join_all(STEPS.map(case)).await;
}

#[tokio::test]
async fn each_probe_is_another_message_and_the_rest_follow_one_that_gets_through() {
    let case = async |step: &'static str| {
        let (hop, reports) = (plain_hop().on(step, UNKNOWN), Hop::start());
        let relay = Relay::to(&hop).more(QUICK_PROBES).reports_to(&reports).start().await;
        submit_from_many(&relay, "s", 35).await;
        relay.shows("select count(*) from queue where attempts = 1", &["30"]).await;
        let before = hop.state().heard.len();

        let probes = || -> Vec<String> {
            let heard = hop.state().heard[before..].to_vec();
            heard.into_iter().map(|(_, event)| event).filter(|event| event.starts_with("MAIL")).collect()
        };
        until("six probes", || probes().len() >= 6).await;
        assert_eq!(BTreeSet::from_iter(&probes()[..6]).len(), 6, "{step}");
        hop.behave();

        relay.drained().await;
        assert_eq!((relay.sql(BOUNCED), hop.state().mails.len()), (vec!["5".into()], 30), "{step}");
    };
    join_all(STEPS.map(case)).await;
}

#[tokio::test]
async fn good_mail_of_the_same_sender_and_domain_passes_a_refused_campaign() {
    let (hop, reports) = (picky("DOT", UNKNOWN), Hop::start());
    let relay = Relay::to(&hop).more(LONG_PAUSES).reports_to(&reports).start().await;
    for _ in 0..30 {
        relay.send("ann@example.test", &["b@example.test"], &MESSAGE.replace("Hello", "bad")).await;
    }
    relay.shows(KEPT, &["25"]).await;

    relay.submit(&["b@example.test"]).await;

    hop.mail().await;
    relay.says("status", "Mail is flowing, but some of it waits.").await;
    assert_has(relay.run("queue fail --destination outbound --error kept:").await.ok(), "25 recipients failed");
}

#[tokio::test]
async fn our_own_bounces_prove_nothing_and_are_never_kept() {
    let hop = Hop::start().on("RCPT TO:<r@out", UNKNOWN).on("RCPT TO:<s0@", UNKNOWN);
    let relay = Relay::to(&hop).more(LONG_PAUSES).start().await;

    for number in 1..=12 {
        submit_from_many(&relay, if number == 1 { "s" } else { "t" }, 1).await;
        relay.shows("select count(*) from queue where attempts = 0", &["0"]).await;
    }

    assert_eq!(hop.mails(4).await.len(), 4);
    assert_eq!([relay.sql(BOUNCED), relay.sql(KEPT)], [["5"], ["7"]]);
    assert_eq!(relay.sql("select recipient from dead_letters where sender = ''"), ["s0@example.test"]);
    assert_has(relay.run("status").await.out, "Mail is stuck.");
}

#[tokio::test]
async fn a_message_counts_once_however_many_transactions_it_has() {
    let case = async |step: &'static str| {
        let (hop, reports) = (plain_hop().on(step, UNKNOWN), Hop::start());
        let relay = Relay::to(&hop).outbound("recipients_per_message = 2").reports_to(&reports).start().await;

        for _ in 0..7 {
            relay.submit(&["a@a.test", "b@a.test", "c@b.test", "d@c.test", "e@d.test"]).await;
        }

        relay.shows(KEPT, &["10"]).await;
        relay.shows("select count(distinct id), count(*) from dead_letters", &["5|25"]).await;
    };
    join_all(STEPS.map(case)).await;
}

#[tokio::test]
async fn an_accepted_recipient_shows_a_reply_to_be_about_mailboxes_unless_the_block_was_lifted() {
    let case = async |is_lifted: bool| {
        let (hop, reports) = (picky("RCPT", UNKNOWN), Hop::start());
        let relay = Relay::to(&hop).more(LONG_PAUSES).reports_to(&reports).start().await;
        relay.submit_many(12, "bad.test").await;
        relay.shows(KEPT, &["7"]).await;
        for number in 0..3 {
            relay.submit(&[&format!("bad{number}@example.test")]).await;
        }
        relay.shows(KEPT, &["10"]).await;
        if is_lifted {
            hop.behave();
        }

        relay.submit(&["good@example.test"]).await;

        relay.shows("select count(*) from queue", &[if is_lifted { "0" } else { "7" }]).await;
        assert_eq!(relay.sql(BOUNCED), [if is_lifted { "5" } else { "8" }]);
    };
    join_all([false, true].map(case)).await;
}

#[tokio::test]
async fn kept_mail_ends_with_its_schedule_as_rejected_only_if_other_mail_was_delivered() {
    let case = async |(step, is_other_mail_sent): (&'static str, bool)| {
        let (hop, reports) = (picky(step, UNKNOWN), Hop::start());
        let relay = Relay::to(&hop).delay_time("3*2s").more(LONG_PAUSES).reports_to(&reports).start().await;
        submit_from_many(&relay, "bad", 8).await;
        relay.shows(KEPT, &["3"]).await;
        if is_other_mail_sent {
            relay.submit(&["good@example.test"]).await;
        }

        let causes: &[&str] = if is_other_mail_sent { &["rejected|8"] } else { &["exhausted|3", "rejected|5"] };
        relay.shows("select cause, count(*) from dead_letters group by 1", causes).await;
    };
    join_all(STEPS.into_iter().flat_map(|step| [(step, false), (step, true)]).map(case)).await;
}

#[tokio::test]
async fn a_reply_rule_that_is_added_later_settles_the_kept_mail() {
    let case = async |step: &'static str| {
        let (hop, reports) = (plain_hop().on(step, UNKNOWN), Hop::start());
        let mut relay = Relay::to(&hop).more(LONG_PAUSES).reports_to(&reports).start().await;
        submit_from_many(&relay, "s", 20).await;
        relay.shows(KEPT, &["15"]).await;

        let rule = "[[processor.outbound.reply]]\nmatch = '*wrong house*'\nmeans = 'reject'";
        relay.reload(relay.plan.clone().more(rule)).await;

        relay.shows(BOUNCED, &["20"]).await;
    };
    join_all(STEPS.map(case)).await;
}

#[tokio::test]
async fn under_mx_delivery_and_for_the_size_every_rejection_bounces() {
    let case = async |(step, reply): (&'static str, &'static str)| {
        let (hop, dns) = (Hop::start().on(step, reply), Nameserver::start("* A 127.0.0.1").await);
        let plan = if reply == UNKNOWN { Relay::by_mx(&dns, &hop) } else { Relay::to(&hop) };
        let relay = plan.more("[processor.error]\nbounce = false").start().await;

        relay.submit_many(12, "example.test").await;

        relay.shows(BOUNCED, &["12"]).await;
    };
    let replies = [UNKNOWN, "552 5.3.4 Too big", "552 Message size exceeds fixed limit"];
    join_all(STEPS.into_iter().flat_map(|step| replies.map(|reply| (step, reply))).map(case)).await;
}

#[tokio::test]
async fn greylisting_at_any_step_costs_each_message_one_retry() {
    let case = async |step: &'static str| {
        let mut seen = BTreeSet::new();
        let hop = plain_hop().script(move |event, mail| {
            let sender = event.strip_prefix("MAIL FROM:").unwrap_or(&mail.from).to_owned();
            (event.starts_with(step) && seen.insert(sender)).then(|| "451 4.7.1 Greylisted".into())
        });
        let relay = Relay::to(&hop).delay_time("300ms").more(LONG_PAUSES).start().await;

        submit_from_many(&relay, "s", 50).await;

        relay.drained().await;
        assert_eq!(hop.state().mails.len(), 50, "{step}");
        assert_eq!(hop.heard("MAIL").len(), 100, "{step}");
    };
    join_all(STEPS.map(case)).await;
}

#[tokio::test]
async fn no_message_runs_out_of_a_short_schedule_without_an_offer() {
    let case = async |(step, reply): (&'static str, &'static str)| {
        let hop = Hop::start().on(step, reply);
        let relay = Relay::to(&hop).delay_time("2*50ms").more("[processor.error]\nbounce = false").start().await;

        submit_from_many(&relay, "s", 40).await;

        relay.shows(BOUNCED, &["40"]).await;
        assert!((0..40).all(|number| !hop.heard(&format!("MAIL FROM:<s{number}@")).is_empty()), "{step} {reply}");
    };
    join_all(STEPS.into_iter().flat_map(|step| [(step, UNKNOWN), (step, "451 4.3.0 Later")]).map(case)).await;
}

#[tokio::test]
async fn good_kept_mail_does_not_wait_behind_mail_that_is_refused_for_good() {
    let (hop, reports) = (plain_hop().on("DOT", UNKNOWN), Hop::start());
    let relay = Relay::to(&hop).more(LONG_PAUSES).reports_to(&reports).start().await;
    for (sender, count) in [("spam@example.test", 40), ("ann@example.test", 10)] {
        for _ in 0..count {
            relay.send(sender, &["r@out.test"], MESSAGE).await;
        }
    }
    relay.shows(KEPT, &["45"]).await;
    hop.behave();
    let hop = hop.script(|event, mail| (event == "DOT" && mail.from.contains("spam")).then(|| UNKNOWN.into()));

    relay.run("destination retry outbound").await.ok();

    hop.mails(10).await;
}

#[tokio::test]
async fn a_replay_during_the_block_bounces_nothing_again() {
    let (hop, reports) = (plain_hop().on("DOT", UNKNOWN), Hop::start());
    let relay = Relay::to(&hop).more(LONG_PAUSES).reports_to(&reports).start().await;
    submit_from_many(&relay, "s", 7).await;
    relay.shows(KEPT, &["2"]).await;

    relay.run("dead replay --all").await.ok();

    relay.shows(KEPT, &["7"]).await;
}

#[tokio::test]
async fn a_retry_tries_the_sender_whose_quota_is_back_behind_anothers_backlog() {
    let quota = "550 5.4.5 Daily sending quota exceeded";
    let hop = plain_hop().on("MAIL", quota);
    let relay = Relay::to(&hop).more(LONG_PAUSES).start().await;
    for (sender, count) in [("a@example.test", 40), ("b@example.test", 5)] {
        for _ in 0..count {
            relay.send(sender, &["r@out.test"], MESSAGE).await;
        }
    }
    hop.hears("MAIL FROM:<b@", 1).await;
    hop.falls_quiet().await;
    hop.behave();
    let hop = hop.on("MAIL FROM:<a@", quota);

    relay.run("destination retry outbound").await.ok();

    hop.mails(5).await;
}
