//! OAuth2 tokens. They are kept here so that a rotated one survives a restart and is shared by
//! a cluster. No view shows them.

use std::time::Duration;

use super::destinations;
use crate::clock::Timestamp;
use crate::config::Secret;
use crate::repository::Repository;
use crate::repository::backend::error::Result;
use crate::repository::backend::sql::{Sql, params};
use crate::retry::Name;

#[derive(Clone, PartialEq)]
pub struct RefreshToken {
    pub token: Secret,
    /// It was got without the client's secret or certificate. `None` if that is not known.
    pub is_public: Option<bool>,
}

#[derive(Clone)]
pub struct Tokens {
    pub refresh: Option<RefreshToken>,
    pub access: Option<Secret>,
    pub renew_at: Timestamp,
}

pub enum Grant {
    Access(Secret, Timestamp),
    /// The caller is the one to refresh, with this refresh token if one was saved.
    Refresh(Option<RefreshToken>),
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
        let processor = processor.clone();
        let origin = origin.to_owned();
        let clock = self.clock.clone();
        self.write(move |sql| {
            let now = clock.now();
            start_from(sql, &processor, &origin)?;
            let query = format!(
                "SELECT refresh_token, is_public, access_token, renew_at, refreshing_until FROM spool_oauth
                 WHERE processor = ?1 {}",
                sql.dialect().for_update()
            );
            let saved = sql.first(&query, params![processor], |row| {
                let token = row.get::<Option<String>>()?;
                let is_public = row.get::<Option<i64>>()?.map(|flag| flag != 0);
                let refresh = token.map(|token| RefreshToken { token: Secret::new(token), is_public });
                let access = row.get::<Option<String>>()?.map(Secret::new);
                Ok((Tokens { refresh, access, renew_at: row.get()? }, row.get::<Timestamp>()?))
            })?;
            match saved {
                Some((Tokens { access: Some(access), renew_at, .. }, _))
                    if renew_at > now && Some(&access) != refused.as_ref() =>
                {
                    Ok(Grant::Access(access, renew_at))
                }
                Some((_, refreshing_until)) if refreshing_until > now => Ok(Grant::Wait),
                saved => {
                    sql.run(
                        "UPDATE spool_oauth SET refreshing_until = ?2 WHERE processor = ?1",
                        params![processor, now + lease],
                    )?;
                    Ok(Grant::Refresh(saved.and_then(|(tokens, _)| tokens.refresh)))
                }
            }
        })
        .await
    }

    /// Ends a refresh. With no new refresh token, the saved one stays.
    pub async fn save_tokens(&self, processor: &Name, origin: &str, tokens: Tokens) -> Result<()> {
        let processor = processor.clone();
        let origin = origin.to_owned();
        self.write(move |sql| save(sql, &processor, &origin, &tokens)).await
    }

    /// False if it had none. The processor is tried again at once, with whatever its config offers.
    pub async fn forget_tokens(&self, processor: &Name) -> Result<bool> {
        let processor = processor.clone();
        let now = self.clock.now();
        self.write_and_announce(move |sql| {
            let query =
                "DELETE FROM spool_oauth WHERE processor = ?1 AND coalesce(refresh_token, access_token) IS NOT NULL";
            let had_tokens = sql.change(query, params![processor])? > 0;
            destinations::forgive(sql, &processor, now).map(|()| had_tokens)
        })
        .await
    }

    /// Saves the tokens of a new login, and has the processor tried again at once.
    pub async fn save_login(&self, processor: &Name, origin: &str, tokens: Tokens) -> Result<()> {
        let processor = processor.clone();
        let origin = origin.to_owned();
        let now = self.clock.now();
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
    let refresh = tokens.refresh.as_ref().map(|refresh| refresh.token.reveal());
    let is_public = tokens.refresh.as_ref().and_then(|refresh| refresh.is_public).map(i64::from);
    sql.run(
        "UPDATE spool_oauth SET refresh_token = coalesce(?3, refresh_token), is_public = coalesce(?6, is_public),
             access_token = ?4, renew_at = ?5, refreshing_until = 0
         WHERE processor = ?1 AND origin = ?2",
        params![processor, origin, refresh, tokens.access.as_ref().map(Secret::reveal), tokens.renew_at, is_public],
    )
}
