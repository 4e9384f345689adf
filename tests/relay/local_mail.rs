//! Mail for this machine's own users, and the postmaster.

use std::fs;

use crate::lists::replace;
use crate::sendmail::sendmail;
use crate::support::*;

const POSTMASTER: &str = "postmaster = 'admins@example.org'";
const NO_SUCH_USER: &str = "550 5.1.1 no such user";
const LOCAL_FORMS: [&str; 4] = ["ann", "ann@localhost", "ann@LOCALHOST.localdomain", "ann@relay"];

/// The recipe of docs/cron.md, with a provider that takes mail only from its own account.
async fn cron_recipe() -> (Relay, Hop) {
    let provider = Hop::start().offering(&["AUTH PLAIN", "DSN"]).script(|event, _| {
        let is_stranger = event.starts_with("MAIL") && !event.contains("<web1@example.org>");
        is_stranger.then(|| "553 5.7.1 not your address".into())
    });
    let page = include_str!("../../docs/cron.md").replace("\r\n", "\n");
    let config = page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let config = config
        .replace(":2525\"", ":0\"")
        .replace(":25\"", ":0\"")
        .replace("/etc/aliases", "aliases")
        .replace("\"smtp.example.org:587\"", &format!("'{}'\ntls = 'none'", provider.address));
    let plan = Relay::to(&provider).hostname("web1.example.org").whole(&config);
    (plan.file("password", "s3cret").file("aliases", "backup: ops@example.org\n").start().await, provider)
}

#[tokio::test]
async fn with_the_cron_recipe_local_mail_reaches_the_admins_and_the_provider_sees_no_local_address() {
    let (relay, provider) = cron_recipe().await;
    let cases = [
        ("root", "admins@example.org"),
        ("root@localhost", "admins@example.org"),
        ("postmaster", "admins@example.org"),
        ("www-data@web1", "admins@example.org"),
        ("root@web1.example.org", "admins@example.org"),
        ("backup", "ops@example.org"),
        ("postmaster@customer.test", "postmaster@customer.test"),
    ];

    for (number, (written, reader)) in cases.into_iter().enumerate() {
        sendmail(&relay, &format!("-f ceo@localhost {written}"), "Subject: job\n\nx").await.ok();

        let mail = provider.mails(number + 1).await.remove(number);
        assert_eq!((mail.recipients(), mail.from.as_str()), (vec![reader], "<web1@example.org>"));
        assert_eq!((mail.fields("From"), mail.fields("Reply-To")), (vec!["<web1@example.org>".into()], vec![]));
    }
}

#[tokio::test]
async fn mail_from_nobody_and_our_own_bounces_go_as_the_providers_account() {
    let (relay, provider) = cron_recipe().await;
    let provider = provider.on("RCPT TO:<gone", NO_SUCH_USER);

    sendmail(&relay, "-f <> root", "From: root (Cron Daemon)\nSubject: job\n\nx").await.ok();
    assert_has(&provider.mail().await.to[0], "NOTIFY=NEVER");
    relay.shows("select sender, outcome from history", &["|delivered"]).await;

    sendmail(&relay, "-f www-data gone@customer.test", "Subject: order\n\nx").await.ok();
    let bounce = provider.mails(2).await.remove(1);
    assert_eq!(bounce.recipients(), ["admins@example.org"]);
    assert_has(bounce.data, "gone@customer.test");
}

#[tokio::test]
async fn every_local_form_is_the_name_at_the_hostname() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).start().await;

    for (number, form) in LOCAL_FORMS.into_iter().enumerate() {
        relay.send(form, &[form], MESSAGE).await;

        let mail = hop.mails(number + 1).await.remove(number);
        assert_eq!((mail.recipients(), mail.from.as_str()), (vec!["ann@relay.test"], "<ann@relay.test>"));
    }
}

#[tokio::test]
async fn a_mailbox_written_in_full_at_the_hostname_is_not_the_postmasters() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).top(POSTMASTER).start().await;

    relay.submit(&["ann@relay.test", "Postmaster@relay.test"]).await;

    assert_eq!(hop.recipients_of(1).await, ["ann@relay.test admins@example.org"]);
}

