//! One round trip a message.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::support::*;

const COUNT: usize = 24;

/// A relay with a backlog for a far hop, which it has just been let go to.
async fn backlog(hop: &Hop, overlap: Overlap) -> Relay {
    hop.state().overlap = Some(overlap);
    let port = far_from(hop.address.port(), Duration::from_millis(10)).await;
    let relay =
        Relay::through(&format!("'127.0.0.1:{port}'")).outbound("connections = 2").delay_time("5*10ms").start().await;
    relay.run("destination pause outbound").await.ok();
    relay.submit_many(COUNT, "example.test").await;
    relay.run("destination resume outbound").await.ok();
    relay
}

#[tokio::test]
async fn the_next_envelope_goes_behind_the_dot_and_each_reply_finds_its_mail() {
    let hop = Hop::start().on("RCPT TO:<n9@", "550 5.1.1 no such user").on("RCPT TO:<ann@", "550 5.1.1 no such user");
    let relay = backlog(&hop, Overlap::Takes).await;

    relay.drained().await;

    assert_eq!(
        relay.sql("select recipient from history where outcome <> 'delivered' order by id"),
        ["n9@example.test", "ann@example.test"]
    );
    let state = hop.state();
    assert_eq!((state.mails.len(), state.most_open), (COUNT - 1, 2));
    assert!(state.overlaps > COUNT / 4, "{}", state.overlaps);
}

#[tokio::test]
async fn a_hop_that_mishandles_it_costs_no_mail_and_is_not_tried_so_again() {
    let trial = async |overlap: Overlap| {
        let hop = Hop::start();
        let relay = backlog(&hop, overlap).await;

        relay.drained().await;

        let recipients = hop.recipients_of(COUNT).await;
        // These two take the message, but their replies do not show that they have.
        let duplicates = usize::from([Overlap::Drops, Overlap::DropsTheDotsReply].contains(&overlap));
        assert_eq!(
            (recipients.len(), BTreeSet::from_iter(&recipients).len(), hop.state().overlaps),
            (COUNT + duplicates, COUNT, 1),
            "{overlap:?}"
        );
        let charged = relay.sql("select count(*) from attempts where outcome <> 'delivered'");
        assert_eq!(charged, ["0"], "{overlap:?}");
    };
    futures_util::future::join_all(
        [
            Overlap::Drops,
            Overlap::DropsTheDotsReply,
            Overlap::RefusesTheMessageLate,
            Overlap::RefusesTheMessage,
            Overlap::RefusesTheCommands,
            Overlap::HangsUp,
        ]
        .map(trial),
    )
    .await;
}

#[tokio::test]
async fn no_second_body_goes_before_the_first_result_is_recorded() {
    let hop = Hop::start();
    let relay = backlog(&hop, Overlap::Takes).await;
    until("an overlap", || hop.state().overlaps > 1).await;

    let database = relay.database();
    database.execute_batch("begin immediate").unwrap();
    hop.falls_quiet().await;

    let recorded: usize = relay.sql("select count(*) from attempts")[0].parse().unwrap();
    assert!(hop.state().mails.len() <= recorded + 2);
    drop(database);
    relay.drained().await;
    assert_eq!(hop.state().mails.len(), COUNT);
}
