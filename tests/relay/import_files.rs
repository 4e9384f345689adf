//! An imported config names Postfix's alias, access and network files, and does with mail what Postfix did.

use std::fs;

use crate::support::*;

const SETTINGS: &str = "myhostname = relay.test\nmydestination =\nalias_maps =\nmynetworks = 127.0.0.0/8\n\
                        inet_interfaces = 127.0.0.1\ninet_protocols = ipv4";
const LOCAL: &str = "mydestination = $myhostname, localhost, office.test\nalias_maps = hash:/etc/postfix/aliases";

/// A relay that runs on an imported config, with a hop as its `relayhost`.
pub struct Imported {
    pub config: String,
    /// Its folder has Postfix's files.
    postfix: Relay,
    relay: Relay,
    hop: Hop,
}

/// Starts a relay on an imported config, but on a free port and with a nameserver on loopback.
pub async fn start(config: &str) -> Relay {
    let config = config.replace("[limits]\n", "[limits]\nmin_free_space = 0\n")
        + "\n[dns]\nnameservers = '127.0.0.1:1'\n[sendmail]\ndirectory = 'drop'\n";
    let elsewhere = ["env", "RESPOOL_LISTEN=127.0.0.1:0", "RESPOOL_REPOSITORY=respool.db"];
    Relay::through("[]").file("respool.toml", &config).under(&elsewhere).start().await
}

impl Imported {
    /// `files` are those beside main.cf.
    pub async fn from(settings: &str, files: &[(&str, &str)]) -> Self {
        let hop = Hop::start();
        let main = format!("{SETTINGS}\nrelayhost = [127.0.0.1]:{}\n{settings}\n", hop.address.port());
        let postfix = Relay::through("[]").file("main.cf", &main).prepare();
        files.iter().for_each(|(name, text)| fs::write(postfix.path(name), text).unwrap());
        let config = postfix.run("import postfix .").await.ok();
        // Shown if the test fails.
        println!("{config}");
        Self { relay: start(&config).await, config, postfix, hop }
    }

    pub async fn explain(&self, arguments: &str) -> String {
        self.relay.run(&format!("explain {arguments}")).await.ok()
    }

    /// Who is sent the mail for `recipient`, in order of name. Held mail is not sent.
    pub async fn sent_to(&self, recipient: &str) -> Vec<String> {
        let told = self.explain(&format!("--sender s@b.test --client 127.0.0.1 --recipient {recipient}")).await;
        let sent = told.split("\nTo ").skip(1).filter(|part| !part.contains("\n  held"));
        let mut addresses: Vec<String> = sent.map(|part| part.lines().next().unwrap().to_owned()).collect();
        addresses.sort();
        addresses
    }

    pub async fn refuses(&self, sender: &str, recipient: &str) -> bool {
        self.relay.client().await.send(sender, &[recipient], MESSAGE).await.is_err()
    }

    async fn assert_sent(&self, cases: &[(&str, &[&str])]) {
        for (recipient, targets) in cases {
            assert_eq!(self.sent_to(recipient).await, *targets, "{recipient}");
        }
    }

