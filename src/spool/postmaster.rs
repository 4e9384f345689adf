//! Telling the postmaster of mail that was given up, and whose sender could not be told.
//!
//! Each dead letter is in one notice at most. A notice that fails is about no sender, so it causes no other.

use std::sync::Arc;

use mail_builder::headers::raw::Raw;

use super::applied::Applied;
use super::bounce_text::{from_relay, relay_header};
use super::new_mail;
use crate::config::Config;
use crate::format::counted;
use crate::mail::{Address, QueueId};
use crate::queue::Row;
use crate::repository::{Key, Repository, Result, Store, Transaction, Urgency};

/// One transaction marks this many dead letters, and holds up new mail meanwhile.
const MOST_COVERED: u32 = 5000;
/// Nobody reads further.
const MOST_LISTED: usize = 50;

/// Queues one notice about the untold dead letters that have none yet.
pub async fn tell_postmaster(repository: &Repository, config: &Arc<Config>) -> Result<Applied> {
    let config = config.clone();
    let now = repository.clock().now();
    let tell = move |transaction: &mut Transaction<'_>| {
        let mut applied = Applied::default();
        let Some(postmasters @ [_, ..]) = config.local.postmaster.as_deref() else { return Ok(applied) };
        let id = QueueId::new(now);
        let keys = transaction.assign_untold(&id, MOST_COVERED)?;
        let Some(first) = keys.first() else { return Ok(applied) };
        let hostname = &config.hostname;
        let mut text = Vec::new();
        relay_header(hostname, &id, now)
            .to(postmasters.iter().map(Address::as_str).collect::<Vec<_>>())
            .subject(format!("Undelivered mail on {hostname}, whose sender could not be told"))
            .header("Auto-Submitted", Raw::new("auto-generated"))
            .text_body(explanation(transaction, hostname, &keys)?)
            .serialize(&mut text);
        if let Some(notice) = from_relay(&config, id, postmasters.to_vec(), &text, now) {
            new_mail::insert(transaction, &notice)?;
            if !notice.captured.is_empty() {
                transaction.note_postmaster_told(&notice.message.id)?;
            }
            applied.add_bounce(&first.id, notice);
        }
        Ok(applied)
    };
    repository.transact(Urgency::Now, tell).await
}

fn explanation(transaction: &mut Transaction<'_>, hostname: &str, keys: &[Key]) -> Result<String> {
    let mut text = format!(
        "This is the mail relay at {hostname}.\n\nMail for {} was given up, and no sender could be told.\n\
         `respool queue cat ID` shows a message, and `respool dead replay ID` sends it again.\n",
        counted(keys.len() as u64, "recipient")
    );
    for key in keys.iter().take(MOST_LISTED) {
        let Some((message, _)) = transaction.message(&key.id)? else { continue };
        let Some(Row::Dead(letter)) = transaction.rows(Store::DeadLetters, std::slice::from_ref(key))?.pop() else {
            continue;
        };
        text += &format!(
            "\nID:      {}\nFrom:    <{}>\nTo:      <{}>\nSubject: {}\nError:   {}\n",
            key.id,
            message.envelope.sender_text(),
            letter.recipient.address,
            message.subject.unwrap_or_default(),
            letter.last_error.unwrap_or_default(),
        );
    }
    if keys.len() > MOST_LISTED {
        text += "\n`respool dead list` shows the rest.\n";
    }
    Ok(text)
}
