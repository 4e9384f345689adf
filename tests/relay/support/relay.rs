use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rusqlite::types::ValueRef;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;

use super::postgres::{MAIL_TABLES, copied_value};
use super::{Certificate, Client, Hop, MESSAGE, Nameserver, PATIENCE, until};

const BINARY: &str = env!("CARGO_BIN_EXE_respool");

/// A config in the making. Each method adds lines to the table of its name.
#[derive(Clone, Default)]
pub struct Plan {
    pub gateway: String,
    top: String,
    listener: String,
    limits: String,
    retry: String,
    outbound: String,
    more: String,
    hostname: Option<String>,
    whole: Option<String>,
    nameserver: Option<u16>,
    files: Vec<(String, String)>,
    wrapper: Vec<String>,
    flags: Vec<String>,
    binary: Option<PathBuf>,
}

impl Plan {
    /// Keys of the top level, in the place of any given before.
    pub fn top(self, lines: &str) -> Self {
        Self { top: lines.to_owned() + "\n", ..self }
    }

    pub fn listener(self, lines: &str) -> Self {
        Self { listener: self.listener + lines + "\n", ..self }
    }

    pub fn limits(self, lines: &str) -> Self {
        Self { limits: self.limits + lines + "\n", ..self }
    }

    pub fn retry(self, lines: &str) -> Self {
        Self { retry: self.retry + lines + "\n", ..self }
    }

    pub fn delay_time(self, schedule: &str) -> Self {
        self.retry(&format!("delay_time = '{schedule}'"))
    }

    pub fn outbound(self, lines: &str) -> Self {
        Self { outbound: self.outbound + lines + "\n", ..self }
    }

    /// Whole further tables.
    pub fn more(self, lines: &str) -> Self {
        Self { more: self.more + lines + "\n", ..self }
    }

    /// Edits the further tables.
    pub fn replace(&mut self, old: &str, new: &str) {
        self.more = self.more.replace(old, new);
    }

    pub fn processor(self, name: &str, hop: &Hop) -> Self {
        self.more(&format!("[processor.{name}]\ntype = 'smtp'\ngateway = '{}'", hop.address))
    }

    /// Reports get a hop of their own.
    pub fn reports_to(self, hop: &Hop) -> Self {
        self.processor("reports", hop).more("[[route]]\nsender = '<>'\nprocessor = 'reports'")
    }

    pub fn http(self) -> Self {
        self.more("[http]\naddress = '127.0.0.1:0'")
    }

    /// This config takes the place of all but the nameserver and the host name.
    pub fn whole(self, config: &str) -> Self {
        let first_table = format!("\n{config}").find("\n[").unwrap_or(config.len());
        let (top, tables) = config.split_at(first_table);
        Self { whole: Some(tables.into()), ..self.top(top) }
    }

    pub fn hostname(self, name: &str) -> Self {
        Self { hostname: Some(name.into()), ..self }
    }

    pub fn nameserver(self, port: u16) -> Self {
        Self { nameserver: Some(port), ..self }
    }

    pub fn file(mut self, name: &str, text: &str) -> Self {
        self.files.push((name.into(), text.into()));
        self
    }

    pub fn certificate(self, certificate: &Certificate) -> Self {
        self.listener("certificate = 'cert.pem'\nkey = 'key.pem'")
            .file("cert.pem", &certificate.chain)
            .file("key.pem", &certificate.key)
    }

    /// Only this user may relay.
    pub async fn user(self, name: &str, password: &str) -> Self {
        let hash = respool(&["hash-password"], password).await.ok();
        self.listener("allow = []\nusers_file = 'users'").file("users", &format!("{name}:{hash}"))
    }

    pub fn trusting(self, certificate: &Certificate) -> Self {
        self.outbound("ca_file = 'ca.pem'").file("ca.pem", &certificate.authority)
    }

    /// Runs the relay as the last arguments of this command.
    pub fn under(self, wrapper: &[&str]) -> Self {
        Self { wrapper: wrapper.iter().map(|word| word.to_string()).collect(), ..self }
    }

    /// Flags for `serve`, separated by spaces.
    pub fn flags(self, flags: &str) -> Self {
        Self { flags: flags.split_whitespace().map(str::to_owned).collect(), ..self }
    }

    /// Runs another build, which may be too old to know `[sendmail]`.
    #[allow(dead_code, reason = "only the benchmark does")]
    pub fn binary(self, path: &Path) -> Self {
        Self { binary: Some(path.into()), ..self }
    }

    fn program(&self) -> &str {
        self.binary.as_ref().map_or(BINARY, |path| path.to_str().unwrap())
    }

