//! Single named values, such as the config that the queue is placed by.

use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Sql, params};

impl Repository {
    pub async fn setting(&self, name: &'static str) -> Result<Option<String>> {
        self.read(move |sql| sql.value("SELECT value FROM spool_setting WHERE name = ?1", params![name])).await
    }

    pub async fn set(&self, name: &'static str, value: String) -> Result<()> {
        self.write(move |sql| set(sql, name, &value)).await
    }
}

pub fn set(sql: &mut dyn Sql, name: &str, value: &str) -> Result<()> {
    sql.run(
        "INSERT INTO spool_setting AS s (name, value) VALUES (?1, ?2)
         ON CONFLICT (name) DO UPDATE SET value = ?2 WHERE s.value <> ?2",
        params![name, value],
    )
}
