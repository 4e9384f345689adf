//! `queue show` and `dead show`.

use super::args::Show;
use super::output::{Colour, Output, shown};
use crate::admin::{Admin, Story, queue_id};
use crate::clock::Timestamp;
use crate::repository::{Cell, ViewRow};

pub async fn show(admin: &Admin, args: &Show) -> anyhow::Result<()> {
    let story = admin.story(&queue_id(&args.id)).await?;
    let mut output = Output::new();
    if args.format.json {
        output.json(&story)?
    } else {
        tell(&mut output, &story, admin.repository.clock().now())?
    }
    Ok(output.flush()?)
}

/// Nothing is cut to fit here: this is where the operator reads the remote's whole words.
fn tell(output: &mut Output, story: &Story, now: Timestamp) -> std::io::Result<()> {
    let fields = |output: &mut Output, row: &ViewRow, fields: &[(&str, &str)]| -> std::io::Result<()> {
        for (label, column) in fields {
            if *row.get(column) == Cell::Null {
                continue;
            }
            let exact = row.time(column).map(|at| format!(" ({at} UTC)")).unwrap_or_default();
            output.line(&format!("  {label:<13}{}{exact}", shown(row, column, now)))?;
        }
        Ok(())
    };
    output.coloured(Colour::Bold, &format!("Message {}", story.id))?;
    if let Some(row) = story.history.iter().chain(&story.dead_letters).chain(&story.attempts).next() {
        fields(
            output,
            row,
            &[
                ("From", "sender"),
                ("Subject", "subject"),
                ("Message-ID", "message_id"),
                ("Bytes", "size"),
                ("Received", "received_at"),
                ("Client", "client"),
                ("User", "username"),
            ],
        )?;
    }
    for row in &story.queue {
        output.line("")?;
        output.coloured(Colour::Yellow, &format!("To {}: {}", row.text("recipient"), row.text("state")))?;
        let why =
            [("Why", "reason"), ("Processor", "processor"), ("Destination", "destination"), ("Attempts", "attempts")];
        fields(output, row, &why)?;
        fields(
            output,
            row,
            &[("Next try", "next_attempt_at"), ("Gives up", "gives_up_at"), ("First error", "original_error")],
        )?;
    }
    for row in &story.dead_letters {
        output.line("")?;
        output.coloured(Colour::Red, &format!("To {}: dead letter, {}", row.text("recipient"), row.text("cause")))?;
        fields(
            output,
            row,
            &[
                ("Given up", "failed_at"),
                ("Kept by", "processor"),
                ("First error", "original_error"),
                ("Last error", "last_error"),
            ],
        )?;
    }
    let is_dead = |row: &ViewRow| story.dead_letters.iter().any(|dead| dead.text("recipient") == row.text("recipient"));
    for row in story.history.iter().filter(|row| row.time("finished_at").is_some() && !is_dead(row)) {
        let (colour, what) = match row.text("outcome") {
            "delivered" => (Colour::Green, "delivered".into()),
            outcome => (Colour::Red, format!("not delivered, and since deleted or dropped ({outcome})")),
        };
        output.line("")?;
        output.coloured(colour, &format!("To {}: {what}", row.text("recipient")))?;
        fields(output, row, &[("Finished", "finished_at"), ("TLS", "tls")])?;
    }
    for row in story.history.iter().filter(|row| !row.text("rule").is_empty()) {
        output.line("")?;
        output.coloured(Colour::Bold, &format!("Rules for {}", row.text("recipient")))?;
        fields(output, row, &[("Matched", "rule"), ("Written to", "original_recipient")])?;
    }
    if !story.commands.is_empty() {
        output.line("")?;
        output.coloured(Colour::Bold, "Changes")?;
    }
    for row in &story.commands {
        let at = row.time("made_at").unwrap_or(now);
        output.line(&format!("  {at} UTC  {} by the operator: {}", row.text("command"), row.text("recipient")))?;
    }
    output.line("")?;
    output.coloured(Colour::Bold, if story.attempts.is_empty() { "No attempt has been made." } else { "Attempts" })?;
    for row in &story.attempts {
        let at = row.time("attempted_at").unwrap_or(now);
        let outcome = row.text("outcome");
        let remote = match row.text("remote") {
            "" => String::new(),
            remote => format!(" at {remote}"),
        };
        output.line(&format!(
            "  {at} UTC  {outcome:<9}  {}, by {}{remote}",
            row.text("recipient"),
            row.text("processor")
        ))?;
        output.line(&format!("      {}", row.text("reply")))?;
    }
    Ok(())
}
