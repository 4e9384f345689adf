//! Which dead letters died without their sender being told. `status` shows these until they are gone.

use crate::config::{Ending, HookEvent};
use crate::mail::{Envelope, MailSource, QueueId};
use crate::queue::{Context, DeadLetter, GiveUp};
use crate::repository::{Result, Transaction};

/// For a recipient that has just become a dead letter.
pub fn note_dead_letter(transaction: &mut Transaction<'_>, context: Context<'_>, letter: &DeadLetter) -> Result<()> {
    let Context { config, message, .. } = context;
    if letter.cause == GiveUp::Operator {
        return Ok(());
    }
    if message.envelope.is_bounce() {
        return note_failed_bounce(transaction, &message.id, letter);
    }
    let ending = config.endings.get(&letter.processor).unwrap_or(&Ending::DEFAULT);
    let should_be_told = ending.bounce && letter.recipient.wants().failure;
    if should_be_told && message.envelope.sender.is_none() && is_from_this_machine(&message.envelope) {
        transaction.mark_untold(&message.id, letter.ordinal)?;
    }
    Ok(())
}

/// For a bounce that tells of a failure. If the failed mail is dropped, the bounce is all that is left of it.
pub fn note_bounce(
    transaction: &mut Transaction<'_>,
    context: Context<'_>,
    bounce: &QueueId,
    is_kept: bool,
) -> Result<()> {
    if is_kept {
        return transaction.set_bounce_about(bounce, &context.message.id);
    }
    // With no dead letter, nothing can note that a hook has taken the event, so it is taken on trust.
    if context.config.hooks_for(HookEvent::Failed).next().is_some() {
        return Ok(());
    }
    transaction.set_bounce_about(bounce, bounce)
}

fn note_failed_bounce(transaction: &mut Transaction<'_>, bounce: &QueueId, letter: &DeadLetter) -> Result<()> {
    match transaction.bounce_about(bounce)? {
        Some(about) if about == *bounce => transaction.mark_untold(bounce, letter.ordinal),
        Some(about) => transaction.mark_untold_by_bounce(&about, bounce),
        None => Ok(()),
    }
}

/// Mail from `<>` that came from elsewhere is another server's bounce, and nobody is owed word of it.
fn is_from_this_machine(envelope: &Envelope) -> bool {
    envelope.source == MailSource::Sendmail || envelope.client.is_some_and(|client| client.is_loopback())
}
