//! One message on its way in. At most a chunk of it is in memory.

use std::net::IpAddr;

use bytes::Bytes;

use super::listener::Shared;
use super::session::{Rules, Session, TOO_LARGE, Transaction};
use crate::clock::Timestamp;
use crate::mail::header::{self, Summary};
use crate::mail::{CHUNK_SIZE, LineMender, Message, QueueId};
use crate::repository;

/// RFC 5321 §6.3.
const MAX_HOPS: usize = 100;
/// Blind copies must stay blind, and the other two are for the last server to write.
const MUST_NOT_TRAVEL: [&str; 4] = ["Bcc", "Resent-Bcc", "Return-Path", "Content-Length"];

pub struct Intake {
    id: QueueId,
    mender: LineMender,
    /// Bytes from the client, and bytes stored.
    received: u64,
    size: u64,
    max_size: u64,
    chunks: u32,
    summary: Summary,
    has_eight_bit: bool,
    /// Once set, the rest of the message is dropped as it comes.
    pub refusal: Option<&'static str>,
}

impl Intake {
    pub fn new(rules: &Rules, now: Timestamp) -> Self {
        Self {
            id: QueueId::new(now),
            mender: LineMender::default(),
            received: 0,
            size: 0,
            max_size: rules.limits.message_size,
            chunks: 0,
            summary: Summary::default(),
            has_eight_bit: false,
            refusal: None,
        }
    }

    pub fn push(&mut self, text: &[u8]) {
        self.expect(text.len() as u64);
        self.received += text.len() as u64;
        if self.refusal.is_none() {
            self.mender.push(text);
        }
    }

    /// Refuses the message if `size` more bytes would be too many.
    pub fn expect(&mut self, size: u64) {
        if self.received.saturating_add(size) > self.max_size {
            self.refusal.get_or_insert(TOO_LARGE);
        }
    }

    /// Stores a chunk, if one is full.
    pub async fn spill(&mut self, shared: &Shared, session: &Session, rules: &Rules) {
        if self.mender.ready() < CHUNK_SIZE || self.refusal.is_some() {
            return;
        }
        let lines = self.mender.take();
        let chunk = self.seal(lines, session, rules, shared.repository.clock().now());
        if !shared.has_space() {
            self.refusal.get_or_insert(refusal_for(&repository::Error::Full));
        }
        if self.refusal.is_none() {
            let stored = shared.repository.put_chunk(&self.id, self.chunks - 1, chunk).await;
            self.refusal = stored.err().map(|error| self.failed(&error));
        }
    }

    /// Gives the queue id once the message is on disk, or the reply that refuses it.
    pub async fn finish(
        mut self,
        shared: &Shared,
        session: &mut Session,
        rules: &Rules,
    ) -> Result<QueueId, &'static str> {
        let (started, received_at) = (tokio::time::Instant::now(), shared.repository.clock().now());
        let has_stored = self.chunks > 0;
        let lines = self.mender.finish();
        let last_chunk = self.seal(lines, session, rules, received_at);
        if let (None, Some(Transaction { mut envelope, recipients, .. })) = (self.refusal, session.transaction.take()) {
            envelope.eight_bit |= self.has_eight_bit;
            let Summary { subject, message_id, .. } = std::mem::take(&mut self.summary);
            let (id, size, chunks, count) = (self.id.clone(), self.size, self.chunks, recipients.len() as u32);
            let message = Message { id, envelope, subject, message_id, size, chunks, recipients: count, received_at };
            self.refusal =
                shared.spool.enqueue(message, recipients, last_chunk).await.err().map(|error| self.failed(&error));
        }
        session.finish(self.refusal.is_none());
        if let Some(refusal) = self.refusal {
            self.chunks = has_stored.into();
            self.abandon(shared).await;
            return Err(refusal);
        }
        shared.metrics.accepted.inc();
        shared.metrics.accept_seconds.observe(started.elapsed().as_secs_f64());
        Ok(self.id)
    }

    /// Removes what was stored. If that fails, the next start does it.
    pub async fn abandon(self, shared: &Shared) {
        if self.chunks > 0 {
            let _ = shared.repository.discard(&self.id).await;
        }
    }

    fn failed(&self, error: &repository::Error) -> &'static str {
        tracing::error!(id = %self.id, %error, "cannot store a message; the client is told to try again");
        refusal_for(error)
    }

    fn seal(&mut self, mut lines: Vec<u8>, session: &Session, rules: &Rules, now: Timestamp) -> Bytes {
        if self.chunks == 0 {
            header::mend_start(&mut lines);
            let own_fields = self.own_fields(&lines, session, rules, now);
            lines = [own_fields.as_bytes(), &header::edit(&lines, &MUST_NOT_TRAVEL, b"")].concat();
        }
        self.chunks += 1;
        self.size += lines.len() as u64;
        self.has_eight_bit = self.has_eight_bit || !lines.is_ascii();
        lines.into()
    }

    /// Reads the header, and gives what goes above it.
    fn own_fields(&mut self, lines: &[u8], session: &Session, rules: &Rules, now: Timestamp) -> String {
        self.summary = header::summarize(lines);
        if self.summary.length >= CHUNK_SIZE {
            self.refusal.get_or_insert("552 5.3.4 The header is larger than 256 KiB");
        } else if self.summary.hops >= MAX_HOPS {
            self.refusal.get_or_insert("554 5.4.6 Too many Received headers; this mail is in a loop");
        }
        let (id, hostname, date) = (&self.id, &rules.hostname, now.rfc5322());
        let mut fields = format!(
            "Received: {}\r\n\tby {hostname} (respool) with {} id {id};\r\n\t{date}\r\n",
            origin(session),
            protocol(session)
        );
        // Gmail and others refuse mail that lacks these two.
        if !self.summary.has_message_id {
            fields += &format!("Message-ID: <{}>\r\n", self.summary.message_id.insert(format!("{id}@{hostname}")));
        }
        if !self.summary.has_date {
            fields += &format!("Date: {date}\r\n");
        }
        // Text with no header of its own must not run on from ours.
        if self.summary.length == 0 && !lines.starts_with(b"\r\n") {
            fields += "\r\n";
        }
        fields
    }
}

fn refusal_for(error: &repository::Error) -> &'static str {
    match error {
        repository::Error::Full => "452 4.3.1 The relay is short of disk space; try again later",
        _ => "451 4.3.0 The relay cannot store mail just now; try again later",
    }
}

/// The client's name is whatever it chose to say, so only what a name may hold is kept.
fn origin(session: &Session) -> String {
    let literal = |ip: IpAddr| if ip.is_ipv6() { format!("[IPv6:{ip}]") } else { format!("[{ip}]") };
    let name = session.hello.as_ref().map_or("", |(name, _)| name);
    let name = match name.trim_matches(['[', ']']).trim_start_matches("IPv6:").parse() {
        Ok(ip) => literal(ip),
        Err(_) => name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-._".contains(c), "_"),
    };
    format!("from {name} ({})", literal(session.client.ip))
}

/// RFC 3848 and RFC 6531 §4.3.
fn protocol(session: &Session) -> String {
    let base = match (&session.hello, &session.transaction) {
        (_, Some(transaction)) if transaction.envelope.smtputf8 => "UTF8SMTP",
        (Some((_, false)), _) if !session.is_encrypted => "SMTP",
        _ => "ESMTP",
    };
    [base, if session.is_encrypted { "S" } else { "" }, if session.user.is_some() { "A" } else { "" }].concat()
}
