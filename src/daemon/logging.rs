//! The log. A thread of its own writes it, so that a slow reader never holds up mail.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tracing::Level;
use tracing_subscriber::filter::Targets;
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
        let layer = fmt::layer().with_writer(buffer.clone()).with_target(false).with_ansi(false);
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

/// Each call brings one whole line.
impl Write for &Buffer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut state = self.state.lock();
        if state.unwritten.is_empty() {
            self.changed.notify_all();
        }
        if state.unwritten.len() < MAX_UNWRITTEN {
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
