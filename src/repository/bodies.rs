//! A message's bytes, going in and coming out. They are stored in chunks of whole lines, and the
//! first chunk holds the whole header.

use bytes::Bytes;

use super::Repository;
use super::error::{Error, Result};
use super::readers::Readers;
use super::sql::{Sql, params};
use super::writer::Urgency;
use crate::mail::{QueueId, header};

/// A handle on a stored message's bytes.
#[derive(Clone, Debug)]
pub struct Body {
    pub(super) id: QueueId,
    pub(super) chunks: u32,
    /// If it is already in memory.
    pub(super) first_chunk: Option<Bytes>,
}

impl Body {
    #[cfg(test)]
    pub fn example(id: &QueueId) -> Self {
        Self { id: id.clone(), chunks: 1, first_chunk: None }
    }

    /// How much of it is in memory.
    pub fn cached_size(&self) -> usize {
        self.first_chunk.as_ref().map_or(0, Bytes::len)
    }

    pub fn drop_cache(&mut self) {
        self.first_chunk = None;
    }
}

/// All that follows a message's header, from the empty line on. A clone reads on its own.
#[derive(Clone)]
pub struct Content {
    readers: Readers,
    id: QueueId,
    /// What the first chunk holds beyond the header, until it is read.
    start: Option<Bytes>,
    unread: std::ops::Range<u32>,
}

impl Content {
    /// The next run of whole lines, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        if let Some(start) = self.start.take() {
            return Ok(Some(start));
        }
        let Some(seq) = self.unread.next() else { return Ok(None) };
        let id = self.id.clone();
        self.readers.run(move |sql| read_chunk(sql, &id, seq)).await.map(Some)
    }

    pub fn is_finished(&self) -> bool {
        self.start.is_none() && self.unread.is_empty()
    }
}

/// The part of a message that was stored while it arrived.
#[derive(Clone, Debug)]
pub struct Upload {
    pub(super) id: QueueId,
    pub(super) chunks: u32,
}

impl Upload {
    /// How much to gather before each `append`. Any amount may be given, but less reads back slower.
    pub const PIECE: usize = 256 * 1024;

    pub fn new(id: QueueId) -> Self {
        Self { id, chunks: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.chunks == 0
    }
}

impl Repository {
    /// Stores whole lines of a message that is still arriving. The first call must have all of the header.
    pub async fn append(&self, upload: &mut Upload, lines: Bytes) -> Result<()> {
        let (id, seq, node) = (upload.id.clone(), upload.chunks, self.node);
        // Counted first, so that it is discarded even if we never hear whether it was stored.
        upload.chunks += 1;
        let store = Urgency::Client(lines.len());
        self.writer
            .grouped(store, move |sql| {
                if seq == 0 {
                    sql.run("INSERT INTO spool_upload (id, node) VALUES (?1, ?2)", params![id, node])?;
                } else if sql.change("UPDATE spool_upload SET node = ?2 WHERE id = ?1", params![id, node])? == 0 {
                    return Err(upload_lost());
                }
                insert_chunk(sql, &id, seq, &lines)
            })
            .await
    }

    /// Drops the pieces of a message that will not be finished.
    pub async fn discard(&self, upload: Upload) -> Result<()> {
        self.write(move |sql| discard(sql, &upload.id)).await
    }

    /// `None` once the message has left the repository.
    pub async fn body(&self, id: &QueueId) -> Result<Option<Body>> {
        let key = id.clone();
        let chunks = self.read(move |sql| sql.value("SELECT chunks FROM spool_message WHERE id = ?1", params![key]));
        Ok(chunks.await?.map(|chunks| Body { id: id.clone(), chunks, first_chunk: None }))
    }

    /// Gives the header, and the rest to be read in pieces.
    pub async fn open_body(&self, body: &Body) -> Result<(Bytes, Content)> {
        let id = body.id.clone();
        let mut start = match &body.first_chunk {
            Some(chunk) => chunk.clone(),
            None => self.read(move |sql| read_chunk(sql, &id, 0)).await?,
        };
        let header = start.split_to(header::length(&start));
        let (readers, id) = (self.readers.clone(), body.id.clone());
        Ok((header, Content { readers, id, start: Some(start), unread: 1..body.chunks }))
    }
}

/// The whole message if it has at most `limit` bytes, and otherwise its first chunk.
pub fn read_start(sql: &mut dyn Sql, body: &Body, size: u64, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = match &body.first_chunk {
        Some(chunk) => chunk.to_vec(),
        None => read_chunk(sql, &body.id, 0)?.into(),
    };
    if size <= limit {
        for seq in 1..body.chunks {
            bytes.extend_from_slice(&read_chunk(sql, &body.id, seq)?);
        }
    }
    Ok(bytes)
}

fn read_chunk(sql: &mut dyn Sql, id: &QueueId, seq: u32) -> Result<Bytes> {
    sql.value("SELECT data FROM spool_chunk WHERE id = ?1 AND seq = ?2", params![id, seq])?.ok_or(Error::Missing)
}

/// Stores the last lines, and makes the chunks before them part of a message.
pub fn complete(sql: &mut dyn Sql, upload: &Upload, last_lines: &Bytes) -> Result<()> {
    if !upload.is_empty() && sql.change("DELETE FROM spool_upload WHERE id = ?1", params![upload.id])? == 0 {
        return Err(upload_lost());
    }
    insert_chunk(sql, &upload.id, upload.chunks, last_lines)
}

fn insert_chunk(sql: &mut dyn Sql, id: &QueueId, seq: u32, data: &Bytes) -> Result<()> {
    sql.run("INSERT INTO spool_chunk (id, seq, data) VALUES (?1, ?2, ?3)", params![id, seq, data])
}

pub fn discard(sql: &mut dyn Sql, id: &QueueId) -> Result<()> {
    sql.run("DELETE FROM spool_upload WHERE id = ?1", params![id])?;
    delete_if_unused(sql, id)
}

pub fn delete_if_unused(sql: &mut dyn Sql, id: &QueueId) -> Result<()> {
    sql.run(
        "DELETE FROM spool_chunk WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM spool_message WHERE id = ?1)",
        params![id],
    )
}

fn upload_lost() -> Error {
    Error::Failed("another relay took this one for dead and dropped the start of the message".into())
}
