//! A throwaway PostgreSQL server on a loopback port.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

pub struct Postgres {
    pub url: String,
    folder: TempDir,
}

impl Postgres {
    /// `settings` are further lines for postgresql.conf, and `files` go beside it.
    pub fn start(settings: &str, files: &[(&str, &str)]) -> Self {
        let (folder, port) =
            (TempDir::new().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
        fs::write(folder.path().join("password"), "s3cret-word").unwrap();
        let server = Self { url: format!("postgres://relay:s3cret-word@127.0.0.1:{port}/postgres"), folder };
        assert!(server.tool(
            "initdb",
            &[
                "--no-sync",
                "--username=relay",
                "--pwfile=password",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--locale=C"
            ]
        ));

        let config =
            format!("listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = ''\n{settings}\n");
        let data = server.folder.path().join("data");
        for (name, text) in files.iter().chain([&("postgresql.auto.conf", config.as_str())]) {
            // Copying a file of the server's gives ours the mode that a key needs.
            fs::copy(data.join("PG_VERSION"), data.join(name)).and_then(|_| fs::write(data.join(name), text)).unwrap();
            std::os::unix::fs::chown(data.join(name), Some(rustix::fs::stat(&data).unwrap().st_uid), None).unwrap();
        }
        server.resume();
        server
    }

    pub fn resume(&self) {
        assert!(self.tool("pg_ctl", &["start", "--wait", "--log=log"]), "PostgreSQL did not start");
    }

    /// Stops it with no clean shutdown.
    pub fn crash(&self) {
        self.tool("pg_ctl", &["stop", "--wait", "--mode=immediate"]);
    }

    pub fn psql(&self, query: &str) -> Vec<String> {
        let output =
            Command::new(program("psql")).args(["-XAt", "-c", query, &self.url]).env("PGTZ", "UTC").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect()
    }

    /// Fills the queue with copies of its one message, faster than SMTP could.
    pub fn multiply(&self, count: usize) {
        for table in MAIL_TABLES {
            let names = format!(
                "select column_name from information_schema.columns
                 where table_name = '{table}' order by ordinal_position"
            );
            let columns = self.psql(&names);
            let values: Vec<&str> =
                columns.iter().map(|column| copied_value(column, "lpad(n::text, 15, '0')")).collect();
            self.psql(&format!(
                "insert into {table} select {} from {table}, generate_series(2, {count}) n",
                values.join(", ")
            ));
        }
    }

    pub fn restore(&self, dump: &str) {
        let mut psql = Command::new(program("psql"));
        psql.args(["-Xq", "-v", "ON_ERROR_STOP=1", "-f", dump, &self.url]).stdout(Stdio::null());
        assert!(psql.status().unwrap().success());
    }

    /// The server refuses to run as root.
    fn tool(&self, name: &str, args: &[&str]) -> bool {
        let mut command = Command::new(if rustix::process::geteuid().is_root() { "runuser" } else { "env" });
        if rustix::process::geteuid().is_root() {
            command.args(["-u", "postgres", "--"]);
        }
        command
            .arg(program(name))
            .args(args)
            .args(["-D", "data"])
            .current_dir(self.folder.path())
            .stdout(Stdio::null())
            .status()
            .unwrap()
            .success()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

/// Debian keeps the server's programs off the PATH.
fn program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    versions
        .map(|version| version.path().join("bin").join(name))
        .filter(|path| path.exists())
        .max()
        .unwrap_or(name.into())
}

/// The tables that hold a queued message, in either back end.
pub const MAIL_TABLES: [&str; 4] = ["spool_message", "spool_body", "spool_chunk", "spool_recipient"];

/// What a column holds in copy number `n` of a message.
pub fn copied_value<'a>(column: &'a str, new_id: &'a str) -> &'a str {
    match column {
        "id" => new_id,
        "body_key" => "n",
        _ => column,
    }
}
