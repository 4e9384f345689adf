//! Remembers the mail that recent dry runs counted, so that a confirmed change touches only that mail.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::admin::{Counted, Order};
use crate::clock::Timestamp;
use crate::queue::Command;
use crate::repository::Store;

/// Bounds memory. A new preview pushes out the oldest.
const MAX_PREVIEWS: usize = 8;

/// The newest first.
#[derive(Default)]
pub struct Previews(Mutex<VecDeque<Preview>>);

struct Preview {
    store: Store,
    command: Command,
    as_of: Timestamp,
    counted: Arc<Counted>,
}

impl Previews {
    pub fn remember(&self, order: &Order, as_of: Timestamp, counted: Counted) {
        let mut previews = self.0.lock();
        previews.truncate(MAX_PREVIEWS - 1);
        previews.push_front(Preview { store: order.store, command: order.command, as_of, counted: counted.into() });
    }

    pub fn counted(&self, order: &Order, as_of: Timestamp) -> Option<Arc<Counted>> {
        let is_meant = |preview: &&Preview| {
            preview.store == order.store && preview.command == order.command && preview.as_of == as_of
        };
        Some(self.0.lock().iter().find(is_meant)?.counted.clone())
    }
}
