//! An SMTP relay with a SQLite retry spool.

fn main() -> std::process::ExitCode {
    respool::run()
}
