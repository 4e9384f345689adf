//! Domains' MTA-STS policies. They are kept here so that neither a restart nor another node forgets one.

use crate::clock::Timestamp;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::params;
use crate::retry::Name;

#[derive(Clone)]
pub struct StoredPolicy {
    pub id: String,
    pub text: String,
    pub fetched_at: Timestamp,
    pub expires_at: Timestamp,
}

impl Repository {
    pub async fn policy_of(&self, domain: &Name) -> Result<Option<StoredPolicy>> {
        let query = "SELECT policy_id, policy, fetched_at, expires_at FROM spool_policy WHERE domain = ?1";
        let domain = domain.clone();
        self.read(move |sql| {
            sql.first(query, params![domain], |row| {
                Ok(StoredPolicy { id: row.get()?, text: row.get()?, fetched_at: row.get()?, expires_at: row.get()? })
            })
        })
        .await
    }

    pub async fn save_policy(&self, domain: &Name, policy: StoredPolicy) -> Result<()> {
        let domain = domain.clone();
        self.write(move |sql| {
            sql.run(
                "INSERT INTO spool_policy (domain, policy_id, policy, fetched_at, expires_at) VALUES (?1, ?2, ?3, ?4, ?5)
                 ON CONFLICT (domain) DO UPDATE SET policy_id = ?2, policy = ?3, fetched_at = ?4, expires_at = ?5",
                params![domain, policy.id, policy.text, policy.fetched_at, policy.expires_at],
            )
        })
        .await
    }
}
