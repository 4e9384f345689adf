//! The queue in the form of Postfix's `mailq`, which monitoring plug-ins parse.

use std::os::unix::fs::MetadataExt;

use super::output::Output;
use crate::clock::Timestamp;
use crate::config::Loader;
use crate::repository::{Cell, Selection, View, ViewRow};
use crate::sendmail::{folder, user_name};

/// Rows per query. Paging keeps a long queue out of memory.
const PAGE: u32 = 2000;

struct Listing {
    output: Output,
    messages: u64,
    bytes: u64,
    /// The queue id and the reason last printed. Each is printed again only when it changes.
    id: String,
    reason: String,
}

pub async fn list(loader: &Loader) -> anyhow::Result<()> {
    let admin = super::open(loader).await?;
    let mut listing =
        Listing { output: Output::new(), messages: 0, bytes: 0, id: String::new(), reason: String::new() };
    let mut after = None;
    loop {
        let mut page = admin.repository.page(View::Explained, &Selection::default(), after.as_ref(), PAGE).await?;
        page.iter().try_for_each(|(_, row)| listing.recipient(row))?;
        let Some((last, _)) = page.pop() else { break };
        after = Some(last);
    }
    let dropped = folder::entries(&admin.config.sendmail.directory).into_iter().flatten();
    for (_, entry) in dropped.filter(|(stage, _)| stage.is_waiting()) {
        if let (Ok(facts), Some(at)) = (entry.metadata(), folder::written_at(&entry)) {
            listing.message(&format!("{:015X} ", facts.ino()), facts.len(), at, &user_name(facts.uid()))?;
            listing.output.line("(not yet picked up from the sendmail folder)")?;
        }
    }
    Ok(listing.finish()?)
}

impl Listing {
    fn recipient(&mut self, row: &ViewRow) -> std::io::Result<()> {
        if row.text("id") != self.id {
            self.id = row.text("id").into();
            self.reason.clear();
            let mark = match row.text("state") {
                "sending" => '*',
                "held" => '!',
                _ => ' ',
            };
            let size = if let Cell::Number(size) = row.get("size") { size.unsigned_abs() } else { 0 };
            let sender = Some(row.text("sender")).filter(|sender| !sender.is_empty()).unwrap_or("MAILER-DAEMON");
            self.message(
                &format!("{}{mark}", self.id),
                size,
                row.time("received_at").unwrap_or(Timestamp::MIN),
                sender,
            )?;
        }
        if row.text("reason") != self.reason {
            self.reason = row.text("reason").into();
            self.output.line(&format!("({})", if self.reason.is_empty() { "on its way" } else { &self.reason }))?;
        }
        self.output.line(&format!("{:46}{}", "", row.text("recipient")))
    }

    fn message(&mut self, id: &str, size: u64, arrived_at: Timestamp, sender: &str) -> std::io::Result<()> {
        let heading = "----Queue ID---- --Size-- ----Arrival Time---- -Sender/Recipient-------";
        self.output.line(if self.messages == 0 { heading } else { "" })?;
        self.messages += 1;
        self.bytes += size;
        self.output.line(&format!("{id} {size:>7} {}  {sender}", arrived_at.local("%a %b %e %H:%M:%S")))
    }

    fn finish(mut self) -> std::io::Result<()> {
        if self.messages == 0 {
            self.output.line("Mail queue is empty")?;
        } else {
            let plural = if self.messages == 1 { "" } else { "s" };
            self.output.line("")?;
            self.output.line(&format!("-- {} Kbytes in {} Request{plural}.", self.bytes / 1024, self.messages))?;
        }
        self.output.flush()
    }
}
