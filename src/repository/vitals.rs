//! What only a running relay knows of itself, kept where `status` can read it.

use serde::{Deserialize, Serialize};

use super::Repository;
use super::error::Result;
use super::sql::params;
use crate::clock::Timestamp;
use crate::retry::Name;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vitals {
    pub downgrades: Vec<Downgrade>,
}

/// A host that gets its mail in the clear, since TLS with it fails.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Downgrade {
    pub processor: Name,
    pub is_gateway: bool,
    pub error: String,
}

impl Repository {
    pub async fn post_vitals(&self, vitals: &Vitals) -> Result<()> {
        let (node, text) = (self.node, serde_json::to_string(vitals).ok());
        self.write(move |sql| sql.run("UPDATE spool_node SET vitals = ?2 WHERE id = ?1", params![node, text])).await
    }

    /// Of each relay that has posted any. On SQLite, a relay that was killed leaves its own behind.
    pub async fn vitals(&self) -> Result<Vec<Vitals>> {
        let since = if self.is_shared() { self.clock.now() - Self::LEASE } else { Timestamp::MIN };
        let query = "SELECT vitals FROM spool_node WHERE seen_at > ?1 AND vitals IS NOT NULL ORDER BY id";
        let texts = self.read(move |sql| sql.all(query, params![since], |row| row.get::<String>())).await?;
        Ok(texts.iter().flat_map(|text| serde_json::from_str(text)).collect())
    }
}
