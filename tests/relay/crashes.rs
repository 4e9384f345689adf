//! Kills under load, with every message accounted for.

use crate::support::*;

#[tokio::test]
async fn no_acknowledged_mail_is_lost_to_a_few_kills() {
    kill_under_load(12).await;
}

#[tokio::test]
#[ignore = "needs a few minutes"]
async fn no_acknowledged_mail_is_lost_to_five_hundred_kills() {
    kill_under_load(500).await;
}

async fn kill_under_load(kills: usize) {
    const CONNECTIONS: usize = 4;
    let (mut random, mut whims) = (fastrand::Rng::with_seed(1), fastrand::Rng::with_seed(2));
    let hop = Hop::start().script(move |event, _| match whims.u8(..20) {
        0 | 1 if event.starts_with("RCPT") || event == "DOT" => Some("451 4.3.0 not now".into()),
        2 if event.starts_with("RCPT") || event == "DOT" => Some("550 5.7.1 never".into()),
        _ => None,
    });
    // Reports cannot leave, so that they can be counted in the queue.
    let plan = Relay::to(&hop).delay_time("3*10ms").outbound(&format!("connections = {CONNECTIONS}"));
    let mut relay = plan.reports_to(&Hop::down()).more("[processor.reports.retry]\ndelay_time = '9*1d'").prepare();
    let ledger = Ledger::default();

    for _ in 0..kills {
        relay.start().await;
        let (port, goal) = (relay.port, ledger.acknowledged() + random.usize(1..40));
        let kill = async {
            until("some mail to be accepted", || ledger.acknowledged() >= goal).await;
            relay.kill();
        };
        tokio::join!(ledger.send_until_refused(port, 6, usize::MAX), kill);
    }
    relay.start().await;
    relay.shows("select count(*) from queue where sender <> ''", &["0"]).await;

    let dead = relay.sql("select recipient from dead_letters");
    let duplicates = ledger.audit(&hop.state().mails, &dead);
    assert!(duplicates <= kills * CONNECTIONS, "{duplicates} duplicates");
    let reports = relay.sql("select cast(lines as text) from spool_body where id in (select id from queue)").concat();
    let mut reported: Vec<&str> =
        reports.lines().filter_map(|line| line.strip_prefix("Final-Recipient: rfc822; ")).collect();
    reported.sort_unstable();
    assert_eq!(reported, relay.sql("select recipient from dead_letters order by 1"));
    assert!(!dead.is_empty());
    assert_eq!(relay.sql("pragma integrity_check"), ["ok"]);
    assert_eq!(relay.sql("select id from (select id from spool_body union all select id from spool_chunk) except select id from spool_message"), [""; 0]);
}
