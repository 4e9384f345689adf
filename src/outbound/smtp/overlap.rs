//! Sending the next envelope behind a final dot, without waiting for its reply (RFC 2920 §3.1). To a
//! far hop that makes one round trip a message, not two.
//!
//! After the dot, the connection's writing side goes back to the pool as a connection of its own. Its
//! reading side follows once the result is recorded, so no second body is sent before then.

use std::time::Duration;

use tokio::time::Instant;

/// With a nearer hop there is too little to gain.
const FAR: Duration = Duration::from_millis(5);
/// How long a message waits behind another, and then for its first reply, before it takes another connection.
pub const PATIENCE: Duration = Duration::from_secs(3);
const DISTRUST: Duration = Duration::from_mins(10);

/// What is known of one host.
#[derive(Default)]
pub struct Overlap {
    shortest_round_trip: Option<Duration>,
    standing: Standing,
}

#[derive(Default)]
enum Standing {
    #[default]
    Unknown,
    /// One message at a time finds out, so that a hop that mishandles it holds up few.
    OnTrial(Instant),
    Proven,
    Distrusted(Instant),
}

impl Overlap {
    pub fn note_round_trip(&mut self, took: Duration) {
        self.shortest_round_trip = Some(self.shortest_round_trip.map_or(took, |shortest| shortest.min(took)));
    }

    pub fn is_worthwhile(&self) -> bool {
        self.shortest_round_trip.is_some_and(|shortest| shortest >= FAR) && !self.is_distrusted()
    }

    pub fn is_distrusted(&self) -> bool {
        matches!(self.standing, Standing::Distrusted(since) if since.elapsed() < DISTRUST)
    }

    /// Whether an envelope may go behind a dot now.
    pub fn may_begin(&mut self) -> bool {
        match self.standing {
            Standing::Proven => return true,
            Standing::OnTrial(since) if since.elapsed() < 2 * PATIENCE => return false,
            _ if self.is_distrusted() => return false,
            _ => self.standing = Standing::OnTrial(Instant::now()),
        }
        true
    }

    pub fn note_success(&mut self) {
        if let Standing::OnTrial(_) = self.standing {
            self.standing = Standing::Proven;
        }
    }

    pub fn note_failure(&mut self) {
        self.standing = Standing::Distrusted(Instant::now());
    }
}
