//! Commands that are run once: `hash-password`, `dkim keygen`, `oauth login` and `migrate`.

use std::fs::OpenOptions;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::output::{Output, ProgressLine, remark};
use super::{args, usage};
use crate::admin;
use crate::clock::Clock;
use crate::config::{Loader, Location, Secrets};
use crate::format::counted;
use crate::mail::dns_name;
use crate::outbound::Setup;
use crate::repository::{Repository, Role};

/// In bytes. Bounds what is read from a pipe.
const MAX_PASSWORD: usize = 1024;

pub fn hash_password() -> anyhow::Result<()> {
    let mut line = String::new();
    if io::stdin().is_terminal() {
        line = rpassword::prompt_password("Password: ")?;
        ensure!(line == rpassword::prompt_password("Again: ")?, "the two differ");
    } else {
        io::stdin().lock().take(2 * MAX_PASSWORD as u64).read_line(&mut line).context("cannot read the password")?;
    }
    let password = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    if password.is_empty() || password.len() > MAX_PASSWORD {
        return Err(usage(format!("the password must have from 1 to {MAX_PASSWORD} bytes")));
    }
    Ok(writeln!(io::stdout(), "{}", crate::inbound::hash_password(password)?)?)
}

pub fn dkim_keygen(args: &args::Keygen) -> anyhow::Result<()> {
    let name = |text: &str| dns_name(text).ok_or_else(|| usage(format!("{text:?} is not a DNS name")));
    let domain = name(&args.domain)?;
    let selector = name(&args.selector)?;
    let path = std::path::absolute(args.key.clone().unwrap_or_else(|| format!("{selector}.{domain}.pem").into()))?;
    let (pem, record) = admin::generate_key(args.algorithm)?;
    // Overwriting a key that is in use would break every signature until DNS caught up.
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
    file.and_then(|mut file| file.write_all(pem.as_bytes()))
        .with_context(|| format!("cannot write the key {}", path.display()))?;

    remark("Publish this DNS record:");
    // One string in a TXT record holds at most 255 bytes.
    let strings: Vec<String> =
        record.as_bytes().chunks(255).map(|part| format!("\"{}\"", String::from_utf8_lossy(part))).collect();
    writeln!(io::stdout(), "{selector}._domainkey.{domain}. IN TXT {}", strings.join(" "))?;
    let config = format!(
        "\nThen add this to the config:\n[[dkim]]\ndomain = {domain:?}\nselector = {selector:?}\nkey = {path:?}"
    );
    config.lines().for_each(remark);
    Ok(())
}

pub async fn oauth_login(loader: &Loader, processor: &str, port: Option<u16>) -> anyhow::Result<()> {
    let config = Arc::new(loader.load(Secrets::Read)?);
    let setup = Setup::load(&config)?;
    let name = config.smtp_named(processor)?.name();
    let repository = Repository::open(&config.repository, Role::Installer, Clock::default()).await?;
    let tell = |text: &str| {
        let mut output = Output::new();
        let _ = text.lines().try_for_each(|line| output.line(line));
        let _ = output.flush();
    };
    admin::oauth_login(&setup, name, &repository, port, &tell).await?;
    tell(&format!("Logged in. The token is kept in {}; try it with `respool probe {name}`.", repository.name()));
    Ok(())
}

pub async fn oauth_logout(admin: &admin::Admin, processor: &str) -> anyhow::Result<()> {
    let name = admin.config.smtp_named(processor)?.name();
    let had_tokens = admin.repository.forget_tokens(name).await?;
    let text = if had_tokens {
        format!(
            "The saved tokens of {name} are forgotten. They stay valid at the provider until you revoke them there."
        )
    } else {
        format!("No tokens are saved for {name}.")
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub async fn migrate(loader: &Loader, to: &str) -> anyhow::Result<()> {
    let from = loader.load(Secrets::Skip)?.repository;
    let to = Location::parse(to, Path::new(""))?;
    if !matches!((&from, &to), (Location::Sqlite(_), Location::Postgres(_))) {
        return Err(usage("migrate moves a SQLite file, named by the config or --repository, --to a postgres:// URL"));
    }
    // Opening as an operator checks that the file exists. Opening as a relay checks that no relay is using it.
    drop(Repository::open(&from, Role::Operator, Clock::default()).await?);
    let source = Repository::open(&from, Role::Relay, Clock::default()).await?;
    let target = Repository::open(&to, Role::Installer, Clock::default()).await?;
    source.refuse_other_target(&target).await?;
    let mut progress = ProgressLine::new();
    let moved =
        source.move_to(&target, move |moved| progress.show(&format!("{} so far...", counted(moved, "message"))));
    let moved = moved.await.context("the move was interrupted; run the same command again to finish it")?;

    let mut output = Output::new();
    output.line(&format!("Moved {} to {}.", counted(moved, "message"), target.name()))?;
    output.line(&format!(
        "Set `repository` to that URL and start the relay. {} is no longer used, and can be deleted.",
        source.name()
    ))?;
    Ok(output.flush()?)
}
