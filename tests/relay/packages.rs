//! The Debian packages in a fresh root that systemd runs, and the binary in a root as bare as an image's.

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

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

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A Debian system called web1.example.org, booted in a container. Its only network is its own loopback.
struct Machine {
    nspawn: Child,
    /// The process id of its systemd.
    init: String,
    folder: TempDir,
}

impl Machine {
    /// The packages lie in /1, and a later revision in /2. What they need has been downloaded.
    async fn boot() -> Self {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let root = folder.path().join("root").display().to_string();
        shell(format!(
            ". /etc/os-release; debootstrap --variant=minbase $VERSION_CODENAME {root}
             for n in 1 2; do BINARY={BINARY} REVISION=$n OUTPUT={root}/$n {SOURCE}/packaging/build-release; done
             printf '#!/bin/sh\\nexit 101\\n' > {root}/usr/sbin/policy-rc.d; chmod +x {root}/usr/sbin/policy-rc.d
             export DEBIAN_FRONTEND=noninteractive
             chroot {root} apt-get update
             chroot {root} apt-get install -y --no-install-recommends systemd systemd-sysv cron php-cli
             chroot {root} sh -c 'apt-get install -y --no-install-recommends --download-only /1/*.deb bsd-mailx'
             rm {root}/usr/sbin/policy-rc.d
             echo web1 > {root}/etc/hostname
             printf '127.0.0.1 localhost\\n127.0.1.1 web1.example.org web1\\n' > {root}/etc/hosts
             echo 'nameserver 127.0.0.1' > {root}/etc/resolv.conf"
        ))
        .await;
        let nspawn = Command::new("systemd-nspawn")
            .args([
                "--boot",
                "--private-network",
                "--register=no",
                "--keep-unit",
                "--resolv-conf=off",
                "--console=pipe",
            ])
            .args(["--link-journal=no", "--directory", &root])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let children = format!("/proc/{0}/task/{0}/children", nspawn.id());
        let mut machine = Self { nspawn, init: String::new(), folder };
        until("systemd to boot", || {
            machine.init = fs::read_to_string(&children).unwrap().trim().into();
            Path::new(&format!("/proc/{}/root/run/systemd/private", machine.init)).exists()
        })
        .await;
        machine.run("systemctl is-system-running --wait || true").await;
        machine
    }

    async fn run(&self, script: &str) -> String {
        let environment = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin DEBIAN_FRONTEND=noninteractive";
        let bash = format!("nsenter --target {} --all env -i {environment} timeout 100 /bin/bash", self.init);
        shell(format!("{bash} -ec \"$(cat <<'END'\n{script}\nEND\n)\"")).await
    }

    /// A provider on the machine's port 2600, which writes each message into a file.
    fn start_provider(&self) -> Running {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.init, "--net", "/usr/sbin/smtp-sink", "-u", "root", "-d"]);
        command.arg(self.folder.path().join("mail/%s.")).args(["127.0.0.1:2600", "10"]);
        Running(command.spawn().unwrap())
    }

    /// Waits for the message with this text, and gives its recipient.
    async fn reader_of(&self, text: &str) -> String {
        let find = || {
            let files = fs::read_dir(self.folder.path().join("mail")).ok()?;
            let mut mails = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
            let mail = mails.find(|mail| mail.lines().any(|line| line == text))?;
            Some(mail.split_once("X-Rcpt-Args: <")?.1.split_once('>')?.0.to_owned())
        };
        // Cron starts its jobs on the minute.
        let _ = tokio::time::timeout(PATIENCE / 2, until(text, || find().is_some())).await;
        until(text, || find().is_some()).await;
        find().unwrap()
    }

    async fn listens_on(&self, port: u16) -> bool {
        let greeting = self.run(&format!("head -n 1 < /dev/tcp/localhost/{port} || true")).await;
        greeting.contains("220 web1.example.org")
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // systemd-nspawn passes this on as an orderly shutdown.
        let _ = kill_process(Pid::from_child(&self.nspawn), Signal::TERM);
        let _ = self.nspawn.wait();
    }
}

