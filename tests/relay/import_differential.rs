//! Postfix, and respool on its imported config, send the same mail to the same hops.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::import_files::start;
use crate::support::postfix::Postfix;
use crate::support::*;

/// Sender, recipient and subject.
type Sample = [&'static str; 3];

/// Takes what has arrived: a line for each recipient, and for each refusal.
async fn outcome(port: u16, hops: &[Hop], samples: &[Sample], count: usize) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for [from, to, subject] in samples {
        let message = format!("From: a@example.org\r\nX-Mailer: test\r\nSubject: {subject}\r\n\r\ntext\r\n");
        if Client::greeted(port).await.unwrap().send(from, &[to], &message).await.is_err() {
            lines.insert(format!("refused {from} {to} {subject}"));
        }
    }
    let arrived =
        || hops.iter().map(|hop| hop.state().mails.iter().map(|mail| mail.to.len()).sum::<usize>()).sum::<usize>();
    until("the mail", || arrived() >= count).await;
    for (number, hop) in hops.iter().enumerate() {
        hop.falls_quiet().await;
        for mail in hop.state().mails.drain(..) {
            let (from, login, fields) = (&mail.from, &mail.login, [mail.fields("Subject"), mail.fields("X-Mailer")]);
            lines.extend(mail.recipients().iter().map(|to| format!("hop {number}: {from} {to} {login:?} {fields:?}")));
        }
    }
    lines
}

/// In the settings and maps, `HOP1` is a hop's `[host]:port`, and `MAPS` their folder.
async fn compare(settings: &str, maps: &[(&str, &str)], samples: &[Sample], count: usize) {
    let hops = [(); 3].map(|()| Hop::start().offering(&["AUTH PLAIN"]));
    let folder = tempfile::TempDir::new().unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let fill = |text: &str| {
        let text = text.replace("MAPS", folder.path().to_str().unwrap());
        hops.iter().zip(0..).fold(text, |text, (hop, number)| {
            text.replace(&format!("HOP{number}"), &format!("[127.0.0.1]:{}", hop.address.port()))
        })
    };
    maps.iter().for_each(|(name, text)| fs::write(folder.path().join(name), fill(text)).unwrap());
    let postfix = Postfix::start(hops[0].address.port(), &fill(settings));
    for (name, _) in maps.iter().filter(|(name, _)| !name.contains('.')) {
        let program = if *name == "aliases" { "postalias" } else { "postmap" };
        assert!(postfix.command(program).arg(folder.path().join(name)).status().unwrap().success());
    }
    let expected = outcome(postfix.port, &hops, samples, count).await;

    let config = respool(&["import", "postfix", postfix.path("conf").to_str().unwrap()], "").await.ok();
    let relay = start(&config.replace("REPLACE-ME", "s3cret")).await;

    assert_eq!(outcome(relay.port, &hops, samples, count).await, expected, "{config}");
}

#[tokio::test]
#[ignore = "needs Postfix"]
async fn a_server_with_aliases_and_generic() {
    let settings = "mydestination = $myhostname, localhost\nmailbox_size_limit = 0\nalias_maps = hash:MAPS/aliases\nsmtp_generic_maps = hash:MAPS/generic\n\
                    smtp_sasl_auth_enable = yes\nsmtp_sasl_security_options =\nsmtp_sasl_password_maps = hash:MAPS/logins";
    let maps = [
        ("aliases", "postmaster: root\nroot: ann@example.org,\n  bob@example.org\n"),
        ("generic", "www-data web@example.org\n@postfix.test server@example.org\nold@example.net new@example.net\n"),
        ("logins", "HOP0 relay:s3cret\n"),
    ];
    let samples = [
        ["root", "root", "1"],
        ["www-data@postfix.test", "Postmaster@localhost", "2"],
        ["a@example.org", "old@example.net", "3"],
        ["<>", "c@example.net", "4"],
    ];
    compare(settings, &maps, &samples, 6).await;
}

#[tokio::test]
#[ignore = "needs Postfix"]
async fn an_office_with_transports_and_virtual_domains() {
    let settings = "transport_maps = hash:MAPS/transport\nvirtual_alias_maps = hash:MAPS/virtual\nheader_checks = regexp:MAPS/checks.regexp";
    let maps = [
        (
            "transport",
            "example.org smtp:HOP1\n.example.org :HOP2\nboss@example.org smtp:HOP2\nfree.example.org :\ngone.test error:moved\nnull.test discard:\n",
        ),
        (
            "virtual",
            "list.test anything\nall@list.test team@list.test, x@example.net\nteam@list.test a@example.org boss@example.org\n@old.test y@lab.example.org\nkept@gone.test z@example.net\n",
        ),
        ("checks.regexp", "/^X-Mailer:/ IGNORE\n/^Subject:.*(viagra|casino)/ REJECT no\n/^Subject: junk$/ DISCARD\n"),
    ];
    let to = [
        "a@example.org",
        "boss@example.org",
        "a@lab.example.org",
        "a@free.example.org",
        "a@gone.test",
        "kept@gone.test",
        "a@null.test",
        "all@list.test",
        "nobody@list.test",
        "any@old.test",
    ];
    let samples = to.map(|to| ["s@example.net", to, to]);
    compare(
        settings,
        &maps,
        &[&samples[..], &[["s@example.net", "a@example.net", "A Casino"], ["s@example.net", "a@example.net", "junk"]]]
            .concat(),
        9,
    )
    .await;
}

