//! A client's socket, buffered both ways.

use std::borrow::Cow;
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};

use crate::tls::Stream;

/// Room for the longest AUTH response (RFC 4954 §4).
const MAX_LINE: usize = 12_288;
/// How much of an overlong line is read past before the client is dropped.
const MAX_SKIPPED_LINE: usize = 1 << 20;
/// Replies are flushed beyond this many bytes, so that a pipelining client cannot make them pile up.
const MAX_UNSENT: usize = 8192;
/// The read size for commands. It is small so that an idle connection holds little memory.
const SMALL_READ: usize = 1024;

/// Why a connection ends early.
#[derive(Debug, PartialEq)]
pub enum End {
    Gone,
    /// We close the connection with this reply.
    Say(Cow<'static, str>),
}

const TOO_SLOW: End = End::Say(Cow::Borrowed("421 4.4.2 Timed out waiting for the client"));

pub struct Socket {
    stream: Box<dyn Stream>,
    pub input: BytesMut,
    output: Vec<u8>,
    /// How much of an overlong line has been dropped, until its end comes.
    skipped: Option<usize>,
}

impl Socket {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, input: BytesMut::new(), output: Vec::new(), skipped: None }
    }

    /// Drops whatever is unread: anyone on the path could have put it there (RFC 3207 §6).
    pub fn into_stream(self) -> Box<dyn Stream> {
        self.stream
    }

    /// Replies go out together, when the client has no more commands waiting (RFC 2920 §3.2).
    pub fn say(&mut self, reply: &str) {
        self.output.extend_from_slice(reply.as_bytes());
        self.output.extend_from_slice(b"\r\n");
    }

    pub async fn flush(&mut self, deadline: Instant) -> Result<(), End> {
        while !self.output.is_empty() {
            match timeout_at(deadline, self.stream.write(&self.output)).await {
                Ok(Ok(written @ 1..)) => drop(self.output.drain(..written)),
                _ => return Err(End::Gone),
            }
        }
        timeout_at(deadline, self.stream.flush()).await.ok().and_then(Result::ok).ok_or(End::Gone)
    }

    /// Reads `room` more bytes at most, and gives how many came.
    pub async fn fill(&mut self, room: usize, deadline: Instant) -> Result<usize, End> {
        self.flush(deadline).await?;
        self.input.reserve(room);
        match timeout_at(deadline, self.stream.read_buf(&mut (&mut self.input).limit(room))).await {
            Ok(Ok(count @ 1..)) => Ok(count),
            Ok(_) => Err(End::Gone),
            Err(_) => Err(TOO_SLOW),
        }
    }

    /// The next line, or `None` for one that is too long. The deadline is for the whole line, so
    /// trickling bytes buys no time.
    pub async fn line(&mut self, deadline: Instant) -> Result<Option<BytesMut>, End> {
        if self.output.len() > MAX_UNSENT {
            self.flush(deadline).await?;
        }
        loop {
            let end = memchr::memchr(b'\n', &self.input).map(|at| at + 1);
            let length = end.unwrap_or(self.input.len());
            match self.skipped {
                Some(skipped) if skipped > MAX_SKIPPED_LINE => {
                    return Err(End::Say("421 4.7.0 The line has no end".into()));
                }
                Some(skipped) => {
                    self.input.advance(length);
                    self.skipped = if end.is_some() { None } else { Some(skipped + length) };
                }
                None if length > MAX_LINE => {
                    self.skipped = Some(0);
                    return Ok(None);
                }
                None if end.is_some() => return Ok(Some(self.input.split_to(length))),
                None => {}
            }
            if end.is_none() {
                self.fill(SMALL_READ, deadline).await?;
            }
        }
    }

    /// An idle connection should not keep the buffer that its last large message needed.
    pub fn shrink(&mut self) {
        self.input = BytesMut::from(&self.input[..]);
    }

    /// Closing with input unread resets the connection, which can destroy our last reply on its
    /// way. `may_be_talking` waits a moment for the client to stop.
    pub async fn close(mut self, may_be_talking: bool) {
        const MOMENT: Duration = Duration::from_secs(1);
        let _ = self.flush(Instant::now() + MOMENT).await;
        let _ = timeout(MOMENT, self.stream.shutdown()).await;
        if may_be_talking {
            let _ = timeout(MOMENT, tokio::io::copy(&mut self.stream.take(1 << 20), &mut tokio::io::sink())).await;
        }
    }
}
