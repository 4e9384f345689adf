//! Sending on the mail for this machine that was held, once an alias or `postmaster` says who gets it.
//!
//! A recipient's address never changes, so each held row is replaced by new rows. The rules are not asked again.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::applied::Applied;
use super::draft::queue_rows;
use super::history;
use crate::clock::Timestamp;
use crate::config::Config;
use crate::mail::{Address, LocalNames, QueueId, Recipient};
use crate::queue::{Context, Hold, QueuedRecipient, Row, Unresolved};
use crate::repository::{HeldAddress, Repository, Result, Transaction, Urgency, blocking};
use crate::rules::{self, Addressee, FullName, RuleEffects, Target, TargetKind};

/// A transaction ends once it has this many messages or new recipients. It holds up new mail, so it is kept short.
const BATCH: u32 = 100;

/// Sends on one batch. `None` if no held mail can go on.
pub async fn send_on_local_mail(repository: &Repository, config: &Arc<Config>) -> Result<Option<Applied>> {
    let mut after = None;
    while let Some(held) = repository.next_held_address(after).await? {
        after = Some(held.clone());
        let config = config.clone();
        let check = {
            let config = config.clone();
            let HeldAddress { address, reason, unresolved } = held.clone();
            move || Ok(new_targets(&config, &Recipient::plain(address), unresolved, &reason).is_some())
        };
        if !blocking(check).await? {
            continue;
        }
        let now = repository.clock().now();
        let send_on = move |transaction: &mut Transaction<'_>| {
            let mut applied = Applied::default();
            for id in transaction.messages_held_for(&held, BATCH)? {
                if applied.waiting.len() < BATCH as usize {
                    readdress(transaction, &config, &id, now, &mut applied)?;
                }
            }
            Ok(applied)
        };
        let applied = repository.transact(Urgency::Now, send_on).await?;
        if applied.found > 0 {
            return Ok(Some(applied));
        }
    }
    Ok(None)
}

/// `None` while this recipient's mail would still be held for the same `reason`.
fn new_targets(config: &Config, old: &Recipient, unresolved: Unresolved, reason: &str) -> Option<Vec<Target>> {
    // `hostname` may have changed since, and each node of a cluster has its own.
    let written = match unresolved {
        Unresolved::User => Address::stored(format!("{}@{}", old.address.local_part(), LocalNames::OF_BARE_NAME)),
        Unresolved::Alias => old.address.clone(),
    };
    let by_now = config.local.names.complete(written.clone());
    let recipient = Recipient { address: written, ..old.clone() };
    let targets = rules::expand_or_hold(&config.local, &recipient, FullName::IsLocalUser);
    let same = TargetKind::Held(reason.replace(old.address.as_str(), by_now.as_str()));
    let is_unchanged = targets.iter().any(|target| target.recipient.address == by_now && target.kind == same);
    if is_unchanged { None } else { Some(targets) }
}

fn readdress(
    transaction: &mut Transaction<'_>,
    config: &Config,
    id: &QueueId,
    now: Timestamp,
    applied: &mut Applied,
) -> Result<()> {
    let held = transaction.lock_local_rows(id)?;
    transaction.lock_message(id)?;
    let Some((message, body)) = transaction.message(id)? else { return Ok(()) };
    let all = transaction.all_recipients(id)?;
    let ordinal = all.iter().map(|(ordinal, recipient, _)| ordinal + recipient.count_ordinals()).max().unwrap_or(0);
    let mut served: HashSet<String> =
        all.iter().filter(|(.., is_served)| *is_served).map(|(_, recipient, _)| recipient.address.mailbox()).collect();
    let mut new: BTreeMap<String, Addressee> = BTreeMap::new();
    let mut removed = 0;
    for old in held {
        let Some(unresolved) = old.hold.as_ref().and_then(Hold::unresolved) else { continue };
        let reason = old.progress.last_error.as_deref().unwrap_or_default();
        let Some(targets) = new_targets(config, &old.recipient, unresolved, reason) else { continue };
        served.remove(&old.recipient.address.mailbox());
        let mut addressees = addressees_of(&old, targets);
        addressees.retain(|addressee| !served.contains(&addressee.recipient.address.mailbox()));
        if addressees.is_empty() {
            history::note_superseded(transaction, Context { config, message: &message, now }, &old)?;
        }
        for addressee in addressees {
            match new.entry(addressee.recipient.address.mailbox()) {
                Entry::Occupied(mut known) => known.get_mut().recipient.merge(addressee.recipient),
                Entry::Vacant(free) => drop(free.insert(addressee)),
            }
        }
        transaction.replace_row(id, &Row::Queued(old), &Row::Gone)?;
        removed += 1;
    }
    let rows = queue_rows(new.into_values().collect(), ordinal, config, &message.envelope, now);
    transaction.add_to_recipient_count(id, rows.len() as i64 - removed as i64)?;
    rows.iter().try_for_each(|row| transaction.insert_recipient(id, row))?;
    applied.found += removed;
    applied.waiting.extend(rows.into_iter().filter(QueuedRecipient::is_waiting));
    transaction.delete_message_if_finished(&body)
}

/// They inherit what the rules gave the held recipient.
fn addressees_of(old: &QueuedRecipient, targets: Vec<Target>) -> Vec<Addressee> {
    let held_by = if let Some(Hold::Local { then_by, .. }) = &old.hold { then_by.clone() } else { None };
    let inherit = |addressee: Addressee| Addressee { held_by: held_by.clone(), priority: old.priority, ..addressee };
    RuleEffects::without_rules(targets).addressees.into_iter().map(inherit).collect()
}