    pub fn prepare(self) -> Relay {
        let relay = Relay { folder: TempDir::new().unwrap(), child: None, port: 0, plan: self };
        relay.write_config();
        relay
    }

    pub async fn start(self) -> Relay {
        let mut relay = self.prepare();
        relay.start().await;
        relay
    }
}

pub struct Relay {
    folder: TempDir,
    child: Option<Child>,
    pub port: u16,
    pub plan: Plan,
}

/// A program that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub async fn of(command: &mut tokio::process::Command, input: &[u8]) -> Self {
        // No test may go by this machine's own config.
        command.env("RESPOOL_CONFIG", "/dev/null").env_remove("COLUMNS").kill_on_drop(true);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child =
            spawned.unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.as_std().get_program()));
        let _ = child.stdin.take().unwrap().write_all(input).await;
        let output = tokio::time::timeout(PATIENCE, child.wait_with_output()).await.expect("it did not end").unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), out: text(&output.stdout), err: text(&output.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn failed(self, code: i32) -> String {
        assert_eq!(self.code, code, "{}{}", self.out, self.err);
        self.err
    }
}

pub async fn respool(args: &[&str], input: &str) -> Ran {
    super::run(BINARY, args, input.as_bytes()).await
}

impl Relay {
    /// Every MX host is reached on the port of `hop`.
    pub fn by_mx(dns: &Nameserver, hop: &Hop) -> Plan {
        Self::through("[]").nameserver(dns.port).outbound(&format!("mx_port = {}", hop.address.port()))
    }

    pub fn to(hop: &Hop) -> Plan {
        Self::through(&format!("'{}'", hop.address))
    }

