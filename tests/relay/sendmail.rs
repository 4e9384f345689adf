//! Mail from local programs.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::support::*;

/// Runs the binary under this name. It is told the folder, and has no config.
pub async fn call(relay: &Relay, name: &str, args: &[&str], input: &str) -> Ran {
    let _ = symlink(env!("CARGO_BIN_EXE_respool"), relay.path(name));
    let mut command = tokio::process::Command::new(relay.path(name));
    Ran::of(command.args(args).env("RESPOOL__SENDMAIL__DIRECTORY", relay.path("drop")), input.as_bytes()).await
}

pub async fn sendmail(relay: &Relay, args: &str, input: &str) -> Ran {
    call(relay, "sendmail", &args.split_whitespace().collect::<Vec<_>>(), input).await
}

fn files(relay: &Relay) -> Vec<PathBuf> {
    fs::read_dir(relay.path("drop")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

async fn me() -> String {
    run("id", &["-un"], b"").await.ok().trim().into()
}

#[tokio::test]
async fn crons_mail_gets_the_repairs_and_rules_of_any_other() {
    let hop = Hop::start();
    let rules = "[[rule]]\nrecipient = 'root@*'\nredirect = 'admins@example.test'\n[[rule]]\nadd_headers = { X-User = '{user}' }";
    let relay = Relay::to(&hop).more(rules).start().await;

    sendmail(&relay, "-FCronDaemon -i -B8BITMIME -oem root", "To: root\nSubject: job\n\n.\n..two\n").await.ok();

    let (mail, me) = (hop.mail().await, me().await);
    assert_eq!((&mail.from, mail.recipients()), (&format!("<{me}@relay.test>"), vec!["admins@example.test"]));
    assert_eq!(mail.fields("From"), [format!("\"CronDaemon\" <{me}@relay.test>")]);
    assert_eq!((mail.fields("X-User"), mail.body()), (vec![me], ".\r\n..two\r\n"));
    assert_has(&mail.fields("Received")[0], "from userid");
    assert_eq!(fs::metadata(relay.path("drop")).unwrap().permissions().mode() & 0o7777, 0o3733);
    until("the file to go", || files(&relay).is_empty()).await;
}

#[tokio::test]
async fn flags_make_the_envelope() {
    let hop = Hop::start().offering(&["DSN"]);
    let relay = Relay::to(&hop).start().await;
    let header =
        "To: \"Doe, J\" <j@a.test>,\n team: k@a.test (K);\nCc: j@a.test\nBcc: blind@a.test\n\nbefore\n.\nafter\n";

    sendmail(&relay, "-t -f app@a.test -N success,failure -R hdrs -V id7 -- extra@a.test", header).await.ok();
    let mail = hop.mail().await;
    assert_eq!(mail.recipients(), ["extra@a.test", "j@a.test", "k@a.test", "blind@a.test"]);
    assert_eq!((&*mail.from, mail.body()), ("<app@a.test> RET=HDRS ENVID=id7", "before\r\n"));
    assert_has(&mail.to[0], "NOTIFY=SUCCESS,FAILURE");
    assert_lacks(&mail.data, "blind");

    sendmail(&relay, "-oi -ti -r<> -bm", "\u{feff}Resent-To: new@a.test\r\nTo: old@a.test\r\n\r\nx").await.ok();
    let mail = hop.mails(2).await.remove(1);
    assert_eq!((&*mail.from, mail.recipients()), ("<>", vec!["new@a.test"]));
}

#[tokio::test]
async fn failures_have_sysexits_codes_and_leave_nothing() {
    let relay = Relay::through("'hop.test'").limits("message_size = '1000 B'").prepare();
    assert_has(sendmail(&relay, "a@a.test", "x").await.failed(73), "mode 3733");
    fs::create_dir(relay.path("drop")).unwrap();

    for (args, input, code) in [
        ("", "x", 64),
        ("-Z a@a.test", "x", 64),
        ("-bd", "", 64),
        ("-f", "", 64),
        ("-N sometimes a@a.test", "x", 64),
        ("a@@", "x", 64),
        ("-t", "Subject: nobody\n\nx", 65),
        ("-t", "To: bad@\n\nx", 65),
    ] {
        assert_has(sendmail(&relay, args, input).await.failed(code), "sendmail: ");
    }
    Ran::of(&mut relay.command(&["sendmail", "a@a.test"]), &[b'x'; 2000]).await.failed(65);
    call(&relay, "newaliases", &[], "").await.ok();
    assert_eq!(files(&relay).len(), 0);
}

#[tokio::test]
async fn it_takes_what_postfixs_sendmail_takes() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).start().await;
    let cases: [(&str, &[&str], &str); 5] = [
        ("send-mail", &["-i", "a@a.test"], "a@a.test"),
        ("sendmail", &["-em", "b@a.test"], "b@a.test"),
        ("sendmail", &["-c", "c@a.test"], "c@a.test"),
        ("sendmail", &["d@a.test e@a.test"], "d@a.test e@a.test"),
        ("sendmail", &["-t"], "f@a.test g@a.test"),
    ];

    for (number, (name, args, recipients)) in cases.into_iter().enumerate() {
        call(&relay, name, args, "To: f@a.test g@a.test\n\nx").await.ok();
        assert_eq!(hop.recipients_of(number + 1).await[number], recipients);
    }
}

