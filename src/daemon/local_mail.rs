//! The relay's tasks for alias and list files, and for the postmaster.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Daemon;

/// With the time that a file must have settled for, a change is in force within a second.
const LOOK_AT_LISTS: Duration = Duration::from_millis(100);
const LOOK_AT_MAIL: Duration = Duration::from_millis(500);
/// Failures within this time share a notice. It doubles while they keep coming, so that a flood makes few notices.
const FIRST_GATHERING: Duration = Duration::from_secs(5);
const LONGEST_GATHERING: Duration = Duration::from_mins(30);

impl Daemon {
    pub(super) async fn keep_reading_lists(self: Arc<Self>) {
        let mut configs = self.config.subscribe();
        while let Ok(config) = configs.wait_for(|config| !config.lists.is_empty()).await.map(|config| config.clone()) {
            sleep(LOOK_AT_LISTS).await;
            let now = Instant::now();
            let refresh_all = move || {
                let refreshed =
                    config.lists.iter().filter_map(|list| Some((list.path().to_owned(), list.refresh(now)?)));
                refreshed.collect::<Vec<_>>()
            };
            for (path, refreshed) in tokio::task::spawn_blocking(refresh_all).await.unwrap_or_default() {
                match refreshed {
                    Ok(warnings) => {
                        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                        tracing::info!(file = %path.display(), "loaded a changed file");
                        self.scheduler.follow_lists();
                    }
                    Err(error) => tracing::error!(error, "a changed file is bad, so its old contents stay in force"),
                }
            }
        }
    }

    pub(super) async fn keep_sending_on_local_mail(self: Arc<Self>) {
        loop {
            let started = Instant::now();
            // The mail stays held, and `status` goes on saying so.
            let _ = self.scheduler.send_on_local_mail().await;
            // Mail may be held for very many names, and looking at them must not keep a core busy.
            sleep((started.elapsed() * 20).clamp(LOOK_AT_MAIL, Duration::from_mins(1))).await;
        }
    }

    pub(super) async fn keep_telling_postmaster(self: Arc<Self>) {
        let mut gathering = FIRST_GATHERING;
        let mut told_at = Instant::now();
        loop {
            sleep(LOOK_AT_MAIL).await;
            let has_postmaster = self.config().local.postmaster.as_ref().is_some_and(|all| !all.is_empty());
            if !has_postmaster || !self.repository.has_unreported_mail().await.unwrap_or(false) {
                continue;
            }
            if told_at.elapsed() > gathering {
                gathering = FIRST_GATHERING;
            }
            sleep(gathering).await;
            // After an error the mail is still untold, and the next round tries again.
            if self.scheduler.tell_postmaster().await.is_ok() {
                told_at = Instant::now();
                gathering = LONGEST_GATHERING.min(gathering * 2);
            }
        }
    }
}
