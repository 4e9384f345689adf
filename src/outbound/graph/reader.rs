//! Reading parts of a message's content, from front to back, with one piece of it in memory.

use std::ops::Range;

use bytes::{Buf, Bytes};

use crate::outbound::error::SendError;
use crate::repository::Content;

pub struct Reader {
    content: Content,
    unread: Bytes,
    /// The position in the content of the first unread byte.
    offset: u64,
}

impl Reader {
    pub fn new(content: &Content) -> Self {
        Self { content: content.clone(), unread: Bytes::new(), offset: 0 }
    }

    /// The next piece of `range`. Pieces end where lines do, unless the range ends first.
    pub async fn next(&mut self, range: &Range<u64>) -> Result<Option<Bytes>, SendError> {
        while self.offset < range.end {
            if self.unread.is_empty() {
                let Some(lines) = self.content.next().await.map_err(SendError::reading)? else { break };
                self.unread = lines;
            }
            let is_before = self.offset < range.start;
            let wanted = if is_before { range.start } else { range.end } - self.offset;
            let count = wanted.min(self.unread.len() as u64);
            self.offset += count;
            if !is_before {
                return Ok(Some(self.unread.split_to(count as usize)));
            }
            self.unread.advance(count as usize);
        }
        Ok(None)
    }

    pub async fn copy(&mut self, range: Range<u64>, output: &mut Vec<u8>) -> Result<(), SendError> {
        while let Some(piece) = self.next(&range).await? {
            output.extend_from_slice(&piece);
        }
        Ok(())
    }
}
