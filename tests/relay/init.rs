//! `respool init`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

/// Writes `new.toml`. No name is looked up anywhere but on loopback.
async fn init(folder: &Relay, flags: &str, answers: &str) -> Ran {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_respool"));
    command.args(["init", "--config", "new.toml"]).args(flags.split_whitespace()).current_dir(folder.path(""));
    command.env("RESPOOL__DNS__NAMESERVERS", "127.0.0.1:1").env("SSL_CERT_FILE", folder.path("ca.pem"));
    Ran::of(&mut command, answers.as_bytes()).await
}

fn read(folder: &Relay, name: &str) -> String {
    fs::read_to_string(folder.path(name)).unwrap()
}

#[tokio::test]
async fn a_few_answers_give_a_config_that_relays_and_a_private_password() {
    let certificate = Certificate::new();
    let hop = Hop::start().offering(&["AUTH PLAIN"]).with_tls(&certificate, false);
    let folder = Relay::to(&hop).trusting(&certificate).file("password", "another's").prepare();
    let answers = format!("\u{feff}{}\r\nrelay\r\n s3\"cret \r\n admins@example.org \r\n", hop.address);

    let said = init(&folder, "--hostname web1.example.org", &answers).await;

    assert_lacks(format!("{said:?}") + &read(&folder, "new.toml"), "cret");
    assert_has(said.ok(), "respool serve --config new.toml");
    assert_eq!([read(&folder, "password"), read(&folder, "password.2")], ["another's", " s3\"cret \n"]);
    assert_eq!(fs::metadata(folder.path("password.2")).unwrap().permissions().mode() & 0o777, 0o600);
    let config = read(&folder, "new.toml").replace(":2525", ":0").replace("hostname = ", "# ") + "ca_file = 'ca.pem'\n";
    let plan = Relay::to(&hop).trusting(&certificate).file("password.2", &read(&folder, "password.2"));
    let relay = plan.whole(&config).start().await;
    relay.submit(&["root"]).await;
    let mail = hop.mail().await;
    assert_eq!((mail.recipients(), mail.login.as_deref()), (vec!["admins@example.org"], Some("PLAIN relay  s3\"cret")));
}

#[tokio::test]
async fn flags_answer_beforehand_and_a_failed_probe_leaves_the_config_to_be_mended() {
    let hop = Hop::down();
    let folder = Relay::to(&hop).trusting(&Certificate::new()).file("key", "s3cret\r\n").prepare();
    let flags = format!("--provider Gmail --gateway {} --username ann@example.org --password-file key", hop.address);

    let error = init(&folder, &flags, "").await.failed(1);

    assert_has(error, "the config is written, but mail would not leave");
    for line in ["provider = \"gmail\"", "\nrewrite_sender = \"ann@example.org\"", "postmaster = []"] {
        assert_has(read(&folder, "new.toml"), line);
    }
    assert_eq!(read(&folder, "password"), "s3cret\n");
}

#[tokio::test]
async fn nothing_is_overwritten_unasked_and_the_old_queue_and_ports_stay() {
    let hop = Hop::start();
    let old = "aliases = 'aliases'\nlistener.address = '127.0.0.1:25'\nretry.repository = 'queue.db'\n";
    let folder = Relay::to(&hop).file("new.toml", old).file("aliases", "").prepare();
    let flags = format!("--gateway {}", hop.address);

    for answer in ["", "\n", "no\n"] {
        assert_has(init(&folder, &flags, answer).await.failed(2), "nothing was written");
    }
    assert_eq!(read(&folder, "new.toml"), old);
    init(&folder, &flags, "Y\n").await.ok();

    assert_eq!(read(&folder, "new.toml.old"), old);
    ["/queue.db\"", "/aliases\"", "127.0.0.1:25\""].iter().for_each(|part| assert_has(read(&folder, "new.toml"), part));
}

#[tokio::test]
async fn a_bad_or_missing_answer_writes_nothing() {
    let folder = Relay::to(&Hop::down()).prepare();
    for (flags, answers, problem) in [
        ("", "", "say where mail goes"),
        ("", "not a host\n", "write a host and a port"),
        ("--provider gmial", "", "no preset"),
        ("--provider microsoft-graph", "", "OAuth2"),
        ("--provider ses", "", "region"),
        ("--gateway hop.test --username ann", "", "needs a password"),
        ("--gateway hop.test --postmaster root", "", "a whole address"),
        ("--gateway mx --username ann", "s3cret\n", "no gateway"),
    ] {
        assert_has(init(&folder, flags, answers).await.failed(2), problem);
        assert!(!folder.path("new.toml").exists() && !folder.path("password").exists());
    }
}
