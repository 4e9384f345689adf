//! `probe`.

use std::sync::Arc;
use std::time::Instant;

use anyhow::bail;
use parking_lot::Mutex;

use super::output::{Colour, Output};
use super::{args, served, usage};
use crate::admin::Admin;
use crate::clock::Clock;
use crate::config::{Config, Credentials, Loader, Secrets, Smtp};
use crate::mail::{Address, Envelope};
use crate::outbound::{self, ProbeStep, Setup};
use crate::repository::{Repository, Role};

/// One processor, and what it is tried with.
struct Trial<'a> {
    smtp: &'a Smtp,
    from: Option<Address>,
    to: Option<Address>,
    is_of_stuck_mail: bool,
}

pub async fn run(given: &Loader, args: &args::Probe) -> anyhow::Result<()> {
    try_processors(given, args).await?;
    let mut output = Output::new();
    output.line("If you changed the config, reload the relay. Otherwise `respool destination retry --all` sends waiting mail now.")?;
    Ok(output.flush()?)
}

/// Prints each step, and fails if one does.
pub async fn try_processors(given: &Loader, args: &args::Probe) -> anyhow::Result<()> {
    // A probe needs no repository, but a repository supplies the envelope of stuck mail to try.
    let (admin, loader) = served::open_with_loader(given, served::Purpose::Connecting).await.ok().unzip();
    let config = Arc::new(loader.as_ref().unwrap_or(given).load(Secrets::Read)?);
    let setup = Setup::load(&config)?;
    let trials = trials(&config, admin.as_ref(), args).await?;
    let mut failures = Vec::new();
    for trial in &trials {
        if let Some(step) = try_one(trial, &config, &setup, admin.as_ref()).await? {
            failures.push(format!("{} failed at the step \"{step}\"", trial.smtp.name()));
        }
    }
    if !failures.is_empty() {
        bail!(failures.join("; "));
    }
    let mut output = Output::new();
    let claim = match trials.iter().map(|trial| (trial.to.is_some(), trial.from.is_some())).min() {
        _ if trials.iter().all(|trial| trial.smtp.capture.is_some()) => "Mail is captured, so no hop was tried.",
        _ if trials.iter().any(|trial| trial.smtp.api_url.is_some()) => {
            "The steps above work. Graph tells of a bad sender or recipient only when it is given mail."
        }
        Some((true, _)) => "The envelope was taken. No message was offered, so the hop may still refuse that.",
        Some((_, true)) => "The sender was taken. No recipient was tried; give one with --to.",
        _ => "The steps above work. No sender or recipient was tried; give them with --from and --to.",
    };
    output.coloured(Colour::Green, claim)?;
    Ok(output.flush()?)
}

async fn trials<'a>(config: &'a Config, admin: Option<&Admin>, args: &args::Probe) -> anyhow::Result<Vec<Trial<'a>>> {
    let address = |text: &String| {
        Address::parse(text, &config.hostname).ok_or_else(|| usage(format!("{text:?} is not a mail address")))
    };
    let from = args.from.as_ref().map(address).transpose()?;
    let to = args.to.as_ref().map(address).transpose()?;
    let processors = match (&args.processor, &to) {
        (Some(name), _) => vec![config.smtp_named(name)?],
        (None, Some(to)) => vec![config.route(&Envelope { sender: from.clone(), ..Envelope::default() }, to)],
        (None, None) => config.smtp.values().collect(),
    };
    let mut trials = Vec::new();
    for smtp in processors {
        let mut trial = Trial { smtp, from: from.clone(), to: to.clone(), is_of_stuck_mail: false };
        if let Some(admin) = admin
            && from.is_none()
            && let Ok(Some((sender, recipient))) = admin.stuck_envelope(smtp.name()).await
        {
            trial.from = Address::parse(&sender, "");
            trial.to = trial.to.or(Address::parse(&recipient, ""));
            trial.is_of_stuck_mail = true;
        }
        if trial.to.is_some() || !smtp.gateways.is_empty() {
            trials.push(trial);
        }
    }
    if trials.is_empty() {
        return Err(usage("with no gateway, mail goes to each domain's MX; say which with --to ADDRESS"));
    }
    Ok(trials)
}

/// Gives the step that failed, if one did.
async fn try_one(
    trial: &Trial<'_>,
    config: &Config,
    setup: &Setup,
    admin: Option<&Admin>,
) -> anyhow::Result<Option<&'static str>> {
    let smtp = trial.smtp;
    // A refreshed token may replace the one that the relay has, so it must be saved.
    let has_tokens = smtp.login.as_ref().is_some_and(|login| matches!(login.credentials, Credentials::OAuth(_)));
    let repository = match admin {
        Some(admin) => Some(admin.repository.clone()),
        None if has_tokens => {
            Some(Arc::new(Repository::open(&config.repository, Role::Installer, Clock::default()).await?))
        }
        None => None,
    };
    let mut output = Output::new();
    let envelope = if trial.is_of_stuck_mail { ", with the envelope of stuck mail" } else { "" };
    let title = format!("{} ({}){envelope}", smtp.name(), smtp.gateway_list().unwrap_or_else(|| "by MX".into()));
    output.coloured(Colour::Bold, &title)?;
    let state = Mutex::new((output, Instant::now()));
    let note = |ProbeStep { name, text, is_ok }: ProbeStep<'_>| {
        let (output, since) = &mut *state.lock();
        let line = format!(
            "  {:<7}{name:<11}{:>6} ms  {text}",
            if is_ok { "ok" } else { "FAILED" },
            since.elapsed().as_millis()
        );
        // The probe's verdict is in the exit status, whether or not anyone is reading.
        let _ = if is_ok { output.line(&line) } else { output.coloured(Colour::Red, &line) };
        let _ = output.flush();
        *since = Instant::now();
    };
    let envelope = (trial.from.as_ref(), trial.to.as_ref());
    Ok(outbound::probe(setup, smtp.name(), repository.as_deref(), envelope, &note).await.err())
}
