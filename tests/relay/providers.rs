//! The presets, against simulations of what each provider says, and rates.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn each_providers_replies_about_the_account_pause_it_and_bounce_nothing() {
    for (provider, step, reply, fault) in [
        ("microsoft365", "DOT", "432 4.3.2 STOREDRV.ClientSubmit; sender thread limit exceeded", "busy"),
        ("microsoft365", "DOT", "554 5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException", "quota"),
        ("microsoft365", "DOT", "554 5.2.2 mailbox full", "quota"),
        ("microsoft365", "MAIL", "550 5.7.30 Basic authentication is not supported for Client Submission", "setup"),
        ("microsoft365", "DOT", "550 5.1.8 Access denied, bad outbound sender AS(42004)", "setup"),
        ("google-relay", "MAIL", "550 5.7.0 Mail relay denied [192.0.2.1]", "setup"),
        ("ses", "DOT", "554 Access denied: User is not authorized to perform ses:SendRawEmail", "setup"),
        ("gmail", "DATA", "550 5.4.5 Daily user sending limit exceeded", "quota"),
        ("google-relay", "MAIL", "550 5.7.1 Daily SMTP relay limit exceeded for user", "quota"),
        ("ses", "DOT", "454 Throttling failure: Maximum sending rate exceeded", "busy"),
        ("ses", "DOT", "454 Throttling failure: Daily message quota exceeded", "quota"),
        ("sendgrid", "AUTH", "451 Authentication failed: Maximum credits exceeded", "quota"),
        ("sendgrid", "MAIL", "550 Unauthenticated senders not allowed", "setup"),
    ] {
        let hop = Hop::start().offering(&["AUTH LOGIN"]).on(step, reply);
        let settings = format!("provider = '{provider}'\ntls = 'none'\nusername = 'me'\npassword = 'x'");
        let relay = Relay::to(&hop).outbound(&settings).start().await;

        relay.submit(&["b@example.test"]).await;

        relay.shows("select fault, queued, last_error from destinations", &[&format!("{fault}|1|{reply}")]).await;
    }
}

#[tokio::test]
async fn a_preset_splits_large_messages_and_still_rejects_what_is_about_the_mail() {
    let hop = Hop::start().once("DOT", "554 5.2.252 SendAsDenied");
    let relay = Relay::to(&hop).outbound("provider = 'ses'").more("[processor.error]\nbounce = false").start().await;
    let recipients: Vec<String> = (0..120).map(|number| format!("n{number}@example.test")).collect();

    relay.send("a@example.test", &recipients.iter().map(String::as_str).collect::<Vec<_>>(), MESSAGE).await;

    relay.drained().await;
    let mut sizes: Vec<usize> = hop.mails(2).await.iter().map(|mail| mail.to.len()).collect();
    sizes.sort();
    assert_eq!((sizes, relay.sql("select count(*) from dead_letters")), (vec![20, 50], vec!["50".into()]));
}