#[tokio::test]
async fn one_bad_address_costs_the_others_nothing_and_is_bounced() {
    let (hop, reports) = (Hop::start(), Hop::start());
    let relay = Relay::to(&hop).reports_to(&reports).start().await;

    sendmail(&relay, "-t -f app@a.test", "To: good@a.test, bad@, fine@a.test\n\nx").await.ok();

    assert_eq!(hop.recipients_of(1).await, ["good@a.test fine@a.test"]);
    let bounce = reports.mail().await;
    assert_eq!(bounce.recipients(), ["app@a.test"]);
    assert_has(bounce.data, "501 5.1.3");
}

#[tokio::test]
async fn it_speaks_smtp() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).start().await;
    let script = "EHLO app\r\nMAIL FROM:<www>\r\nRCPT TO:<a@a.test>\r\nDATA\r\nSubject: 1\r\n\r\n..dot\r\n.\r\n\
                  MAIL FROM:<>\nRCPT TO:<b@a.test>\nDATA\nSubject: 2\n\ntwo\n.\n\
                  MAIL FROM:<>\r\nRCPT TO:<c@a.test>\r\nBDAT 3\r\nthrBDAT 2 LAST\r\nee\
                  MAIL FROM:<>\r\nRCPT TO:<never@a.test>\r\nDATA\r\ncut off";

    let ran = sendmail(&relay, "-bs", script).await;

    assert_eq!((ran.out.matches("Ok: queued").count(), ran.code), (3, 74));
    let mut mails = hop.mails(3).await;
    mails.sort_by_key(|mail| mail.to.clone());
    assert_eq!(mails.iter().map(Mail::body).collect::<Vec<_>>(), [".dot\r\n", "two\r\n", "three\r\n"]);
    assert_eq!(mails[0].from, "<www@relay.test>");
    until("the files to go", || files(&relay).is_empty()).await;
}

#[tokio::test]
async fn mail_waits_for_a_stopped_relay_and_junk_is_never_sent() {
    let hop = Hop::start();
    let mut relay = Relay::to(&hop).start().await;
    relay.stop().await;
    let folder = relay.path("drop");
    sendmail(&relay, "never@a.test", "text").await.ok();
    let (model, outside) = (fs::read(&files(&relay)[0]).unwrap(), relay.path("outside"));
    fs::rename(&files(&relay)[0], &outside).unwrap();
    sendmail(&relay, "good@a.test", "text").await.ok();
    // As a relay leaves it that is killed at work.
    let again_at = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() + 29_000;
    fs::rename(&files(&relay)[0], folder.join(format!("taken.{again_at}.0"))).unwrap();
    assert_eq!(relay.json("status").await[0]["sendmail_waiting"], 1);
    assert_has(relay.run("sendmail -bp").await.ok(), "in 1 Request.");

    symlink(&outside, folder.join("mail.link")).unwrap();
    fs::hard_link(&outside, folder.join("mail.hard")).unwrap();
    run("mkfifo", &[folder.join("mail.pipe").to_str().unwrap()], b"").await.ok();
    fs::create_dir(folder.join("mail.folder")).unwrap();
    fs::write(folder.join("mail.half"), &model[..model.len() - 2]).unwrap();
    fs::File::create(folder.join("mail.huge")).unwrap().set_len(1 << 36).unwrap();
    ["part.young", "part.old", "notes", "mail.shared"]
        .iter()
        .for_each(|name| fs::write(folder.join(name), &model).unwrap());
    fs::set_permissions(folder.join("mail.shared"), fs::Permissions::from_mode(0o666)).unwrap();
    fs::File::open(folder.join("part.old")).unwrap().set_modified(SystemTime::now() - Duration::from_hours(1)).unwrap();
    relay.start().await;

    assert_has(relay.says("status", "7 files in").await, "Mail is flowing.");
    hop.mail().await;
    assert_eq!(relay.sql("select recipient from history"), ["good@a.test"]);
    assert_eq!(["part.young", "part.old", "notes"].map(|name| folder.join(name).exists()), [true, false, true]);
}

