//! `destination`.

use super::args::{DestinationArgs, DestinationCommand, Format};
use super::output::{Column, Output, shown};
use crate::admin::Admin;
use crate::format::counted;
use crate::repository::DestinationChange;

const DESTINATIONS: [(&str, Column); 8] = [
    ("processor", ("PROCESSOR", 7)),
    ("destination", ("DESTINATION", 18)),
    ("state", ("STATE", 0)),
    ("queued", ("QUEUED", 0)),
    ("fault", ("FAULT", 5)),
    ("failing_since", ("SINCE", 8)),
    ("next_probe_at", ("PROBE", 6)),
    ("last_error", ("LAST ERROR", 20)),
];

pub async fn destination(admin: &Admin, command: DestinationCommand) -> anyhow::Result<()> {
    match command {
        DestinationCommand::List(format) => list(admin, format).await,
        DestinationCommand::Pause(names) => change(admin, DestinationChange::Pause, "paused", names).await,
        DestinationCommand::Resume(names) => change(admin, DestinationChange::Resume, "resumed", names).await,
        DestinationCommand::Retry(names) => change(admin, DestinationChange::Retry, "retried", names).await,
    }
}

async fn list(admin: &Admin, format: Format) -> anyhow::Result<()> {
    let all = admin.repository.destinations().await?;
    let now = admin.repository.clock().now();
    let mut output = Output::new();
    if format.json {
        all.iter().try_for_each(|(_, row)| output.json(row))?;
    } else if all.is_empty() {
        output.line("No destination has mail or a fault.")?;
    } else {
        let mut rows: Vec<Vec<String>> = Vec::new();
        for (at, mut row) in all {
            // The table gives the time of the next try itself, as `status` does.
            row.set_time("next_probe_at", admin.next_try_at(&at, &row).await?);
            rows.push(DESTINATIONS.map(|(name, _)| shown(&row, name, now)).into());
        }
        output.table(&DESTINATIONS.map(|(_, column)| column), &rows)?;
    }
    Ok(output.flush()?)
}

async fn change(admin: &Admin, change: DestinationChange, done: &str, args: DestinationArgs) -> anyhow::Result<()> {
    let names = if args.names.is_empty() { vec!["*".into()] } else { args.names };
    let changed = admin.change_destinations(change, &names, args.processor.as_deref(), args.dry_run).await?;
    let mut output = Output::new();
    output.line(&format!(
        "{} {}{done}.",
        counted(changed.len() as u64, "destination"),
        if args.dry_run { "would be " } else { "" }
    ))?;
    changed.iter().try_for_each(|name| output.line(&format!("  {name}")))?;
    Ok(output.flush()?)
}