#[tokio::test]
async fn each_sample_config_delivers_once_it_is_pointed_at_a_simulation() {
    for (name, gateway, mechanism) in [
        ("microsoft365", "smtp.office365.com:587", "XOAUTH2"),
        ("gmail", "smtp.gmail.com:587", "LOGIN"),
        ("google-relay", "smtp-relay.gmail.com:587", "LOGIN"),
        ("ses", "email-smtp.eu-west-1.amazonaws.com:587", "LOGIN"),
        ("sendgrid", "smtp.sendgrid.net:587", "LOGIN apikey"),
    ] {
        let (certificate, tokens) = (Certificate::new(), TokenServer::start().await);
        let hop = Hop::start().offering(&["AUTH LOGIN XOAUTH2"]).with_tls(&certificate, false);
        let sample = std::fs::read_to_string(format!("{}/etc/{name}.toml", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let settings = sample.split_once("[processor.outbound]").unwrap().1;
        let settings = settings.replace("\nclient_id", &format!("\ntoken_url = '{}'\nclient_id", tokens.url));
        let plan = Relay::to(&hop).trusting(&certificate).outbound(&settings).file("sample.toml", &sample);
        let relay = plan.file("password", "secret\n").file("client-secret", "secret\n").start().await;

        let checked = respool(&["check", "-c", relay.path("sample.toml").to_str().unwrap()], "").await.ok();
        relay.submit(&["b@example.test"]).await;

        assert_has(checked, &format!("{gateway}, TLS required"));
        assert_has(hop.mail().await.login.unwrap(), mechanism);
    }
}

#[tokio::test]
async fn a_rate_holds_in_every_window_and_costs_no_attempt() {
    let hop = Hop::start();
    let relay = Relay::to(&hop).outbound("rate = '4/second'").start().await;

    relay.submit_many(10, "example.test").await;

    relay.drained().await;
    assert!(hop.heard("DOT").windows(5).all(|five| five[4] - five[0] >= Duration::from_secs(1)));
    assert_eq!(relay.sql("select outcome, count(*) from attempts group by 1"), ["delivered|10"]);
}

#[tokio::test]
async fn a_days_count_of_recipients_survives_a_restart_and_explains_the_wait() {
    let hop = Hop::start();
    let mut relay = Relay::to(&hop).outbound("rate = '3 recipients/day'").start().await;
    relay.submit(&["a@example.test", "b@example.test"]).await;
    relay.drained().await;

    relay.kill();
    relay.start().await;
    relay.submit(&["c@example.test", "d@example.test"]).await;

    let query = "select recipient, attempts, reason, next_attempt_at > datetime('now', '+23 hours') from stuck_mail";
    relay.shows(query, &["d@example.test|0|waiting for the rate limit of 3 recipients per day|1"]).await;
    assert_eq!(hop.recipients_of(2).await, ["a@example.test b@example.test", "c@example.test"]);
}

#[tokio::test]
async fn recipients_that_the_hop_never_considered_use_up_no_rate() {
    let hop = Hop::start()
        .once("MAIL", "451 4.3.0 later")
        .script(|event, mail| (event.starts_with("RCPT") && mail.to.len() == 1).then(|| "452 4.5.3 too many".into()));
    let relay = Relay::to(&hop).delay_time("1ms").outbound("rate = '3 recipients/day'").start().await;

    relay.submit(&["a@example.test", "b@example.test", "c@example.test"]).await;

    assert_eq!(hop.recipients_of(3).await, ["a@example.test", "b@example.test", "c@example.test"]);
}

#[tokio::test]
async fn an_address_in_a_reply_is_not_taken_for_the_providers_words() {
    let hop = Hop::start().on("RCPT", "550 5.1.1 <daily-report@example.test>: User unknown");
    let relay = Relay::to(&hop).outbound("provider = 'google-relay'\ntls = 'none'").start().await;

    relay.submit(&["daily-report@example.test"]).await;

    relay.shows("select distinct cause from dead_letters", &["rejected"]).await;
}

/// The tags `d` and `a` of each signature, and whether it covers the Date.
fn signatures(mail: &Mail) -> Vec<(String, bool)> {
    let tag =
        |field: &str, name: &str| field.split(';').find_map(|tag| tag.trim().strip_prefix(name)).unwrap().to_owned();
    mail.fields("DKIM-Signature")
        .iter()
        .map(|field| {
            (
                format!("{} {}", tag(field, "d="), tag(field, "a=")),
                field.contains("Date") || field.contains("Message-ID"),
            )
        })
        .collect()
}

async fn with_keys(plan: Plan) -> Relay {
    let keys = "[[dkim]]\ndomain = 'example.test'\nselector = 'e'\nkey = 'e.pem'\nsubdomains = true\n[[dkim]]\ndomain = 'example.test'\nselector = 'r'\nkey = 'r.pem'";
    let mut relay = plan.more(keys).file("r.pem", &Certificate::rsa(1).key).prepare();
    relay.run("dkim keygen --domain example.test --algorithm ed25519 --key e.pem").await.ok();
    relay.start().await;
    relay
}

#[tokio::test]
async fn only_a_key_that_says_so_signs_for_subdomains() {
    let hop = Hop::start();
    let relay = with_keys(Relay::to(&hop)).await;

    relay.send("a@x.y.example.test", &["b@a.test"], "Subject: x\r\n").await;
    assert_eq!(signatures(&hop.mail().await), [("example.test ed25519-sha256".into(), true)]);

    relay.send("a@badexample.test", &["b@a.test"], "Subject: x\r\n").await;
    assert_eq!(signatures(&hop.mails(2).await[1]), []);
}

#[tokio::test]
async fn ses_gets_one_signature_that_it_does_not_break_and_reports_with_a_sender() {
    let hop = Hop::start()
        .on("MAIL FROM:<>", "501 Invalid MAIL FROM address provided")
        .on("RCPT TO:<gone", "550 5.1.1 no such user");
    let relay = with_keys(Relay::to(&hop).outbound("provider = 'ses'")).await;

    relay.submit(&["b@a.test"]).await;
    assert_eq!(signatures(&hop.mail().await), [("example.test rsa-sha256".into(), false)]);

    relay.submit(&["gone@a.test"]).await;
    assert_eq!(hop.mails(2).await[1].from, "<MAILER-DAEMON@relay.test>");

    relay.send("gone@example.test", &["gone@a.test"], MESSAGE).await;
    relay.shows("select count(*) from dead_letters", &["3"]).await;
    relay.drained().await;
}
