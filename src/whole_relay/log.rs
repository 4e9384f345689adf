//! The relay's log. Each seed runs on a thread of its own, and so has a log of its own.

use std::cell::RefCell;
use std::io;
use std::sync::Once;

use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

thread_local! {
    static LINES: RefCell<Option<String>> = const { RefCell::new(None) };
}

struct ThreadLog;

impl io::Write for ThreadLog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LINES.with_borrow_mut(|lines| {
            if let Some(lines) = lines {
                lines.push_str(&String::from_utf8_lossy(line));
            }
        });
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps what this thread logs from now on.
pub fn start() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), tracing::Level::INFO);
        let lines = tracing_subscriber::fmt::layer().with_writer(|| ThreadLog).with_target(false).with_ansi(false);
        tracing_subscriber::registry().with(ours).with(lines.without_time()).init();
    });
    LINES.set(Some(String::new()));
}

pub fn so_far() -> String {
    LINES.with_borrow(Clone::clone).unwrap_or_default()
}

pub fn take() -> String {
    LINES.take().unwrap_or_default()
}
