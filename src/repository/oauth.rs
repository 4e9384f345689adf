//! OAuth2 tokens. They are kept here so that a rotated one survives a restart and is shared by
//! a cluster. No view shows them.

use std::time::Duration;

use super::error::Result;
use super::sql::{Sql, params};
use super::{Repository, destinations};
use crate::clock::Timestamp;
use crate::config::Secret;
use crate::retry::Name;

#[derive(Clone)]
pub struct Tokens {
    pub refresh: Option<Secret>,
    pub access: Option<Secret>,
    pub renew_at: Timestamp,
}

pub enum Grant {
    Access(Secret, Timestamp),
    /// The caller is the one to refresh, with this refresh token if one was saved.
    Refresh(Option<Secret>),
    /// Another relay is refreshing.
    Wait,
}

impl Repository {
    /// Gives the saved access token, unless it is old or is the one just `refused`. Tokens that
    /// stem from another `origin`, that is another config, are dropped.
    pub async fn grant(
        &self,
        processor: &Name,
        origin: &str,
        refused: Option<Secret>,
        lease: Duration,
    ) -> Result<Grant> {
        let (processor, origin, clock) = (processor.clone(), origin.to_owned(), self.clock.clone());
        self.write(move |sql| {
            let now = clock.now();
            start_from(sql, &processor, &origin)?;
            let query = "SELECT refresh_token, access_token, renew_at, refreshing_until FROM spool_oauth WHERE processor = ?1 /*pg FOR UPDATE */";
            let saved = sql.first(query, params![processor], |row| {
                let mut secret = || row.get::<Option<String>>().map(|text| text.map(Secret::new));
                Ok((Tokens { refresh: secret()?, access: secret()?, renew_at: row.get()? }, row.get::<Timestamp>()?))
            })?;
            match saved {
                Some((Tokens { access: Some(access), renew_at, .. }, _)) if renew_at > now && Some(&access) != refused.as_ref() => {
                    Ok(Grant::Access(access, renew_at))
                }
                Some((_, refreshing_until)) if refreshing_until > now => Ok(Grant::Wait),
                saved => {
                    sql.run("UPDATE spool_oauth SET refreshing_until = ?2 WHERE processor = ?1", params![processor, now + lease])?;
                    Ok(Grant::Refresh(saved.and_then(|(tokens, _)| tokens.refresh)))
                }
            }
        })
        .await
    }

    /// Ends a refresh. With no new refresh token, the saved one stays.
    pub async fn save_tokens(&self, processor: &Name, origin: &str, tokens: Tokens) -> Result<()> {
        let (processor, origin) = (processor.clone(), origin.to_owned());
        self.write(move |sql| save(sql, &processor, &origin, &tokens)).await
    }

    /// Saves the tokens of a new login, and has the processor tried again at once.
    pub async fn save_login(&self, processor: &Name, origin: &str, tokens: Tokens) -> Result<()> {
        let (processor, origin, now) = (processor.clone(), origin.to_owned(), self.clock.now());
        self.write_and_announce(move |sql| {
            start_from(sql, &processor, &origin)?;
            save(sql, &processor, &origin, &tokens)?;
            destinations::forgive(sql, &processor, now)
        })
        .await
    }
}

fn start_from(sql: &mut dyn Sql, processor: &Name, origin: &str) -> Result<()> {
    sql.run("DELETE FROM spool_oauth WHERE processor = ?1 AND origin <> ?2", params![processor, origin])?;
    sql.run(
        "INSERT INTO spool_oauth (processor, origin) VALUES (?1, ?2) ON CONFLICT DO NOTHING",
        params![processor, origin],
    )
}

fn save(sql: &mut dyn Sql, processor: &Name, origin: &str, tokens: &Tokens) -> Result<()> {
    sql.run(
        "UPDATE spool_oauth SET refresh_token = coalesce(?3, refresh_token), access_token = ?4, renew_at = ?5, refreshing_until = 0
         WHERE processor = ?1 AND origin = ?2",
        params![processor, origin, tokens.refresh.as_ref().map(Secret::reveal), tokens.access.as_ref().map(Secret::reveal), tokens.renew_at],
    )
}
