//! A message's bytes, going in and coming out. They are stored in chunks of whole lines, and the
//! first chunk holds the whole header.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::mail::{QueueId, header};
use crate::repository::Repository;
use crate::repository::backend::damage::Damage;
use crate::repository::backend::error::{Error, Result};
use crate::repository::backend::readers::Readers;
use crate::repository::backend::sql::{Sql, params};
use crate::repository::backend::writer::Urgency;

/// How many large messages may each have a piece in memory on their way out.
pub const BUFFERS: usize = 48;
/// Anything smaller needs no buffer of those.
const LARGE: usize = 64 * 1024;
const MAX_WAIT_FOR_BUFFER: Duration = Duration::from_mins(1);

/// A handle on a stored message's bytes.
#[derive(Clone, Debug)]
pub struct Body {
    pub(in crate::repository) id: QueueId,
    pub(in crate::repository) chunks: u32,
    /// If it is already in memory.
    pub(in crate::repository) first_chunk: Option<Bytes>,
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
    damage: Arc<Damage>,
    buffers: Arc<Semaphore>,
    buffer: Option<Arc<OwnedSemaphorePermit>>,
    id: QueueId,
    /// What the first chunk holds beyond the header, until it is read.
    start: Option<Bytes>,
    unread: std::ops::Range<u32>,
    /// How much of the next chunk is header.
    skip: usize,
}

impl Content {
    /// The next run of whole lines, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        if let Some(start) = self.start.take() {
            return Ok(Some(start));
        }
        if self.unread.is_empty() {
            return Ok(None);
        }
        if self.buffer.is_none() {
            let buffer = tokio::time::timeout(MAX_WAIT_FOR_BUFFER, self.buffers.clone().acquire_owned()).await;
            let Ok(Ok(buffer)) = buffer else {
                return Err(Error::Unavailable("too much large mail is under way".into()));
            };
            self.buffer = Some(Arc::new(buffer));
        }
        let lines = self.read(LARGE).await?;
        Ok(Some(lines.slice(std::mem::take(&mut self.skip).min(lines.len())..)))
    }

    /// Reads chunks until it has `enough`.
    async fn read(&mut self, enough: usize) -> Result<Bytes> {
        let id = self.id.clone();
        let mut unread = self.unread.clone();
        let read = self.readers.run(move |sql| {
            let mut chunks = Vec::new();
            for seq in &mut unread {
                chunks.push(read_chunk(sql, &id, seq)?);
                if chunks.iter().map(Bytes::len).sum::<usize>() >= enough {
                    break;
                }
            }
            let lines = if let [only] = &chunks[..] { only.clone() } else { chunks.concat().into() };
            Ok((lines, unread))
        });
        let read = self.damage.watch(read.await).await;
        if read.as_ref().is_err_and(Error::is_damage) {
            self.damage.set_aside(&self.id, &[]).await?;
        }
        let (lines, unread) = read?;
        self.unread = unread;
        Ok(lines)
    }

    pub fn is_finished(&self) -> bool {
        self.start.is_none() && self.unread.is_empty()
    }
}

/// The part of a message that was stored while it arrived.
#[derive(Clone, Debug)]
pub struct Upload {
    pub(in crate::repository) id: QueueId,
    pub(in crate::repository) chunks: u32,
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
        let id = upload.id.clone();
        let seq = upload.chunks;
        let node = self.node;
        // Counted first, so that it is discarded even if we never hear whether it was stored.
        upload.chunks += 1;
        let store = Urgency::Client(lines.len());
        self.write_as(store, move |sql| {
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
        let mut content = Content {
            readers: self.readers.clone(),
            damage: self.damage.clone(),
            buffers: self.body_buffers.clone(),
            buffer: None,
            id: body.id.clone(),
            start: None,
            unread: u32::from(body.first_chunk.is_some())..body.chunks,
            skip: 0,
        };
        let mut start = match &body.first_chunk {
            Some(chunk) => chunk.clone(),
            None => content.read(0).await?,
        };
        let header = start.split_to(header::length(&start));
        if start.len() > LARGE && body.first_chunk.is_none() {
            // The hop may yet keep us waiting, so half of the buffers are left for those that have asked for data.
            let is_plentiful = self.body_buffers.available_permits() > BUFFERS / 2;
            content.buffer = self.body_buffers.clone().try_acquire_owned().ok().filter(|_| is_plentiful).map(Arc::new);
            if content.buffer.is_none() {
                let content = Content { unread: 0..body.chunks, skip: header.len(), ..content };
                return Ok((Bytes::copy_from_slice(&header), content));
            }
        }
        Ok((header, Content { start: Some(start), ..content }))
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
    let chunk = sql.value("SELECT data FROM spool_chunk WHERE id = ?1 AND seq = ?2", params![id, seq])?;
    Some(chunk.ok_or(Error::Missing)?)
        .filter(is_whole)
        .ok_or_else(|| Error::Damaged("a message's text is cut off".into()))
}

/// SQLite does not notice damage to the last page of a long value.
pub fn is_whole(chunk: &Bytes) -> bool {
    chunk.is_empty() || chunk.ends_with(b"\r\n")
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
