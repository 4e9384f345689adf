//! The log. A thread of its own writes it, so that a slow reader never holds up mail.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

use crate::config::Log;

/// Lines are gathered for this long, so that a busy relay makes few writes.
const GATHER: Duration = Duration::from_millis(10);
const MAX_UNWRITTEN: usize = 4 << 20;

pub struct Logging {
    buffer: Arc<Buffer>,
    filter: reload::Handle<Targets, Registry>,
}

#[derive(Default)]
struct Buffer {
    state: Mutex<LogState>,
    changed: Condvar,
}

#[derive(Default)]
struct LogState {
    unwritten: Vec<u8>,
    dropped: u64,
    is_writing: bool,
}

impl Logging {
    pub fn start(settings: Log) -> anyhow::Result<Self> {
        let buffer = Arc::new(Buffer::default());
        let (filter, handle) = reload::Layer::new(only_ours(settings.level));
        let layer = fmt::layer()
            .with_writer(Lines { buffer: buffer.clone(), is_for_journal: is_stderr_the_journal() })
            .with_target(false)
            .with_ansi(false);
        let layer = if settings.is_json { layer.json().flatten_event(true).boxed() } else { layer.boxed() };
        tracing_subscriber::registry().with(filter).with(layer).try_init()?;
        let source = buffer.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || source.write_out())?;
        Ok(Self { buffer, filter: handle })
    }

    pub fn set_level(&self, level: Level) {
        let _ = self.filter.reload(only_ours(level));
    }

    /// Waits, but not for ever, until all is written.
    pub fn flush(&self) {
        let is_busy = |state: &mut LogState| state.is_writing || !state.unwritten.is_empty();
        self.buffer.changed.wait_while_for(&mut self.buffer.state.lock(), is_busy, Duration::from_secs(1));
    }
}

/// Libraries' own debug lines may hold secrets.
fn only_ours(level: Level) -> Targets {
    Targets::new().with_target(env!("CARGO_CRATE_NAME"), level)
}

impl Buffer {
    fn write_out(&self) {
        let mut lines = Vec::new();
        loop {
            self.changed.wait_while(&mut self.state.lock(), |state| state.unwritten.is_empty());
            std::thread::sleep(GATHER);
            let dropped = {
                let mut state = self.state.lock();
                std::mem::swap(&mut state.unwritten, &mut lines);
                state.is_writing = true;
                std::mem::take(&mut state.dropped)
            };
            // A log that has gone away is no reason to stop relaying.
            let _ = io::stderr().write_all(&lines);
            lines.clear();
            if dropped > 0 {
                tracing::warn!(dropped, "log lines were dropped, because the log's reader is too slow");
            }
            self.state.lock().is_writing = false;
            self.changed.notify_all();
        }
    }
}

/// systemd sets `JOURNAL_STREAM` to the device and inode of the stream that it has given us (systemd.exec(5)).
pub fn is_stderr_the_journal() -> bool {
    let Ok(stderr) = rustix::fs::fstat(io::stderr()) else { return false };
    std::env::var("JOURNAL_STREAM").is_ok_and(|stream| stream == format!("{}:{}", stderr.st_dev, stderr.st_ino))
}

struct Lines {
    buffer: Arc<Buffer>,
    is_for_journal: bool,
}

struct LineWriter<'a> {
    buffer: &'a Buffer,
    /// The journal reads a line's priority from its start (sd-daemon(3)).
    prefix: &'static str,
}

impl<'a> MakeWriter<'a> for Lines {
    type Writer = LineWriter<'a>;

    fn make_writer(&'a self) -> LineWriter<'a> {
        LineWriter { buffer: &self.buffer, prefix: "" }
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> LineWriter<'a> {
        let prefix = match *event.level() {
            _ if !self.is_for_journal => "",
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        LineWriter { buffer: &self.buffer, prefix }
    }
}

/// Each call brings one whole line.
impl Write for LineWriter<'_> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.buffer.state.lock();
        if state.unwritten.is_empty() {
            self.buffer.changed.notify_all();
        }
        if state.unwritten.len() < MAX_UNWRITTEN {
            state.unwritten.extend_from_slice(self.prefix.as_bytes());
            state.unwritten.extend_from_slice(line)
        } else {
            state.dropped += 1
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