#[tokio::test]
#[ignore = "needs Postfix"]
async fn tags_included_lists_and_a_renamed_domain() {
    let settings = "mydestination = $myhostname, localhost, office.test\nmailbox_size_limit = 0\nrecipient_delimiter = +\n\
                    alias_maps = hash:MAPS/aliases\nvirtual_alias_maps = hash:MAPS/virtual";
    let maps = [
        ("aliases", "root: ann@example.org\nstaff: :include:MAPS/staff.list\nsales: wrong@example.org\n"),
        ("staff.list", "# everyone\nbob@example.org, root\ncarol@old.test\n"),
        ("virtual", "@old.test @new.test\nboss@new.test boss@example.org\nsales right@example.org\n"),
    ];
    let to = ["root+cron@localhost", "staff@postfix.test", "root@office.test", "a@old.test", "boss@old.test", "sales"];
    compare(settings, &maps, &to.map(|to| ["s@example.net", to, to]), 8).await;
}

#[tokio::test]
#[ignore = "needs Postfix"]
async fn access_tables() {
    let settings = "recipient_delimiter = +\nsmtpd_sender_restrictions = check_sender_access hash:MAPS/senders\n\
                    smtpd_client_restrictions = check_client_access hash:MAPS/clients, reject\n\
                    smtpd_recipient_restrictions = check_recipient_access hash:MAPS/blocked,\n \
                    check_recipient_access hash:MAPS/allowed, reject";
    let maps = [
        ("clients", "127.0 OK\n"),
        ("senders", "bad.test REJECT\ngood@bad.test OK\nlab.bad.test DUNNO\nnoise@ DISCARD\n"),
        ("blocked", "left@example.org REJECT gone\nsecret.example.org 550 no\n"),
        ("allowed", "example.org OK\nfriend@example.net OK\nabuse@ OK\n"),
    ];
    let to = [
        "a@example.org",
        "a@lab.example.org",
        "friend@example.net",
        "friend+x@example.net",
        "abuse@else.test",
        "left@example.org",
        "left+x@example.org",
        "a@secret.example.org",
        "other@example.net",
    ];
    let from = ["good@bad.test", "good+x@bad.test", "a@lab.bad.test", "<>", "a@bad.test", "noise@a.test"];
    let samples = [&to.map(|to| ["s@example.net", to, to])[..], &from.map(|from| [from, "a@example.org", from])];
    compare(settings, &maps, &samples.concat(), 9).await;
}

#[tokio::test]
#[ignore = "needs Postfix"]
async fn applications_with_their_own_relays() {
    let settings = "sender_dependent_relayhost_maps = hash:MAPS/relays\ntransport_maps = hash:MAPS/transport\nalways_bcc = archive@example.net\n\
                    smtp_sender_dependent_authentication = yes\nsmtp_sasl_auth_enable = yes\nsmtp_sasl_security_options =\n\
                    smtp_sasl_password_maps = hash:MAPS/logins\nsmtp_connection_cache_destinations =";
    let maps = [
        ("relays", "@shop.test HOP1\nbilling@shop.test HOP2\n"),
        ("transport", "inside.test smtp:HOP2\n"),
        ("logins", "@shop.test shop:s3cret\nown@blog.test own:s3cret\nHOP0 usual:s3cret\n"),
    ];
    let samples = [
        ["a@shop.test", "x@example.net", "1"],
        ["billing@shop.test", "x@example.net", "2"],
        ["own@blog.test", "x@example.net", "3"],
        ["b@blog.test", "x@inside.test", "4"],
    ];
    compare(settings, &maps, &samples, 8).await;
}

#[tokio::test]
#[ignore = "needs Postfix"]
async fn the_manuals_recipe_empties_postfixs_queue() {
    let (hop, down) = (Hop::start(), Hop::down());
    let relay = Relay::to(&hop).start().await;
    let settings = format!(
        "transport_maps = inline:{{mapped.test=smtp:[127.0.0.1]:{}}}\nsmtpd_recipient_restrictions = check_recipient_access inline:{{held.test=HOLD}}",
        down.address.port()
    );
    let postfix = Postfix::start(down.address.port(), &settings);
    for to in ["a@plain.test", "a@mapped.test", "a@held.test"] {
        Client::greeted(postfix.port).await.unwrap().send("s@example.test", &[to], MESSAGE).await.unwrap();
    }
    until("two deferrals", || postfix.log().matches("status=deferred").count() == 2).await;
    let page = include_str!("../../docs/postfix.md");
    let recipe =
        page[page.find("postconf -e").unwrap()..].split("```").next().unwrap().replace("2525", &relay.port.to_string());

    let setting = format!("export PATH=/usr/sbin:$PATH MAIL_CONFIG={}", postfix.path("conf").display());
    run("bash", &["-ec", &format!("{setting}\n{recipe}")], b"").await.ok();

    let mut recipients = hop.recipients_of(3).await;
    recipients.sort();
    assert_eq!(recipients, ["a@held.test", "a@mapped.test", "a@plain.test"]);
}
