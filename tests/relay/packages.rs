//! The Debian packages in a fresh root, and the binary in a root as bare as an image's.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::support::*;

const BINARY: &str = env!("CARGO_BIN_EXE_respool");
const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

/// Building a root takes longer than `run` waits.
async fn shell(script: String) -> String {
    let output =
        tokio::process::Command::new("bash").args(["-ec", &script]).stdin(Stdio::null()).output().await.unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{script}\n{text}");
    text
}

struct Running(Child);

impl Running {
    fn start(root: &Path, user: &str, words: &[&str]) -> Self {
        Self(
            Command::new("chroot")
                .arg(format!("--userspec={user}"))
                .arg(root)
                .args(words)
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
#[ignore = "needs debootstrap, dpkg-dev and root"]
async fn the_packages_install_serve_cron_mailx_and_php_upgrade_and_purge() {
    let (hop, folder) = (Hop::start(), tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let (root, path) = (folder.path().join("root"), folder.path().join("root").display().to_string());
    let inside = async |script: &str| {
        shell(format!("chroot {path} /bin/bash -e <<'END'\nexport DEBIAN_FRONTEND=noninteractive\nunset RESPOOL_CONFIG\n{script}\nEND")).await
    };
    shell(format!(
        ". /etc/os-release; debootstrap --variant=minbase $VERSION_CODENAME {path}
         printf '#!/bin/sh\\nexit 101\\n' > {path}/usr/sbin/policy-rc.d; chmod +x {path}/usr/sbin/policy-rc.d
         for n in 1 2; do BINARY={BINARY} REVISION=$n OUTPUT={path}/$n {SOURCE}/packaging/build-debs; done"
    ))
    .await;
    inside("useradd -m ann; apt-get update; apt-get install -y --no-install-recommends /1/*.deb cron bsd-mailx php-cli < /dev/null").await;
    let settings = format!(
        "s/^# gateway = .*/gateway = \"{}\"/; s/^# hostname/hostname/; s/:2525/:0/; $ a [dns]\\nnameservers = \"127.0.0.1:1\"",
        hop.address
    );
    inside(&format!(
        "sed -i '{settings}' /etc/respool/respool.toml; echo '* * * * * ann echo from cron' > /etc/cron.d/test"
    ))
    .await;
    let serve = || Running::start(&root, "respool:respool", &["respool", "serve"]);

    let (relay, cron) = (serve(), Running::start(&root, "root", &["cron", "-f"]));
    inside("su ann -c 'umask 077; ! cat /etc/respool/respool.toml && ! ls /var/spool/respool && echo from mailx | mail -s x a@example.test'").await;
    inside("su www-data -s /bin/sh -c \"php -r 'exit(!mail(\\\"b@example.test\\\", \\\"x\\\", \\\"from php\\\"));'\"")
        .await;
    hop.mails(2).await;
    // Cron starts its jobs on the minute.
    let _ = tokio::time::timeout(PATIENCE / 2, hop.mails(3)).await;
    let sent: Vec<String> =
        hop.mails(3).await.iter().map(|mail| format!("{} {}", mail.from, mail.body().trim())).collect();
    for line in [
        "<ann@relay.example.org> from mailx",
        "<www-data@relay.example.org> from php",
        "<ann@relay.example.org> from cron",
    ] {
        assert!(sent.contains(&line.into()), "{sent:?}");
    }

    drop(cron);
    inside("respool destination pause outbound; echo kept | su ann -c '/usr/sbin/sendmail c@example.test'").await;
    inside("until mailq | grep -q c@example.test; do sleep 0.1; done").await;
    drop(relay);
    inside("dpkg -i /2/respool.deb /2/respool-sendmail.deb; test -e /usr/share/man/man1/respool-serve.1.gz").await;
    assert_has(inside("respool check; mailq").await, &hop.address.to_string());
    inside("dpkg -r bsd-mailx respool-sendmail respool; dpkg -i /2/respool.deb; respool destination resume outbound")
        .await;
    let relay = serve();
    until("the kept mail", || hop.state().mails.iter().any(|mail| mail.body() == "kept\r\n")).await;
    drop(relay);
    assert_eq!(inside("dpkg -P respool > /dev/null; find /etc /usr /var/lib /var/spool -name '*respool*'").await, "");
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_binary_relays_in_a_root_with_only_its_libraries() {
    let (hop, root, port) =
        (Hop::start(), tempfile::TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), free_port());
    let path = root.path().display();
    shell(format!(
        "cp -L --parents $(ldd {BINARY} | grep -o '/[^ ]*') {path}; install -D {BINARY} {path}/usr/local/bin/respool
         chmod 755 {path}; install -d -o 65532 -g 65532 {path}/data {path}/secrets; echo s3cret > {path}/secrets/password"
    ))
    .await;
    let read = |name: &str| fs::read_to_string(Path::new(SOURCE).join(name)).unwrap();
    let (dockerfile, example) = (read("Dockerfile"), read("etc/kubernetes.yml"));
    let of_image = dockerfile
        .lines()
        .filter_map(|line| line.strip_prefix("ENV "))
        .flat_map(|line| line.split(' '))
        .flat_map(|pair| pair.split_once('='));
    let of_pod = example
        .lines()
        .filter_map(|line| line.split_once("{ name: ")?.1.strip_suffix("\" }")?.split_once(", value: \""));
    let (listen, gateway) = (format!("127.0.0.1:{port}"), hop.address.to_string());
    let on_loopback = [
        ("RESPOOL_LISTEN", &*listen),
        ("RESPOOL_GATEWAY", &gateway),
        ("RESPOOL_ALLOW", "127.0.0.1"),
        ("RESPOOL__PROCESSOR__OUTBOUND__TLS", "none"),
    ];
    let hop = hop.offering(&["AUTH PLAIN"]);
    let mut command = Command::new("chroot");
    command.arg("--userspec=65532:65532").arg(root.path()).args(["/usr/local/bin/respool", "serve", "--drain", "1m"]);
    let _relay =
        Running(command.envs(of_image.chain(of_pod).chain(on_loopback)).stderr(Stdio::null()).spawn().unwrap());
    until("the relay to listen", || std::net::TcpStream::connect(&listen).is_ok()).await;

    Client::greeted(port).await.unwrap().send("a@example.test", &["b@example.test"], MESSAGE).await.unwrap();

    assert_eq!(hop.mail().await.login.unwrap(), "PLAIN relay s3cret");
}
