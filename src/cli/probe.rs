//! `probe`.

use std::sync::Arc;
use std::time::Instant;

use anyhow::bail;
use parking_lot::Mutex;

use super::output::{Colour, Output};
use super::{args, open, usage};
use crate::clock::Clock;
use crate::config::{Credentials, Gateway, Loader, Secrets};
use crate::mail::{Address, Envelope};
use crate::outbound::{self, ProbeStep, Setup};
use crate::repository::{Repository, Role};

pub async fn run(loader: &Loader, args: &args::Probe) -> anyhow::Result<()> {
    let mut loader = loader.clone();
    if loader.file.is_none() {
        loader.overrides.gateway = served_gateways(&loader).await.unwrap_or_default();
    }
    let config = Arc::new(loader.load(Secrets::Read)?);
    let setup = Setup::load(&config)?;
    let address = |text: &String| {
        Address::parse(text, &config.hostname).ok_or_else(|| usage(format!("{text:?} is not a mail address")))
    };
    let (from, to) = (args.from.as_ref().map(address).transpose()?, args.to.as_ref().map(address).transpose()?);
    let processors = match (&args.processor, &to) {
        (Some(name), _) => vec![config.smtp_named(name)?],
        (None, Some(to)) => vec![config.route(&Envelope { sender: from.clone(), ..Envelope::default() }, to)],
        (None, None) => config.smtp.values().filter(|smtp| !smtp.gateways.is_empty()).collect(),
    };
    if to.is_none() && processors.iter().all(|smtp| smtp.gateways.is_empty()) {
        return Err(usage("with no gateway, mail goes to each domain's MX; say which with --to ADDRESS"));
    }

    let mut failures = Vec::new();
    let state = Mutex::new((Output::new(), Instant::now()));
    let note = |ProbeStep { name, text, is_ok }: ProbeStep<'_>| {
        let (output, since) = &mut *state.lock();
        let line = format!(
            "  {:<7}{:<11}{:>6} ms  {text}",
            if is_ok { "ok" } else { "FAILED" },
            name,
            since.elapsed().as_millis()
        );
        // The probe's verdict is in the exit status, whether or not anyone is reading.
        let _ = if is_ok { output.line(&line) } else { output.coloured(Colour::Red, &line) }.and(output.flush());
        *since = Instant::now();
    };
    for smtp in processors {
        // A refreshed token may replace the one that the relay has, so it must be saved.
        let has_tokens = smtp.login.as_ref().is_some_and(|login| matches!(login.credentials, Credentials::OAuth(_)));
        let repository = if has_tokens {
            Some(Repository::open(&config.repository, Role::Installer, Clock::default()).await?)
        } else {
            None
        };
        {
            let (output, since) = &mut *state.lock();
            output.coloured(
                Colour::Bold,
                &format!("{} ({})", smtp.name(), smtp.gateway_list().unwrap_or_else(|| "by MX".into())),
            )?;
            *since = Instant::now();
        }
        if let Err(step) =
            outbound::probe(&setup, smtp.name(), repository.as_ref(), (from.as_ref(), to.as_ref()), &note).await
        {
            failures.push(format!("{} failed at the step \"{step}\"", smtp.name()));
        }
    }
    if !failures.is_empty() {
        bail!(failures.join("; "));
    }
    let (mut output, _) = state.into_inner();
    output.coloured(Colour::Green, "Mail would get through.")?;
    output.line("If you changed the config, reload the relay. Otherwise `respool destination retry --all` sends waiting mail now.")?;
    Ok(output.flush()?)
}

/// With no config file, only the repository knows what `serve --gateway` was given.
async fn served_gateways(loader: &Loader) -> Option<Vec<Gateway>> {
    let processors = open(loader).await.ok()?.repository.processors().await.ok()?;
    let list = processors.into_iter().find(|facts| &*facts.name == "outbound")?.gateway?;
    list.split(", ").map(|gateway| gateway.parse().ok()).collect()
}