#[tokio::test]
#[ignore = "needs debootstrap, dpkg-dev, systemd-nspawn, Postfix's smtp-sink and root"]
async fn under_systemd_the_packages_send_cron_mailx_and_php_mail_to_the_admins_and_upgrade_and_purge() {
    let machine = Machine::boot().await;
    let _provider = machine.start_provider();
    machine.run("cd /1; sha256sum --check SHA256SUMS-*; tar -xf respool-*.tar.gz; respool-*/respool --version").await;
    machine.run("useradd -m ann; apt-get install -y --no-install-recommends /1/*.deb bsd-mailx").await;
    machine.run("echo '* * * * * ann echo from cron' > /etc/cron.d/test").await;

    // With no edit, it holds root's mail and says what to set.
    assert!(machine.listens_on(25).await && machine.listens_on(2525).await);
    assert_has(machine.run("newaliases").await, "/etc/aliases: 1 entry");
    machine.run("su ann -c 'umask 077; ! cat /etc/respool/respool.toml && ! ls /var/spool/respool'").await;
    machine.run("su ann -c 'umask 077; echo from mailx | mail -s x root'").await;
    machine.run("until respool status | grep -q 'Set `postmaster'; do sleep 0.1; done").await;

    // An alias is enough for root's mail.
    machine.run("sed -i 's/^# gateway = .*/gateway = \"127.0.0.1:2600\"/' /etc/respool/respool.toml").await;
    machine.run("systemctl reload respool; echo 'root: ops@example.org' >> /etc/aliases").await;
    assert_eq!(machine.reader_of("from mailx").await, "ops@example.org");

    machine.run("sed -i 's/^postmaster = .*/postmaster = \"admins@example.org\"/' /etc/respool/respool.toml").await;
    machine.run("systemctl reload respool").await;
    machine.run(r#"su www-data -s /bin/sh -c "php -r 'exit(!mail(\"webmaster\", \"x\", \"from php\"));'""#).await;
    assert_eq!(machine.reader_of("from php").await, "admins@example.org");
    assert_eq!(machine.reader_of("from cron").await, "admins@example.org");

    // A reload refuses a port that is taken, and a repository that the service cannot write.
    for bad in ["listener.address = \"127.0.0.1:2600\"", "retry.repository = \"/etc/respool/respool.db\""] {
        let script = format!("cd /etc/respool; cp respool.toml good; echo '{bad}' > respool.toml");
        machine.run(&format!("{script}; if systemctl reload respool; then exit 1; fi; mv good respool.toml")).await;
    }

    // Removing respool-sendmail frees port 25, and installing it takes the port again.
    machine.run("rm /etc/cron.d/test; dpkg -r bsd-mailx respool-sendmail").await;
    assert!(!machine.listens_on(25).await && machine.listens_on(2525).await);
    machine.run("dpkg -i /1/respool-sendmail_*.deb").await;
    assert!(machine.listens_on(25).await);

    // A config that replaces the shipped one finds the queue, and an upgrade changes no port.
    machine.run("respool destination pause outbound; echo kept | su ann -c '/usr/sbin/sendmail c@example.test'").await;
    machine.run("until mailq | grep -q c@example.test; do sleep 0.1; done").await;
    machine.run("echo 'processor.outbound.gateway = \"127.0.0.1:2600\"' > /etc/respool/respool.toml").await;
    machine.run("dpkg -i /2/*.deb; test -e /usr/share/man/man1/respool-serve.1.gz").await;
    assert!(!machine.listens_on(25).await && machine.listens_on(2525).await);
    machine
        .run("dpkg -r respool-sendmail respool; dpkg -i /2/respool_*.deb; respool destination resume outbound")
        .await;
    assert_eq!(machine.reader_of("kept").await, "c@example.test");

    let left = machine.run("dpkg -P respool > /dev/null; find /etc /usr /var/lib /var/spool -name '*respool*'").await;
    assert_eq!(left, "");

    // The archive's binary runs as the manual's steps install it.
    let page = fs::read_to_string(Path::new(SOURCE).join("docs/production.md")).unwrap();
    let mut blocks = page.split_once("## Install by hand").unwrap().1.split("```shell").skip(1);
    let steps = blocks.next().unwrap().split("```").next().unwrap();
    machine.run(&format!("userdel respool; cd /1/respool-*/{steps}")).await;
    machine.run("echo 'processor.outbound.gateway = \"127.0.0.1:2600\"' > /etc/respool/respool.toml").await;
    machine.run("systemctl enable --now respool; echo archived | respool sendmail d@example.test").await;
    assert_eq!(machine.reader_of("archived").await, "d@example.test");
}

#[tokio::test]
#[ignore = "needs root"]
async fn the_binary_relays_in_a_root_with_only_its_libraries() {
    let (hop, root, port) = (Hop::start(), TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), free_port());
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
    let mut health_check = Command::new("chroot");
    health_check.arg("--userspec=65532:65532").arg(root.path()).args(["/usr/local/bin/respool", "status", "--ready"]);
    assert!(health_check.env("RESPOOL_REPOSITORY", "/data/respool.db").output().unwrap().status.success());
}