/// Gives the relay once the mail has been sent on.
async fn holds_local_mail_until_somebody_reads_it(plan: Plan, hop: &Hop) -> Relay {
    let mut relay = plan.clone().start().await;
    relay.submit(&["root", "www-data@localhost", "b@example.test"]).await;

    assert_eq!(hop.recipients_of(1).await, ["b@example.test"]);
    assert_has(relay.says("status", "`postmaster` is not set").await, "Set `postmaster = ");
    assert_eq!(relay.run("status --check").await.code, 1);
    relay.run("queue release --all").await;
    relay.stop().await;
    relay.start().await;
    assert_eq!(relay.json("queue list").await.len(), 2);

    relay.reload(plan.top(POSTMASTER)).await;
    assert_eq!(hop.recipients_of(2).await, ["b@example.test", "admins@example.org"]);
    relay.says("status", "Mail is flowing.").await;
    relay.says("history --recipient root@*", "delivered").await;
    relay.says("history --recipient www-data@*", "admins@example.org").await;
    relay
}

#[tokio::test]
async fn local_mail_is_held_with_an_empty_postmaster_and_sent_on_once_it_is_set() {
    let hop = Hop::start();
    let relay = holds_local_mail_until_somebody_reads_it(Relay::to(&hop).top("postmaster = []"), &hop).await;
    relay.drained().await;
}

