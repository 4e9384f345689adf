//! `salvage`.

use std::path::PathBuf;

use super::args::Format;
use super::output::{Output, remark};
use super::usage;
use crate::config::{Loader, Location, Secrets};
use crate::format::counted;
use crate::repository::{self, Salvage};

pub async fn run(loader: &Loader, to: PathBuf, format: Format) -> anyhow::Result<()> {
    let Location::Sqlite(from) = loader.load(Secrets::Skip)?.repository else {
        return Err(usage("salvage reads a SQLite file; restore a damaged PostgreSQL database from its backups"));
    };
    let source = from.clone();
    let target = to.clone();
    let Salvage { messages, lost, damaged_tables } =
        tokio::task::spawn_blocking(move || repository::salvage(&source, &target)).await??;

    let mut output = Output::new();
    for loss in &lost {
        if format.json {
            output.json(loss)?;
            continue;
        }
        let known = [("from", &loss.sender), ("to", &loss.recipients), ("subject", &loss.subject)];
        let known = known.into_iter().filter_map(|(label, text)| Some(format!("; {label} {}", text.as_ref()?)));
        output.line(&format!("Lost: {} ({} unreadable){}", loss.id, loss.lost, known.collect::<String>()))?;
    }
    output.flush()?;
    if !damaged_tables.is_empty() {
        remark(&format!("Some rows of {} could not be read.", damaged_tables.join(", ")));
    }
    let from = from.display();
    let to = to.display();
    remark(&format!("Copied {} to {to}; {} lost.", counted(messages, "message"), lost.len()));
    remark(&format!("Move {from} and the files named {from}-* away, put {to} in its place, and start the relay."));
    Ok(())
}
