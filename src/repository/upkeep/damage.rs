//! Going on beside damage, and looking at it again when a relay starts.

use crate::mail::QueueId;
use crate::repository::Repository;
use crate::repository::backend::damage::DamageReport;
use crate::repository::backend::error::{Result, blocking};
use crate::repository::backend::sql::{Sql, params};
use crate::repository::backend::writer::Urgency;
use crate::repository::mail::messages;

impl Repository {
    /// Whether damage would keep new mail from being sent.
    pub fn is_crippled(&self) -> bool {
        self.damage.is_crippled()
    }

    /// Notes that damage keeps mail from being sent, so that new mail is refused.
    pub async fn note_crippled(&self) {
        self.damage.cripple().await;
    }

    /// Leaves a damaged message out of all further work. `delivered` are the ordinals of the recipients who have it.
    pub async fn set_aside(&self, id: &QueueId, delivered: &[u32]) -> Result<()> {
        self.damage.set_aside(id, delivered).await
    }

    /// What the relay has found since it started.
    pub async fn damage_report(&self) -> Result<DamageReport> {
        let path = self.backend.damage_file();
        blocking(move || Ok(path.as_deref().map(DamageReport::read).unwrap_or_default())).await
    }

    /// Forgets the damage that the last run found, since the file may have been replaced.
    /// A recipient who already has the mail is removed first, so that it does not go again.
    pub async fn review_damage(&self) -> Result<()> {
        let Some(path) = self.damage.file.clone() else { return Ok(()) };
        let mut still_damaged = Vec::new();
        for (id, ordinal) in self.damage_report().await?.delivered {
            let id = QueueId::stored(&id);
            let key = id.clone();
            let remove = move |sql: &mut dyn Sql| {
                sql.run("DELETE FROM spool_recipient WHERE id = ?1 AND ordinal = ?2", params![key, ordinal])?;
                messages::delete_by_id_if_finished(sql, &key)
            };
            if let Err(error) = self.writer.grouped(Urgency::Now, remove).await {
                still_damaged.push((id, ordinal, error));
            }
        }
        let _ = blocking(move || Ok(std::fs::remove_file(path))).await?;
        for (id, ordinal, error) in still_damaged {
            let _ = self.damage.watch::<()>(Err(error)).await;
            self.damage.set_aside(&id, &[ordinal]).await?;
        }
        Ok(())
    }
}
