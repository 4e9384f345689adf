//! Damaged pages, and files that another program has made.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{FileExt, PermissionsExt};

use futures_util::future::join_all;

use crate::support::*;

const MESSAGES: usize = 150;
const PAGE: u64 = 8192;

/// A stopped relay with mail that is due. Every tenth message has pages of its own.
async fn full_queue() -> Relay {
    let mut relay = Relay::to(&Hop::down()).start().await;
    relay.run("destination pause outbound").await.ok();
    let mut client = relay.client().await;
    for number in 0..MESSAGES {
        let text = format!("{:0900}\r\n", 0).repeat(if number % 10 == 5 { 30 } else { 1 });
        client
            .send("a@example.test", &[&format!("n{number}@example.test")], &(MESSAGE.to_owned() + &text))
            .await
            .unwrap();
    }
    drop(client);
    relay.stop().await;
    relay.run("destination resume outbound").await.ok();
    relay
}

/// A relay with a copy of `sound`'s file in which these pages are zeroed.
fn damaged(sound: &Relay, hop: &Hop, pages: &[String]) -> Relay {
    let relay = Relay::to(hop).prepare();
    sound.database().execute_batch("pragma wal_checkpoint(truncate)").unwrap();
    fs::copy(sound.path("respool.db"), relay.path("respool.db")).unwrap();
    let file = fs::File::options().write(true).open(relay.path("respool.db")).unwrap();
    for page in pages {
        file.write_all_at(&[0; PAGE as usize], (page.parse::<u64>().unwrap() - 1) * PAGE).unwrap();
    }
    // Too large to be checked at start-up.
    file.set_len(65 << 20).unwrap();
    relay
}

/// The file's length, and its start. All that follows the start is the padding that `damaged` adds.
fn contents_of_repository(relay: &Relay) -> (u64, Vec<u8>) {
    let file = fs::File::open(relay.path("respool.db")).unwrap();
    let mut start = Vec::new();
    (&file).take(4 << 20).read_to_end(&mut start).unwrap();
    (file.metadata().unwrap().len(), start)
}

/// Salvages the file, and runs the relay on the copy. Gives the losses.
async fn salvage_and_drain(relay: &mut Relay) -> Vec<serde_json::Value> {
    let before = contents_of_repository(relay);
    let lost = relay.json("salvage --to new.db").await;
    assert!(contents_of_repository(relay) == before, "the old file was changed");

    for suffix in ["-wal", "-shm"] {
        let _ = fs::remove_file(relay.path(&format!("respool.db{suffix}")));
    }
    fs::rename(relay.path("new.db"), relay.path("respool.db")).unwrap();
    assert_eq!(relay.sql("pragma integrity_check"), ["ok"]);
    relay.start().await;
    relay.drained().await;
    assert_has(relay.run("status").await.ok(), "Mail is flowing");
    lost
}

#[tokio::test(flavor = "multi_thread")]
async fn with_a_damaged_page_in_any_table_or_index_each_message_leaves_once_or_is_listed_as_lost() {
    let sound = full_queue().await;
    let case = async |name: String| {
        let leaves = sound.sql(&format!("select pageno from dbstat where name = '{name}' and pagetype = 'leaf'"));
        let hop = Hop::start();
        let mut relay = damaged(&sound, &hop, &leaves[leaves.len() / 2..][..1]);

        let mut accepted = MESSAGES;
        if relay.try_start().await {
            hop.falls_quiet().await;
            match relay.client().await.send("a@example.test", &["new@example.test"], MESSAGE).await {
                Ok(_) => accepted += 1,
                Err(reply) => assert_has(reply, "451"),
            }
            hop.falls_quiet().await;
            if hop.state().mails.len() < accepted {
                assert_has(relay.run("status").await.ok(), "respool salvage");
            }
            relay.stop().await;
        }
        if hop.state().mails.len() < accepted {
            assert_has(relay.log(), "respool salvage");
        }

        let lost = salvage_and_drain(&mut relay).await.len();
        let mut arrived = hop.recipients_of(0).await;
        let copies = arrived.len();
        arrived.sort();
        arrived.dedup();
        assert_eq!((copies, arrived.len() + lost), (arrived.len(), accepted), "{name}");
        assert!(lost <= if name.contains("by_") || name.contains("index") { 0 } else { 80 }, "{name}: {lost} lost");
    };
    for names in sound.sql("select distinct name from dbstat where name <> 'sqlite_schema'").chunks(8) {
        join_all(names.iter().cloned().map(case)).await;
    }
}

#[tokio::test]
async fn unreadable_messages_are_set_aside_by_id_and_the_others_and_new_mail_go() {
    let (sound, hop) = (full_queue().await, Hop::start());
    let overflow =
        sound.sql("select pageno from dbstat where name = 'spool_body' and pagetype = 'overflow' order by path");
    // The first page of one text, and the last page of another.
    let mut relay = damaged(&sound, &hop, &[overflow[0].clone(), overflow[overflow.len() - 1].clone()]);
    relay.start().await;

    hop.mails(MESSAGES - 2).await;
    relay.submit(&["new@example.test"]).await;
    hop.mails(MESSAGES - 1).await;

    relay.shows("select recipient from queue", &["n5@example.test", "n145@example.test"]).await;
    assert_has(relay.run("status").await.ok(), "2 messages set aside");
    assert_has(relay.run("salvage --to new.db").await.failed(1), "a relay is running");
    let ids = relay.sql("select id from queue");
    assert!(ids.iter().all(|id| relay.log().contains(&format!("run `respool salvage` id={id}"))));
    relay.stop().await;
    let lost = salvage_and_drain(&mut relay).await;
    assert_eq!(lost.iter().map(|loss| loss["id"].as_str().unwrap()).collect::<Vec<_>>(), ids);
    assert_eq!(lost[0]["recipients"], "n5@example.test");
}

fn mode(relay: &Relay) -> u32 {
    fs::metadata(relay.path("respool.db")).unwrap().permissions().mode() & 0o777
}

#[tokio::test]
async fn an_empty_file_that_a_query_left_behind_is_made_private() {
    let mut relay = Relay::to(&Hop::start()).file("respool.db", "").prepare();
    fs::set_permissions(relay.path("respool.db"), fs::Permissions::from_mode(0o644)).unwrap();

    relay.start().await;

    assert_eq!(mode(&relay), 0o600);
}

#[tokio::test]
async fn a_file_that_has_lost_its_marks_as_in_a_dump_opens() {
    let hop = Hop::down();
    let mut relay = Relay::to(&hop).start().await;
    relay.submit(&["b@example.test"]).await;
    relay.stop().await;
    let forget = "pragma journal_mode = delete; pragma application_id = 0; pragma user_version = 0;
                  pragma auto_vacuum = none; vacuum";
    relay.database().execute_batch(forget).unwrap();
    fs::set_permissions(relay.path("respool.db"), fs::Permissions::from_mode(0o644)).unwrap();

    hop.come_up();
    relay.start().await;
    relay.run("queue retry --all").await.ok();

    hop.mail().await;
    assert_eq!(mode(&relay), 0o600);
}
