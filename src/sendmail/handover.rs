//! Giving a dropped message to the spool, as an SMTP client would. What is refused goes back to its sender.

use std::io::{self, SeekFrom};

use tokio::io::{AsyncReadExt, AsyncSeekExt};

use super::drop_file::Dropped;
use crate::config::Config;
use crate::mail::{Envelope, Recipient};
use crate::spool::{MAX_HEADER, Origin, Refusal, Spool};

pub enum Outcome {
    Done,
    /// With the reply that an SMTP client would have got.
    Deferred(String),
}

struct Message {
    file: tokio::fs::File,
    start: u64,
    size: u64,
}

/// Unless it `may_wait`, a rule's deferral counts as a rejection.
pub async fn submit(
    spool: &Spool,
    config: &Config,
    dropped: Dropped,
    user: &str,
    may_wait: bool,
) -> io::Result<Outcome> {
    let no_envelope = || io::Error::new(io::ErrorKind::InvalidData, "its envelope has a bad address");
    let (envelope, recipients) = dropped.request.envelope(user, &config.hostname).ok_or_else(no_envelope)?;
    let (mut accepted, mut refused) = (Vec::new(), Vec::new());
    for recipient in recipients {
        accepted.push(recipient);
        match spool.rejection_of_last(&envelope, &accepted) {
            Some(rejection) if may_wait && rejection.reply.starts_with('4') => {
                return Ok(Outcome::Deferred(rejection.reply));
            }
            Some(rejection) => refused.extend(accepted.pop().map(|recipient| (recipient, rejection.reply.clone()))),
            None => {}
        }
    }
    let mut message = Message {
        file: dropped.file.into(),
        start: dropped.message.start,
        size: dropped.message.end - dropped.message.start,
    };
    for (index, some) in accepted.chunks(config.limits.recipients).enumerate() {
        let origin = Origin::Local { uid: dropped.owner };
        let Err(refusal) = message.store(spool, origin, &envelope, some).await? else { continue };
        let reply = refusal.to_string();
        // Waiting for a rule would send the recipients before these their mail again and again.
        let is_final = matches!(refusal, Refusal::Rule(_)) && (index > 0 || !may_wait);
        if reply.starts_with('4') && !is_final {
            return Ok(Outcome::Deferred(reply));
        }
        refused.extend(some.iter().map(|recipient| (recipient.clone(), reply.clone())));
    }
    if let Some((_, reply)) = refused.first() {
        tracing::info!(user, recipients = refused.len(), reply, "refused");
        let start = message.read_start().await?;
        if let Err(refusal) = spool.return_refused(envelope, &start, message.size, refused).await {
            return Ok(Outcome::Deferred(refusal.to_string()));
        }
    }
    Ok(Outcome::Done)
}

impl Message {
    async fn store(
        &mut self,
        spool: &Spool,
        origin: Origin,
        envelope: &Envelope,
        to: &[Recipient],
    ) -> io::Result<Result<(), Refusal>> {
        let mut submission = spool.begin(origin, envelope.clone(), to.to_vec());
        submission.expect(self.size);
        self.file.seek(SeekFrom::Start(self.start)).await?;
        let mut rest = (&mut self.file).take(self.size);
        while rest.limit() > 0 && submission.refusal().is_none() {
            let mut piece = Vec::with_capacity(submission.room());
            if rest.read_buf(&mut piece).await? == 0 {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not whole"));
            }
            submission.write(&piece);
            submission.flush().await;
        }
        Ok(submission.commit().await.map(drop))
    }

    async fn read_start(&mut self) -> io::Result<Vec<u8>> {
        let mut start = Vec::new();
        self.file.seek(SeekFrom::Start(self.start)).await?;
        (&mut self.file).take(self.size.min(MAX_HEADER as u64)).read_to_end(&mut start).await?;
        Ok(start)
    }
}
