//! Living on a machine with other programs and other users.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn no_folder_but_the_repositorys_is_written() {
    let (hop, elsewhere) = (Hop::down(), tempfile::tempdir().unwrap());
    let setting = format!("SQLITE_TMPDIR={}", elsewhere.path().display());
    let mut relay = Relay::to(&hop).under(&["env", &setting]).http().start().await;
    relay.submit(&["b@example.test"]).await;
    relay.run("queue hold --all").await.ok();
    relay.shows("select state from spool_recipient", &["held"]).await;
    relay.stop().await;
    relay.multiply(3000);
    relay.start().await;
    let last_write = || fs::metadata(elsewhere.path()).unwrap().modified().unwrap();
    let before = last_write();

    let release = web().post(relay.url("/api/v1/queue/release")).json(&serde_json::json!({ "all": true }));
    assert_eq!(release.send().await.unwrap().status(), 200);
    relay.submit_many(20, "example.test").await;

    assert_eq!(last_write(), before);
}

#[tokio::test]
async fn the_relay_waits_for_a_write_lock_at_its_start_and_says_why() {
    let hop = Hop::start();
    let mut relay = Relay::to(&hop).start().await;
    relay.stop().await;
    let (shell, log) = (relay.database(), relay.path("log"));
    shell.execute_batch("begin immediate").unwrap();
    let commit = async {
        until("the reason", || fs::read_to_string(&log).unwrap().contains("such as a sqlite3 shell")).await;
        shell.execute_batch("commit").unwrap();
    };

    tokio::join!(relay.start(), commit);

    relay.submit(&["b@example.test"]).await;
    hop.mail().await;
}

#[tokio::test]
async fn a_link_beside_the_repository_is_not_followed() {
    for suffix in ["-shm", "-wal", "-lock", "-damage"] {
        let mut relay = Relay::to(&Hop::down()).file("precious", "text").start().await;
        relay.stop().await;
        relay
            .database()
            .execute_batch("pragma journal_mode = delete; pragma application_id = 0; pragma user_version = 0")
            .unwrap();
        let (target, link) = (relay.path("precious"), relay.path(&format!("respool.db{suffix}")));
        fs::set_permissions(&target, fs::Permissions::from_mode(0o644)).unwrap();
        let _ = fs::remove_file(&link);
        symlink(&target, link).unwrap();

        relay.run("status").await;

        let mode = fs::metadata(&target).unwrap().mode() & 0o777;
        assert_eq!((mode, &*fs::read_to_string(&target).unwrap()), (0o644, "text"), "{suffix}");
    }
}

#[tokio::test]
async fn a_gateway_that_is_stored_in_the_repository_hears_no_password() {
    let (real, forged) = (Hop::start().offering(&["AUTH PLAIN"]), Hop::start().offering(&["AUTH PLAIN"]));
    let relay = Relay::to(&real).outbound("tls = 'none'\nusername = 'me'\npassword = 's3cret'").start().await;
    let as_flag =
        format!("'$.overrides.gateway', json('[{{\"host\": \"127.0.0.1\", \"port\": {}}}]')", forged.address.port());
    let as_variable =
        format!("'$.overrides.gateway', json('[]'), '$.environment.RESPOOL_GATEWAY', '{}'", forged.address);
    for change in [as_flag, as_variable] {
        let forge = format!("update spool_setting set value = json_set(value, {change}) where name = 'served'");
        relay.database().execute_batch(&forge).unwrap();
        assert_has(relay.run("check").await.ok(), &forged.address.to_string());

        relay.run("probe").await.ok();
    }

    assert_eq!((real.heard("AUTH").len(), forged.heard("CONNECT").len()), (2, 0));
}

#[tokio::test]
async fn requests_that_are_never_finished_keep_nobody_out() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    let unfinished_body = "POST /api/v1/queue/hold HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{";
    let mut waiting = Vec::new();
    for start in [unfinished_body, "GET /healthz HTTP/1.1\r\n"] {
        for _ in 0..150 {
            let mut stream = TcpStream::connect(("127.0.0.1", relay.logged_port("serving HTTP"))).await.unwrap();
            stream.write_all(start.as_bytes()).await.unwrap();
            waiting.push(stream);
        }

        assert_eq!(web().get(relay.url("/healthz")).send().await.unwrap().status(), 200);
    }
}

#[tokio::test]
#[ignore = "needs root, setpriv and curl"]
async fn without_a_token_another_local_user_gets_only_health_and_metrics() {
    let relay = Relay::to(&Hop::down()).http().start().await;
    let status_for = async |user: &str, path: &str| {
        let curl = ["curl", "--noproxy", "*", "-s", "-o", "/dev/null", "-w", "%{http_code}", &relay.url(path)];
        run("setpriv", &[&["--reuid", user][..], &curl].concat(), b"").await.ok()
    };
    for (path, status) in
        [("/healthz", "200"), ("/metrics", "200"), ("/api/v1/queue", "403"), ("/api/v1/status", "403")]
    {
        assert_eq!([status_for("65534", path).await, status_for("0", path).await], [status, "200"], "{path}");
    }
}
