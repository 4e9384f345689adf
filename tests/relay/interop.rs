//! Other people's clients, servers and checkers.

use crate::support::postfix::Postfix;
use crate::support::*;

#[tokio::test]
#[ignore = "needs Postfix and sqlite3"]
async fn postfix_hands_over_a_thousand_messages_while_the_hop_is_down() {
    let hop = Hop::down();
    let relay = Relay::to(&hop).more("[retry.failure_timer]\nmax = '1s'").start().await;
    let postfix = Postfix::start(relay.port, "");
    let ledger = Ledger::default();

    ledger.send_until_refused(postfix.port, 10, 1000).await;

    relay.shows("select count(distinct id) from queue", &["1000"]).await;
    let query =
        "select count(distinct id) from stuck_mail where reason like '%refused%' and next_attempt_at is not null";
    let stuck = run("sqlite3", &[relay.path("respool.db").to_str().unwrap(), query], b"").await.ok();
    assert!(stuck == "1000\n" || stuck == "999\n", "all but a probe in flight, not {stuck}");
    hop.come_up();
    relay.drained().await;
    let below_postfixs_received = |mail: Mail| {
        let (own, rest) = mail.data.split_once("\r\nReceived: from client.test").unwrap();
        Mail { data: format!("{own}\r\nFrom: {}", rest.split_once("\r\nFrom: ").unwrap().1), ..mail }
    };
    let arrived: Vec<Mail> = hop.mails(1000).await.into_iter().map(below_postfixs_received).collect();
    assert_eq!((arrived.len(), ledger.audit(&arrived, &[])), (1000, 0));
}

const SMTPLIB: &str = "import smtplib, ssl, sys
client = smtplib.SMTP('localhost', int(sys.argv[1]))
client.starttls(context=ssl.create_default_context(cafile=sys.argv[2]))
client.login('ann', 'sesame')
client.sendmail('ann@example.test', ['python@example.test'], sys.stdin.buffer.read())";

#[tokio::test]
#[ignore = "needs swaks, curl, msmtp, Python and Postfix"]
async fn real_clients_deliver_with_tls_and_a_login() {
    let (hop, certificate) = (Hop::start(), Certificate::new());
    let plan = Relay::to(&hop).certificate(&certificate).listener("tls = 'required'").user("ann", "sesame").await;
    let relay = plan.file("ca.pem", &certificate.authority).start().await;
    let (port, ca) = (relay.port, relay.path("ca.pem").display().to_string());

    for command in [
        format!(
            "swaks -s 127.0.0.1:{port} --tls -a LOGIN -au ann -ap sesame -f ann@example.test -t swaks@example.test -d -"
        ),
        format!(
            "curl -sS --noproxy * smtp://127.0.0.1:{port} --ssl-reqd --cacert {ca} -u ann:sesame \
             --mail-from ann@example.test --mail-rcpt curl@example.test -T -"
        ),
        format!(
            "msmtp --host=127.0.0.1 --port={port} --tls=on --tls-trust-file={ca} --auth=on --user=ann \
             --passwordeval=echo${{IFS}}sesame --from=ann@example.test msmtp@example.test"
        ),
    ] {
        let words: Vec<&str> = command.split(' ').collect();
        run(words[0], &words[1..], MESSAGE.as_bytes()).await.ok();
    }
    run("/usr/bin/python3", &["-c", SMTPLIB, &port.to_string(), &ca], MESSAGE.as_bytes()).await.ok();
    let login = "smtp_tls_security_level = encrypt\nsmtp_sasl_auth_enable = yes\nsmtp_sasl_security_options = noanonymous\n\
                 smtp_sasl_password_maps = static:ann:sesame";
    let postfix = Postfix::start(port, login);
    Client::greeted(postfix.port)
        .await
        .unwrap()
        .send("ann@example.test", &["postfix@example.test"], MESSAGE)
        .await
        .unwrap();

    let mails = hop.mails(5).await;
    for (mail, client) in mails.iter().zip(["swaks", "curl", "msmtp", "python", "postfix"]) {
        assert_eq!(mail.recipients(), [format!("{client}@example.test")]);
        assert_has(&mail.data, "(respool) with ESMTPSA");
        assert_has(&mail.data, "\r\n\r\nA body.\r\n");
    }
}

#[tokio::test]
#[ignore = "needs Postfix"]
async fn postfix_takes_our_mail_over_verified_tls() {
    let (hop, certificate, folder) = (Hop::start(), Certificate::new(), tempfile::TempDir::new().unwrap());
    let chain = folder.path().join("chain.pem");
    std::fs::write(&chain, [certificate.key.as_str(), &certificate.chain].concat()).unwrap();
    let tls = format!("smtpd_tls_security_level = encrypt\nsmtpd_tls_chain_files = {}", chain.display());
    let postfix = Postfix::start(hop.address.port(), &tls);
    let relay = Relay::through(&format!("'127.0.0.1:{}'", postfix.port)).trusting(&certificate).start().await;

    relay.submit(&["b@example.test"]).await;

    let mail = hop.mail().await;
    assert_has(&mail.data, "(Postfix) with ESMTPS ");
    assert!(mail.data.ends_with(MESSAGE));
}

const VERIFY: &str = "import dkim, sys
message = dkim.DKIM(sys.stdin.buffer.read())
records = dict(zip([b'rsa', b'ed25519'], sys.argv[1:]))
lookup = lambda name, timeout: records[name.split(b'.')[0]].encode()
print([message.verify(index, lookup) for index in (0, 1)])";