    /// `gateway` is a TOML value.
    pub fn through(gateway: &str) -> Plan {
        Plan { gateway: gateway.into(), ..Plan::default() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write_config(&self) {
        let Plan { gateway, top, listener, limits, retry, outbound, more, nameserver, files, .. } = &self.plan;
        let hostname = self.plan.hostname.as_deref().unwrap_or("relay.test");
        let space = if limits.contains("min_free_space") { "" } else { "min_free_space = 0\n" };
        // With a nameserver on loopback, nothing can reach a real host by name.
        let start =
            format!("hostname = '{hostname}'\n{top}[dns]\nnameservers = '127.0.0.1:{}'\n", nameserver.unwrap_or(1));
        let tables = format!(
            "[[listener]]\naddress = '127.0.0.1:0'\n{listener}\
             [limits]\n{space}{limits}[retry]\n{retry}[processor.outbound]\ngateway = {gateway}\n{outbound}{more}"
        );
        let config = start + self.plan.whole.as_ref().unwrap_or(&tables);
        // The usual folder may hold this machine's real mail.
        let drop_folder = if self.plan.binary.is_none() { "\n[sendmail]\ndirectory = 'drop'\n" } else { "" };
        fs::write(self.path("respool.toml"), config + drop_folder).unwrap();
        files.iter().for_each(|(name, text)| fs::write(self.path(name), text).unwrap());
    }

    pub async fn start(&mut self) {
        assert!(self.try_start().await, "the relay did not start");
    }

    pub async fn try_start(&mut self) -> bool {
        self.write_config();
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let starts = self.log().matches("listening").count();
        let words: Vec<&str> = self
            .plan
            .wrapper
            .iter()
            .map(String::as_str)
            .chain([self.plan.program(), "serve", "-c", "respool.toml"])
            .chain(self.plan.flags.iter().map(String::as_str))
            .collect();
        let mut command = Command::new(words[0]);
        if self.plan.binary.is_some() {
            command.env("RESPOOL__SENDMAIL__DIRECTORY", "drop");
        }
        let mut child = command.args(&words[1..]).current_dir(self.folder.path()).stderr(log).spawn().unwrap();
        until("the relay to listen", || {
            self.log().matches("listening").count() > starts || child.try_wait().unwrap().is_some()
        })
        .await;
        let is_running = child.try_wait().unwrap().is_none();
        if is_running {
            self.port = self.logged_port("listening");
        }
        self.child = Some(child);
        is_running
    }

    pub fn logged_port(&self, after: &str) -> u16 {
        let log = self.log();
        let digits = log.rsplit_once(after).unwrap().1.split_once("127.0.0.1:").unwrap().1;
        digits[..digits.find(|c: char| !c.is_ascii_digit()).unwrap()].parse().unwrap()
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.logged_port("serving HTTP"))
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.child.as_ref().unwrap()), signal).unwrap();
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            child.wait().unwrap();
        }
    }

    pub async fn stop(&mut self) {
        self.signal(Signal::TERM);
        self.ended().await;
    }

    pub async fn ended(&mut self) {
        until("the relay to stop", || self.child.as_mut().unwrap().try_wait().unwrap().is_some()).await;
        assert_eq!(self.child.take().unwrap().wait().unwrap().code(), Some(0));
    }

    pub async fn reload(&mut self, plan: Plan) {
        let reloads = |log: String| log.matches("reloaded").count() + log.matches("reload failed").count();
        let before = reloads(self.log());
        self.plan = plan;
        self.write_config();
        self.signal(Signal::HUP);
        until("the reload", || reloads(self.log()) > before).await;
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub async fn logs(&self, text: &str) {
        until(&format!("{text:?} in the log"), || self.log().contains(text)).await;
    }

    pub async fn client(&self) -> Client {
        Client::greeted(self.port).await.unwrap()
    }

    pub async fn submit(&self, to: &[&str]) -> String {
        self.send("ann@example.test", to, MESSAGE).await
    }

    pub async fn send(&self, from: &str, to: &[&str], message: &str) -> String {
        self.client().await.send(from, to, message).await.unwrap()
    }

    pub async fn submit_many(&self, count: usize, domain: &str) {
        let mut client = self.client().await;
        for number in 0..count {
            client.send("ann@example.test", &[&format!("n{number}@{domain}")], MESSAGE).await.unwrap();
        }
    }

    pub fn command(&self, args: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(self.plan.program());
        command.args(args).arg("--config").arg(self.path("respool.toml")).current_dir(self.folder.path());
        command
    }

    /// `args` are separated by spaces.
    pub async fn run(&self, args: &str) -> Ran {
        Ran::of(&mut self.command(&args.split(' ').collect::<Vec<_>>()), b"").await
    }

    pub async fn json(&self, args: &str) -> Vec<Value> {
        self.run(&format!("{args} --json")).await.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits until a command prints `text`, and gives all that it printed.
    pub async fn says(&self, args: &str, text: &str) -> String {
        let started = std::time::Instant::now();
        loop {
            let Ran { out, err, .. } = self.run(args).await;
            if out.contains(text) {
                return out;
            }
            assert!(started.elapsed() < PATIENCE, "expected {text:?} from `{args}`:\n{out}{err}");
            tokio::time::sleep(std::time::Duration::from_millis(20) + started.elapsed() / 20).await;
        }
    }

    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("respool.db")).unwrap()
    }

    /// Rows as the sqlite3 shell prints them.
    pub fn sql(&self, query: &str) -> Vec<String> {
        let database = self.database();
        let mut statement = database.prepare(query).unwrap();
        let columns = statement.column_count();
        let cell = |value: ValueRef<'_>| {
            value.as_i64().map_or_else(|_| value.as_str().unwrap_or_default().to_owned(), |number| number.to_string())
        };
        let rows = statement.query_map([], |row| {
            Ok((0..columns).map(|column| cell(row.get_ref_unwrap(column))).collect::<Vec<_>>().join("|"))
        });
        rows.unwrap().map(Result::unwrap).collect()
    }

    /// Fills a stopped relay's queue with copies of its one message, faster than SMTP could.
    pub fn multiply(&self, count: usize) {
        let copy = |table: &str| {
            let columns = self.sql(&format!("select name from pragma_table_info('{table}')"));
            // An older format lacks one of the tables.
            if columns.is_empty() {
                return String::new();
            }
            let values: Vec<&str> = columns.iter().map(|column| copied_value(column, "printf('0%014d', n)")).collect();
            format!(
                "with recursive copy(n) as (select 2 union all select n + 1 from copy where n < {count})
                 insert into {table} select {} from {table}, copy;",
                values.join(", ")
            )
        };
        self.database().execute_batch(&MAIL_TABLES.map(copy).concat()).unwrap();
    }

    pub async fn shows(&self, query: &str, rows: &[&str]) {
        let started = std::time::Instant::now();
        until(query, || self.sql(query) == rows || started.elapsed() > PATIENCE / 2).await;
        assert!(started.elapsed() < PATIENCE / 2, "{query}: expected {rows:?}, got {:?}", self.sql(query));
    }

    pub async fn drained(&self) {
        self.shows("select count(*) from queue", &["0"]).await;
    }

    /// From files and sockets, so far.
    pub fn bytes_read(&self) -> u64 {
        let io = fs::read_to_string(format!("/proc/{}/io", self.pid())).unwrap();
        io.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// A figure from the kernel, such as `VmHWM`, in KiB.
    pub fn memory(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.split_once(&format!("{name}:")).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        if std::thread::panicking() {
            log.lines().rev().take(30).collect::<Vec<_>>().iter().rev().for_each(|line| eprintln!("{line}"));
        } else {
            assert!(!log.contains("panicked"), "{log}");
        }
    }
}