#[tokio::test]
async fn what_is_refused_goes_back_and_what_is_deferred_waits() {
    let (hop, reports) = (Hop::start(), Hop::start());
    let rules = "[[rule]]\nrecipient = 'no@*'\nreject = '550 5.7.1 not there'\n[[rule]]\nrecipient = 'later@*'\nreject = '450 wait'";
    let relay =
        Relay::to(&hop).limits("message_size = 5000\nrecipients = 2").reports_to(&reports).more(rules).start().await;

    sendmail(&relay, "-f app@a.test no@a.test a@a.test b@a.test c@a.test", "Subject: some\n\nx").await.ok();
    assert_has(reports.mail().await.data, "Final-Recipient: rfc822; no@a.test");
    assert_eq!(hop.mails(2).await.iter().map(|mail| mail.to.len()).sum::<usize>(), 3);

    sendmail(&relay, "-f app@a.test a@a.test", &"large\n".repeat(1000)).await.ok();
    assert_has(&reports.mails(2).await[1].data, "Status: 5.3.4");

    until("the files to go", || files(&relay).is_empty()).await;
    sendmail(&relay, "later@a.test", "x").await.ok();
    relay.logs("waits in its folder").await;
    fs::File::open(&files(&relay)[0]).unwrap().set_modified(SystemTime::now() - Duration::from_hours(1)).unwrap();
    assert_has(relay.says("status", "1 message waits in").await, "some of it waits");
}

#[tokio::test]
async fn mailq_reads_as_postfixs() {
    let hop = Hop::start().on("RCPT", "451 4.3.0 not now");
    let relay = Relay::to(&hop).delay_time("1h").start().await;
    let config = relay.path("respool.toml");
    let mailq = async || call(&relay, "mailq", &["-C", config.to_str().unwrap()], "").await;
    assert_eq!(mailq().await.ok(), "Mail queue is empty\n");

    let id = relay.submit(&["a@a.test", "b@a.test"]).await;
    relay.submit(&["c@a.test"]).await;
    relay.shows("select count(*) from stuck_mail", &["3"]).await;

    let listed = mailq().await.ok();
    assert!(listed.lines().nth(1).unwrap().starts_with(&id), "{listed}");
    assert_has(&listed, "not now");
    assert!(listed.ends_with("\n\n-- 0 Kbytes in 2 Requests.\n"), "{listed}");
    call(&relay, "mailq", &["-C", "/nowhere"], "").await.failed(69);
}

#[tokio::test]
async fn one_relay_at_a_time_takes_from_a_folder() {
    let (first_hop, second_hop) = (Hop::start(), Hop::start());
    let mut first = Relay::to(&first_hop).start().await;
    let shared = format!("RESPOOL__SENDMAIL__DIRECTORY={}", first.path("drop").display());
    let second = Relay::to(&second_hop).under(&["env", &shared]).start().await;
    second.logs("another relay takes mail from the sendmail folder").await;
    for _ in 0..5 {
        sendmail(&first, "b@a.test", "x").await.ok();
    }
    first_hop.mails(5).await;

    first.stop().await;
    sendmail(&first, "late@a.test", "x").await.ok();

    assert_eq!(second_hop.recipients_of(1).await, ["late@a.test"]);
}

#[tokio::test]
async fn a_storage_error_half_way_through_a_file_sends_nobody_the_mail_twice() {
    let hop = Hop::start();
    let mut relay =
        Relay::to(&hop).limits("recipients = 2").more("[[rule]]\nrecipient = 'no@*'\nreject = '550 no'").start().await;
    let trap = "create trigger trap before insert on spool_recipient when new.address like 'd@%'
                begin select raise(abort, 'the disk fails'); end";
    relay.database().execute_batch(trap).unwrap();
    sendmail(&relay, "-f me@a.test a@a.test b@a.test no@a.test d@a.test e@a.test", "x").await.ok();
    relay.logs("waits in its folder").await;
    relay.drained().await;

    relay.stop().await;
    relay.database().execute_batch("drop trigger trap").unwrap();
    relay.start().await;

    until("the file to go", || files(&relay).is_empty()).await;
    relay.drained().await;
    let mut arrived = hop.recipients_of(4).await;
    arrived.sort();
    assert_eq!(arrived, ["a@a.test b@a.test", "d@a.test", "e@a.test", "me@a.test"]);
}
