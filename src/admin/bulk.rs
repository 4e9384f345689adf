//! Changes to any amount of mail, made in batches.

use std::sync::Arc;

use std::time::Duration;

use tokio::time::Instant;

use super::{Admin, Error, Result};
use crate::mail::QueueId;
use crate::queue::{Command, Input};
use crate::repository::{Applied, Key, Revision, Selection, Store, View};
use crate::retry::Name;
use crate::spool;

const BATCH: u32 = 250;

/// What the operator wants done.
#[derive(Clone, Debug)]
pub struct Order {
    pub store: Store,
    pub command: Command,
    /// For a replay that is not to go by the routes.
    pub processor: Option<String>,
    pub is_dry_run: bool,
}

impl Order {
    pub fn view(&self) -> View {
        match self.store {
            Store::Queue => View::Queue,
            Store::DeadLetters => View::Dead,
        }
    }
}

/// Counts of recipients.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Touched {
    pub changed: u64,
    /// Selected, but in a state that the change does not apply to.
    pub skipped: u64,
    /// Changed while being sent, so they may still arrive.
    pub sending: u64,
}

impl Admin {
    /// An empty selection means all mail. `progress` hears the totals after each batch.
    pub async fn change(
        &self,
        order: &Order,
        selection: &Selection,
        mut progress: impl FnMut(Touched),
    ) -> Result<Touched> {
        let processor = order.processor.as_deref().map(|name| self.smtp_named(name)).transpose()?;
        self.refuse_unknown_ids(order, &selection.ids).await?;
        // Mail that comes meanwhile, such as the reports that this causes, was not meant.
        let end = QueueId::floor(self.repository.clock().now() + Duration::from_millis(1));
        let (mut touched, mut after) = (Touched::default(), None);
        loop {
            let page = self.repository.page(order.view(), selection, after.as_ref(), BATCH).await?;
            let is_meant = |key: &Key| key.id < end || !selection.ids.is_empty() || !selection.keys.is_empty();
            let keys: Vec<Key> = page.into_iter().map(|(key, _)| key).filter(is_meant).collect();
            let Some(last) = keys.last() else { return Ok(touched) };
            after = Some(last.clone());

            let (selected, started) = (keys.len() as u64, Instant::now());
            let applied = self.apply(order, processor.clone(), keys).await?;
            touched.changed += applied.changed;
            touched.sending += applied.in_flight;
            touched.skipped += selected.saturating_sub(applied.changed);
            progress(touched);
            if selected == u64::from(BATCH) && !order.is_dry_run {
                // The relay gets the write lock for at least half of the time.
                tokio::time::sleep(started.elapsed()).await;
            }
        }
    }

    pub fn smtp_named(&self, name: &str) -> Result<Name> {
        self.config.smtp_named(name).map(|smtp| smtp.name().clone()).map_err(|error| Error::Usage(error.to_string()))
    }

    async fn refuse_unknown_ids(&self, order: &Order, ids: &[QueueId]) -> Result<()> {
        for id in ids {
            let alone = Selection { ids: vec![id.clone()], ..Selection::default() };
            if self.repository.count(order.view(), &alone).await? == 0 {
                let place = if order.store == Store::DeadLetters { "among the dead letters" } else { "in the queue" };
                return Err(Error::NotFound(format!("no message {place} has the id {id}; nothing was changed")));
            }
        }
        Ok(())
    }

    async fn apply(&self, order: &Order, processor: Option<Name>, keys: Vec<Key>) -> Result<Applied> {
        let input = Input::Operator { command: order.command, processor };
        let is_logged = self.journal.is_some();
        let revision = Revision { store: order.store, keys, input: Arc::new(move |_| input.clone()), is_logged };
        if order.is_dry_run {
            return Ok(self.repository.preview(revision, self.config.clone()).await?);
        }
        let applied = self.repository.revise(revision, &spool::terms(self.config.clone())).await?;
        // No relay may be running to do it.
        self.repository.fold_tallies().await?;
        if let Some(journal) = &self.journal {
            journal.note_command(&applied, &self.config);
        }
        Ok(applied)
    }
}
