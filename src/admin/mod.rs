//! The operator's questions and changes, shared by the command line and HTTP. They go straight to
//! the repository, so they need no running relay.

mod bulk;
mod destinations;
mod keygen;
mod oauth_login;
mod status;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use bulk::{Order, Touched};
pub use keygen::{KeyKind, generate_key};
pub use oauth_login::oauth_login;
pub use status::Status;

use crate::config::Config;
use crate::journal::Journal;
use crate::mail::QueueId;
use crate::repository::{self, Content, Repository, Selection, View, ViewRow};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    NotFound(String),
    #[error(transparent)]
    Repository(#[from] repository::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

pub struct Admin {
    pub repository: Arc<Repository>,
    pub config: Arc<Config>,
    /// The relay's, if this is one. If not, a relay logs the changes when it next looks.
    pub journal: Option<Arc<Journal>>,
}

/// All that is known of one message.
#[derive(serde::Serialize)]
pub struct Story {
    pub id: String,
    /// Rows of `queue`, with the `reason` of those that are stuck.
    pub queue: Vec<ViewRow>,
    pub dead_letters: Vec<ViewRow>,
    pub attempts: Vec<ViewRow>,
    /// Recipients that were tried and never delivered, and are neither queued nor kept.
    pub removed: BTreeSet<String>,
}

/// Ids are typed, and read out over the telephone.
pub fn queue_id(text: &str) -> QueueId {
    QueueId::stored(&crate::text::printable(text.trim(), 64).to_ascii_uppercase())
}

impl Admin {
    pub async fn story(&self, id: &QueueId) -> Result<Story> {
        let selection = Selection { ids: vec![id.clone()], ..Selection::default() };
        let rows = async |view: View| -> Result<Vec<ViewRow>> {
            Ok(self.repository.page(view, &selection, None, u32::MAX).await?.into_iter().map(|(_, row)| row).collect())
        };
        let (stuck, mut queue) = (rows(View::Stuck).await?, rows(View::Queue).await?);
        queue.retain(|row| stuck.iter().all(|other| other.text("recipient") != row.text("recipient")));
        let (queue, dead_letters) = ([stuck, queue].concat(), rows(View::Dead).await?);
        let attempts = self.repository.attempts(id).await?;
        let mut removed: BTreeSet<String> = attempts.iter().map(|row| row.text("recipient").to_owned()).collect();
        for row in attempts.iter().filter(|row| row.text("outcome") == "delivered").chain(&queue).chain(&dead_letters) {
            removed.remove(row.text("recipient"));
        }
        let story = Story { id: id.to_string(), queue, dead_letters, attempts, removed };
        if story.queue.is_empty() && story.dead_letters.is_empty() && story.attempts.is_empty() {
            return Err(Error::NotFound(format!(
                "no message has the id {id}; finished mail is forgotten after `history`"
            )));
        }
        Ok(story)
    }

    /// A stored message's header, and the rest of it.
    pub async fn open_message(&self, id: &QueueId) -> Result<(bytes::Bytes, Content)> {
        let Some(body) = self.repository.body(id).await? else {
            return Err(Error::NotFound(format!("no stored message has the id {id}; delivered mail is not kept")));
        };
        Ok(self.repository.open_body(&body).await?)
    }
}
