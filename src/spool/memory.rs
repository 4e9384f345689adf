//! The memory that all mail on its way in shares.
//!
//! Each message may hold a little. One that gets no buffer for more stores smaller pieces, so it
//! never waits for another message, and half-received ones cannot block each other.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// What any message may hold of its text, and of its envelope.
pub const OWN_SHARE: usize = 8 * 1024;
/// Each is for a piece of full size, with what is being read behind it.
const BUFFERS: usize = 32;
/// A header is stored whole, so a long one has to wait for one of these.
const HEADER_BUFFERS: usize = 16;
const MAX_WAIT_FOR_HEADER: Duration = Duration::from_mins(1);
const ENVELOPE_SHARES: usize = 1024;

pub struct Memory {
    buffers: Arc<Semaphore>,
    header_buffers: Arc<Semaphore>,
    envelope_shares: Arc<Semaphore>,
}

/// What one envelope holds beyond its own share.
#[derive(Default)]
pub struct EnvelopeRoom(Vec<OwnedSemaphorePermit>);

impl Memory {
    pub(super) fn new() -> Self {
        let [buffers, header_buffers, envelope_shares] =
            [BUFFERS, HEADER_BUFFERS, ENVELOPE_SHARES].map(|count| Arc::new(Semaphore::new(count)));
        Self { buffers, header_buffers, envelope_shares }
    }

    pub(super) fn buffer(&self) -> Option<OwnedSemaphorePermit> {
        self.buffers.clone().try_acquire_owned().ok()
    }

    pub(super) async fn header_buffer(&self) -> Option<OwnedSemaphorePermit> {
        tokio::time::timeout(MAX_WAIT_FOR_HEADER, self.header_buffers.clone().acquire_owned()).await.ok()?.ok()
    }

    /// Whether an envelope that has this many bytes may grow.
    pub fn fit_envelope(&self, room: &mut EnvelopeRoom, bytes: usize) -> bool {
        let needed = bytes / OWN_SHARE;
        room.0.truncate(needed);
        if room.0.len() < needed {
            room.0.extend(self.envelope_shares.clone().try_acquire_owned());
        }
        room.0.len() == needed
    }
}