#[tokio::test]
async fn local_mail_is_held_with_a_short_hostname() {
    let hop = Hop::start();
    holds_local_mail_until_somebody_reads_it(Relay::to(&hop).hostname("web1"), &hop).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn local_mail_is_held_and_sent_on_and_the_postmaster_is_told_on_postgresql() {
    let (server, hop) = (Postgres::start("", &[]), Hop::start().on("RCPT TO:<gone", NO_SUCH_USER));
    let plan = Relay::to(&hop).top("postmaster = []").retry(&format!("repository = '{}'", server.url));
    let relay = holds_local_mail_until_somebody_reads_it(plan, &hop).await;

    relay.send("", &["gone@example.test"], MESSAGE).await;

    assert_has(&hop.mails(3).await[2].data, "gone@example.test");
    relay.says("status", "Mail is flowing.").await;
}

#[tokio::test]
async fn an_alias_sends_on_the_mail_that_was_held() {
    let hop = Hop::start();
    let relay =
        Relay::to(&hop).top("postmaster = []\naliases = 'aliases'").file("aliases", "root: ann\n").start().await;
    relay.submit(&["root"]).await;
    relay.says("status", "ann@relay.test is on this machine").await;

    fs::write(relay.path("aliases"), "root: ann\nann: ann@example.org, bob@example.org\n").unwrap();

    assert_eq!(hop.recipients_of(1).await, ["ann@example.org bob@example.org"]);
    relay.drained().await;
}

#[tokio::test]
async fn the_postmaster_gets_one_notice_for_mail_that_died_untold_which_then_is_no_problem() {
    let hop = Hop::start().on("RCPT TO:<gone", NO_SUCH_USER);
    let relay = Relay::to(&hop).top(POSTMASTER).start().await;

    for subject in ["RAID degraded", "Disk full"] {
        relay.send("", &["gone@example.test"], &MESSAGE.replace("Hello", subject)).await;
    }

    let notice = hop.mail().await;
    assert_eq!((notice.recipients(), notice.from.as_str()), (vec!["admins@example.org"], "<>"));
    ["RAID degraded", "Disk full", NO_SUCH_USER].iter().for_each(|part| assert_has(notice.body(), part));
    relay.says("status", "Mail is flowing.").await;
}

#[tokio::test]
async fn a_notice_that_fails_causes_no_other_and_the_mail_stays_untold() {
    let hop = Hop::start().on("RCPT", NO_SUCH_USER);
    let relay = Relay::to(&hop).top(POSTMASTER).start().await;

    relay.send("", &["gone@example.test"], MESSAGE).await;

    relay.shows("select recipient from dead_letters order by 1", &["admins@example.org", "gone@example.test"]).await;
    hop.falls_quiet().await;
    assert_has(relay.run("status").await.out, "no sender could be told");
    assert_eq!(hop.heard("RCPT").len(), 2);
}

#[tokio::test]
async fn a_reload_refuses_what_a_restart_would_fail_on() {
    let hop = Hop::start();
    let mut relay = Relay::to(&hop).start().await;
    let other_server = Hop::start();
    let taken = format!("[[listener]]\naddress = '{}'", other_server.address);

    for (plan, cause) in [
        (Relay::to(&hop).more(&taken), "cannot listen on"),
        (Relay::to(&hop).top("aliases = 'missing'"), "cannot read"),
    ] {
        relay.reload(plan).await;
        assert_has(relay.log().rsplit_once("reload failed").unwrap().1, cause);
        assert_has(relay.run("check --restart").await.failed(2), cause);
    }
    relay.reload(Relay::to(&hop).retry("repository = 'nowhere/respool.db'")).await;
    assert_has(relay.log(), "the repository needs to write");
}

#[tokio::test]
async fn check_warns_of_a_name_at_any_domain_and_of_a_listener_that_nobody_may_use() {
    let rule = "[[rule]]\nrecipient = 'postmaster@*'\nredirect = 'admins@example.org'";
    let relay = Relay::through("'hop.test'").listener("allow = []").more(rule).prepare();

    let ran = relay.run("check").await;

    let said = ran.out + &ran.err;
    assert_has(&said, "other people's domains");
    assert_has(&said, "nobody may use listener");
}

fn holding_local_mail(hop: &Hop, aliases: &str) -> Plan {
    Relay::to(hop).top("postmaster = []\naliases = 'aliases'").file("aliases", aliases)
}

#[tokio::test]
async fn failed_local_mail_names_no_program_reaches_no_fallback_and_is_looked_up_again_when_replayed() {
    let (hop, fallback) = (Hop::start(), Hop::start());
    let plan = holding_local_mail(&hop, "ticket@x.test |/opt/secret/run").processor("backup", &fallback);
    let relay = plan.outbound("retry.error_processor = 'backup'").start().await;
    relay.submit(&["root", "ticket@x.test"]).await;

    relay.run("queue fail --all").await.ok();
    assert_lacks(hop.mail().await.data, "secret");
    replace(&relay, "aliases", "root: ann@example.org\nticket@x.test |/opt/secret/run").await;
    relay.run("dead replay --all").await.ok();

    assert_eq!(hop.recipients_of(2).await[1], "ann@example.org");
    relay.shows("select recipient from stuck_mail where reason like '%the program%'", &["ticket@x.test"]).await;
    assert!(fallback.heard("").is_empty());
}

#[tokio::test]
async fn held_mail_stays_local_when_the_hostname_changes() {
    let hop = Hop::start();
    let mut relay = holding_local_mail(&hop, "").hostname("old.example.org").start().await;
    relay.submit(&["root"]).await;

    relay.reload(Relay::to(&hop).hostname("new.example.org").top(POSTMASTER)).await;

    assert_eq!(hop.recipients_of(1).await, ["admins@example.org"]);
}

#[tokio::test]
async fn a_new_alias_serves_its_addresses_at_once_unless_the_operator_holds_the_mail() {
    let hop = Hop::start();
    let relay = holding_local_mail(&hop, "").start().await;
    relay.submit(&["itself", "program", "stopped"]).await;
    relay.run("queue hold --recipient stopped@*").await.ok();

    replace(&relay, "aliases", "itself: itself, a@x.test\nprogram: |/bin/x, b@x.test\nstopped: c@x.test").await;

    relay
        .shows("select recipient from history where outcome = 'delivered' order by 1", &["a@x.test", "b@x.test"])
        .await;
    relay.shows("select recipient from stuck_mail where reason = 'held by the operator'", &["c@x.test"]).await;
    relay.shows("select count(*) from stuck_mail where reason like '%has no alias%'", &["0"]).await;
}

#[tokio::test]
async fn held_mail_gets_its_own_try_at_an_address_whose_copy_has_failed() {
    let hop = Hop::start().on("RCPT TO:<gone", NO_SUCH_USER);
    let relay = holding_local_mail(&hop, "").more("[[rule]]\nsender = 'ann@*'\ncopy = 'gone@x.test'").start().await;
    relay.submit(&["root"]).await;
    relay.shows("select count(*) from dead_letters", &["1"]).await;

    replace(&relay, "aliases", "root: gone@x.test").await;

    assert_eq!(hop.recipients_of(1).await, ["ann@example.test"]);
}