    /// Rewrites one of Postfix's files, and waits until the relay's answer to this mail has changed.
    async fn change(&self, name: &str, text: &str, sender: &str, recipient: &str) {
        let was_refused = self.refuses(sender, recipient).await;
        fs::write(self.postfix.path(name), text).unwrap();
        let started = std::time::Instant::now();
        while self.refuses(sender, recipient).await == was_refused {
            assert!(started.elapsed() < PATIENCE, "the change to {name} had no effect");
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }
}

#[tokio::test]
async fn the_config_names_the_alias_files_and_none_of_their_lines() {
    let files = [
        ("aliases", "root: ann@out.test\nstaff: :include:staff\nsales: wrong@out.test\n"),
        ("staff", "bob@out.test\nroot\n"),
        ("virtual", "sales right@out.test\n@old.test @new.test\n"),
    ];
    let settings = format!("{LOCAL}\nvirtual_alias_maps = hash:/etc/postfix/virtual\nrecipient_delimiter = -");
    let imported = Imported::from(&settings, &files).await;

    assert_lacks(&imported.config, "out.test");
    let cases: [(&str, &[&str]); 5] = [
        ("root-cron", &["ann@out.test"]),
        ("root@office.test", &["ann@out.test"]),
        ("staff@relay.test", &["ann@out.test", "bob@out.test"]),
        ("sales@relay.test", &["right@out.test"]),
        ("carol@old.test", &["carol@new.test"]),
    ];
    imported.assert_sent(&cases).await;
    fs::write(imported.postfix.path("aliases"), "new: new@out.test\n").unwrap();
    imported.assert_sent(&[("new@relay.test", &["new@out.test"]), ("new@office.test", &["new@out.test"])]).await;
}

#[tokio::test]
async fn local_mail_with_no_alias_is_never_offered_to_the_gateway() {
    let files = [
        ("aliases", "root: ann@out.test\nboxes: bob, carol@relay.test, dave@office.test\npager: |/bin/page\n"),
        ("virtual", "sales@office.test sales@out.test\nlist.test anything\nall@list.test all@out.test\n"),
    ];
    let settings = format!("{LOCAL}\nvirtual_alias_maps = hash:/etc/postfix/virtual, inline:{{box@a.test=bob}}");
    let imported = Imported::from(&settings, &files).await;
    assert_has(&imported.config, "recipient_delimiter = \"\"");

    let held = "bob bob@localhost bob@relay.test bob@office.test boxes boxes@office.test pager root+tag@relay.test \
                box@a.test";
    imported.relay.client().await.send("a@x.test", &["nobody@list.test"], MESSAGE).await.unwrap_err();
    for recipient in held.split(' ') {
        imported.assert_sent(&[(recipient, &[])]).await;
        imported.relay.submit(&[recipient]).await;
    }
    for recipient in ["root", "root@office.test", "sales@office.test", "all@list.test"] {
        imported.relay.submit(&[recipient]).await;
    }

    imported.hop.mails(4).await;
    imported.hop.falls_quiet().await;
    let mut recipients = imported.hop.recipients_of(4).await;
    recipients.sort();
    assert_eq!(recipients, ["all@out.test", "ann@out.test", "ann@out.test", "sales@out.test"]);
}

#[tokio::test]
async fn aliases_that_postfix_did_not_use_or_respool_cannot_read_are_not_named() {
    let unused = Imported::from("alias_maps = hash:/etc/postfix/aliases", &[("aliases", "root: ann@out.test\n")]).await;
    unused.assert_sent(&[("root", &["root@relay.test"])]).await;

    let broken = Imported::from(LOCAL, &[("aliases", "root: ann@out.test\nstaff: :include:missing\n")]).await;
    assert_has(&broken.config, "and import again");
    broken.assert_sent(&[("root", &[]), ("staff@relay.test", &[]), ("root@office.test", &[])]).await;
}

#[tokio::test]
async fn tables_that_are_no_files_become_rules_beside_the_files() {
    let settings = "myorigin = origin.test\nsmtp_generic_maps = inline:{@in.test=@out.test}\n\
                    virtual_alias_maps = hash:/etc/postfix/virtual,\n \
                    inline:{ {a@a.test = b@a.test, list@a.test}, b@a.test=b@out.test, @old.test=@new.test, c@a.test=box@a.test }";
    let virtuals =
        "list@a.test c@out.test\nkept@old.test kept@out.test\nroot admin\nx@in.test x@else.test\nbox@a.test bob\n";
    let imported = Imported::from(settings, &[("virtual", virtuals)]).await;

    let cases: [(&str, &[&str]); 7] = [
        ("c@a.test", &[]),
        ("a@a.test", &["b@out.test", "c@out.test"]),
        ("ann@old.test", &["ann@new.test"]),
        ("kept@old.test", &["kept@out.test"]),
        ("root@origin.test", &["admin@origin.test"]),
        ("ann@in.test", &["ann@out.test"]),
        ("x@in.test", &["x@else.test"]),
    ];
    imported.assert_sent(&cases).await;
}

#[tokio::test]
async fn a_file_of_networks_is_named_only_if_it_reads_the_same() {
    let imported = Imported::from("mynetworks = /etc/postfix/networks", &[("networks", "127.0.0.1\n[::1]\n")]).await;
    assert!(!imported.refuses("a@b.test", "c@d.test").await);
    imported.change("networks", "10.0.0.0/8\n", "a@b.test", "c@d.test").await;

    for (settings, list) in [
        ("mynetworks = !127.0.0.1 /etc/postfix/networks", "127.0.0.0/8\n"),
        ("mynetworks = /etc/postfix/networks", "!127.0.0.1\n127.0.0.0/8\n"),
        ("mynetworks = /etc/postfix/networks", "127.0.0.5/8\n"),
    ] {
        let imported = Imported::from(settings, &[("networks", list)]).await;
        assert_lacks(&imported.config, "allow_file");
        assert!(imported.refuses("a@b.test", "c@d.test").await);
    }
}

#[tokio::test]
async fn access_tables_with_one_action_are_named() {
    let settings = "smtpd_client_restrictions = check_client_access cidr:/etc/postfix/clients\n\
                    smtpd_sender_restrictions = check_sender_access hash:/etc/postfix/senders\n\
                    smtpd_recipient_restrictions = check_recipient_access hash:/etc/postfix/allowed, reject";
    let files = [
        ("clients", "10.0.0.0/8 REJECT\n"),
        ("senders", "bad.test REJECT go away\nspam@ 550 no\n"),
        ("allowed", "good.test OK\n"),
    ];
    let imported = Imported::from(settings, &files).await;

    assert!(!imported.refuses("a@b.test", "c@lab.good.test").await);
    for (sender, recipient) in [("a@bad.test", "c@good.test"), ("spam@b.test", "c@good.test"), ("a@b.test", "c@d.test")]
    {
        assert!(imported.refuses(sender, recipient).await, "{sender} to {recipient}");
    }
    // Mail from `sendmail` has no client.
    assert_has(imported.explain("--sender a@bad.test --recipient c@d.test").await, "No rule matches");
    imported.change("allowed", "d.test OK\n", "a@b.test", "c@d.test").await;
    imported.change("senders", "other.test REJECT\n", "a@bad.test", "c@d.test").await;
    imported.change("clients", "127.0.0.0/8 REJECT\n", "a@b.test", "c@d.test").await;
}

#[tokio::test]
async fn other_access_tables_are_written_out() {
    let mixed = "a.test REJECT\nok@a.test OK\nlab.a.test OK\nno@lab.a.test REJECT\n";
    for (table, text, passed, refused) in [
        ("hash:/etc/postfix/t", mixed, "ok@a.test ok+x@a.test b@lab.a.test b@b.test", "b@a.test no+x@lab.a.test"),
        ("hash:/etc/postfix/t, reject", mixed, "ok@a.test b@lab.a.test", "b@b.test no@lab.a.test"),
        ("inline:{a.test=OK}, reject", "", "b@a.test", "b@b.test"),
        ("regexp:/etc/postfix/t", "/^ok@/ OK\n/@a\\.test$/ REJECT\n", "ok@a.test b@b.test", "b@a.test"),
        // Postfix matches nothing by these keys, and a list file would.
        ("hash:/etc/postfix/t, reject", "a.test OK\n*@b.test OK\n.c.test OK\n", "b@a.test", "b@b.test b@x.c.test"),
        ("hash:/etc/postfix/t, reject\nparent_domain_matches_subdomains =", "a.test OK\n", "b@a.test", "b@x.a.test"),
    ] {
        let settings =
            format!("recipient_delimiter = +\nsmtpd_recipient_restrictions = check_recipient_access {table}");
        let imported = Imported::from(&settings, &[("t", text)]).await;

        assert_lacks(&imported.config, "recipient_file");
        for recipient in passed.split(' ') {
            assert!(!imported.refuses("s@s.test", recipient).await, "{recipient}");
        }
        for recipient in refused.split(' ') {
            assert!(imported.refuses("s@s.test", recipient).await, "{recipient}");
        }
    }
}

#[tokio::test]
async fn an_access_table_that_rules_cannot_express_lets_nobody_relay() {
    for restrictions in [
        "check_recipient_access inline:{a.test=my_class}",
        "check_recipient_access mysql:/etc/postfix/db.cf",
        "check_client_access inline:{laptop.a.test=REJECT}",
        "check_recipient_access inline:{a.test=OK, b@a.test=DUNNO}, reject",
        "check_sender_access inline:{a.test=OK}, check_recipient_access inline:{b.test=OK}, reject",
    ] {
        let imported = Imported::from(&format!("smtpd_recipient_restrictions = {restrictions}"), &[]).await;

        assert_has(&imported.config, "Nobody may relay");
        assert!(imported.refuses("s@a.test", "b@a.test").await);
    }
}

#[tokio::test]
async fn an_access_table_discards_no_mail_that_postfix_sent() {
    let settings = "virtual_alias_maps = hash:/etc/postfix/virtual\n\
                    smtpd_recipient_restrictions = check_recipient_access inline:{b.test=DISCARD}";
    let imported = Imported::from(settings, &[("virtual", "list@a.test ann@b.test\n")]).await;

    assert_has(imported.explain("--sender s@s.test --client 127.0.0.1 --recipient list@a.test").await, "held by rule");
}

#[tokio::test]
async fn no_reply_to_shows_an_address_that_generic_hides() {
    let generic = "root@localhost admin@out.test\nann@inside.test a.smith@out.test\n@lab.test @out.test\n";
    let imported = Imported::from("smtp_generic_maps = hash:/etc/postfix/generic", &[("generic", generic)]).await;

    for (sender, header, shown, reply_to) in [
        ("root", "From: root", "admin@out.test", ""),
        ("root@localhost", "From: root@relay.test\r\nReply-To: root@relay.test", "admin@out.test", ""),
        ("root", "From: root\r\nReply-To: root", "admin@out.test", ""),
        ("root", "From: bob@customer.test", "admin@out.test", "<bob@customer.test>"),
        ("root", "From: ann@inside.test", "admin@out.test", "a.smith@out.test"),
        ("ann@inside.test", "From: Ann <ann@inside.test>", "a.smith@out.test", "a.smith@out.test"),
        ("ann@inside.test", "From: ann@inside.test\r\nReply-To: <x@lab.test>", "a.smith@out.test", "a.smith@out.test"),
        ("ann@inside.test", "From: ann@inside.test\r\nReply-To: b@else.test", "a.smith@out.test", "b@else.test"),
        ("bob@lab.test", "From: bob@lab.test", "bob@out.test", "bob@out.test"),
    ] {
        imported.relay.send(sender, &["c@d.test"], &format!("{header}\r\nSubject: a\r\n\r\ntext\r\n")).await;

        let mail = imported.hop.mail().await;
        imported.hop.state().mails.clear();
        assert_has(&mail.from, shown);
        assert_has(mail.fields("From").concat(), shown);
        assert_eq!(mail.fields("Reply-To").concat(), reply_to, "{header}");
    }
}