#[tokio::test]
#[ignore = "needs python3-dkim"]
async fn an_independent_verifier_accepts_our_signatures() {
    let hop = Hop::start().once("DOT", "451 4.3.0 again");
    let mut plan = Relay::to(&hop).delay_time("1ms").outbound("rewrite_sender = 'relay@signed.test'");
    plan = plan.more("[retry.preprocess]\nadd_headers = { X-Retry = '{retry}' }\nremove_headers = 'Date'");
    for kind in ["rsa", "ed25519"] {
        plan = plan
            .more(&format!("[[dkim]]\ndomain = 'signed.test'\nselector = '{kind}'\nkey = '{kind}.signed.test.pem'"));
    }
    let (mut relay, mut records) = (plan.prepare(), Vec::new());
    for kind in ["rsa", "ed25519"] {
        let record =
            relay.run(&format!("dkim keygen --domain signed.test --selector {kind} --algorithm {kind}")).await.ok();
        records.push(record.split('"').skip(1).step_by(2).collect::<String>());
    }
    relay.start().await;
    let bodies = [
        String::new(),
        ".\r\n..dots\r\ntrailing space \t\r\n\r\n \r\n\r\n".into(),
        format!("bare\nline ends, Grüße and a long line {}\r\n", "x".repeat(5000)),
        "several chunks \r\n\r\n".repeat(50_000),
    ];

    for body in &bodies {
        let header = "From: Ann <ann@example.test>\r\nSubject:  folded\r\n\t here \r\nTo: b@example.test\r\n\r\n";
        relay.send("ann@example.test", &["b@example.test"], &[header, body].concat()).await;
    }

    for mail in hop.mails(bodies.len()).await {
        let verdicts = run("/usr/bin/python3", &["-c", VERIFY, &records[0], &records[1]], mail.data.as_bytes()).await;
        assert_eq!(verdicts.ok(), "[True, True]\n", "{:.2000}", mail.data);
    }
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn prometheus_accepts_the_metrics_and_the_alert_rules() {
    let relay = Relay::to(&Hop::down()).certificate(&Certificate::new()).http().start().await;
    let metrics = web().get(relay.url("/metrics")).send().await.unwrap().text().await.unwrap();
    let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/etc/alerts.yml");

    run("promtool", &["check", "metrics"], metrics.as_bytes()).await.ok();
    run("promtool", &["check", "rules", rules], b"").await.ok();

    let text = std::fs::read_to_string(rules).unwrap();
    for name in text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("respool_")) {
        assert_has(&metrics, &format!("\n{name}"));
    }
}

#[tokio::test]
#[ignore = "needs systemd-analyze"]
async fn systemd_accepts_the_unit() {
    let unit =
        include_str!("../../etc/respool.service").replace("/usr/local/bin/respool", env!("CARGO_BIN_EXE_respool"));
    let folder = tempfile::TempDir::new().unwrap();
    let path = folder.path().join("respool.service");
    std::fs::write(&path, unit).unwrap();

    let verified = run("systemd-analyze", &["verify", path.to_str().unwrap()], b"").await;

    assert_lacks(&verified.err, "respool");
    verified.ok();
}

/// Reads messages apart by NULs, and prints how many verify as they are, and with a Subject added on top.
const VERIFY_MANY: &str = "import dkim, sys
lookup = lambda name, timeout: sys.argv[1].encode()
messages = sys.stdin.buffer.read().split(b'\\0')
for top in (b'', b'Subject: forged\\r\\n'):
    print(sum(dkim.verify(top + message, dnsfunc=lookup) for message in messages))";

#[tokio::test]
#[ignore = "needs python3-dkim"]
async fn signatures_verify_in_any_order_of_fields_and_cover_what_matters() {
    const NAMES: [&str; 9] =
        ["Sender", "List-Id", "Feedback-ID", "Subject", "To", "Cc", "Reply-To", "References", "X-A"];
    let hop = Hop::start();
    let mut relay = Relay::to(&hop).more("[[dkim]]\ndomain = 'example.test'\nselector = 's'\nkey = 's.pem'").prepare();
    let record = relay.run("dkim keygen --domain example.test --key s.pem").await.ok();
    relay.start().await;
    let (mut client, mut random) = (relay.client().await, fastrand::Rng::with_seed(1));
    for _ in 0..600 {
        let mut fields = NAMES.map(|name| format!("{name}: <{}@example.test>\r\n", "x".repeat(random.usize(1..60))));
        random.shuffle(&mut fields);
        // It has no From, and sometimes no empty line.
        let header = fields[random.usize(..NAMES.len())..].concat();
        let message = header + if random.bool() { "\r\n" } else { "" } + "disk 3 has failed";
        client.send_raw("b@example.test", message.as_bytes()).await;
    }
    let mails = hop.mails(600).await;
    for (mail, name) in mails.iter().flat_map(|mail| NAMES[..3].iter().map(move |name| (mail, name))) {
        assert!(mail.fields(name).is_empty() || mail.fields("DKIM-Signature")[0].contains(name), "{}", mail.data);
    }
    let all = mails.into_iter().map(|mail| mail.data).collect::<Vec<_>>().join("\0");
    let record: String = record.split('"').skip(1).step_by(2).collect();
    assert_eq!(run("/usr/bin/python3", &["-c", VERIFY_MANY, &record], all.as_bytes()).await.ok(), "600\n0\n");
}

#[tokio::test]
#[ignore = "needs Postfix"]
async fn an_international_recipient_gets_through_a_postfix_in_front() {
    let hop = Hop::start().offering(&["SMTPUTF8", "DSN", "8BITMIME"]);
    let relay = Relay::to(&hop).start().await;
    let postfix = Postfix::start(relay.port, "");
    let mut client = Client::greeted(postfix.port).await.unwrap();
    client.send("<ann@example.test> SMTPUTF8", &["jörg@example.test"], MESSAGE).await.unwrap();
    assert_eq!(hop.recipients_of(1).await, ["jörg@example.test"]);
}
