//! Goes through the steps of a delivery and stops before DATA, so that no mail is sent.

use lettre::transport::smtp::commands::{Mail, Rcpt, Rset};
use tokio_util::sync::CancellationToken;

use super::connection::quit;
use super::dialer::Dialer;
use super::failover::Failover;
use super::failure::{Failure, Step};
use super::pool::Pool;
use super::transaction::for_lettre;
use super::wire::{Wire, accepted};
use crate::mail::{Address, Envelope};
use crate::outbound::setup::Setup;
use crate::repository::Repository;
use crate::retry::{Destination, Name};

/// One step that a probe took.
pub struct ProbeStep<'a> {
    pub name: &'static str,
    pub text: &'a str,
    pub is_ok: bool,
}

/// If mail would not get through, gives the name of the step that a delivery would blame, which
/// among several hosts need not be the last.
pub async fn probe(
    setup: &Setup,
    processor: &Name,
    repository: Option<&Repository>,
    (from, to): (Option<&Address>, Option<&Address>),
    tell: &(dyn Fn(ProbeStep<'_>) + Sync),
) -> Result<(), &'static str> {
    let note = &|step: Step, text: &str, is_ok: bool| tell(ProbeStep { name: name_of(step), text, is_ok });
    let domain = to.map(Address::dns_domain).unwrap_or_default().into();
    let (destination, pool) = (Destination { processor: processor.clone(), domain }, Pool::new(0));
    let processor = setup.processors.get(processor).ok_or(name_of(Step::Dns))?;
    let dialer = Dialer { setup, processor, repository, stopping: &CancellationToken::new(), note };
    let connected = Failover::new(dialer, &pool, &destination).try_connect().await;
    let (mut connection, _) = connected.map_err(|(failure, _)| name_of(failure.step))?;

    let mut result = Ok(());
    if from.or(to).is_some() {
        let envelope = Envelope { sender: from.cloned(), ..Envelope::default() };
        let rewritten = processor.smtp.rewrite_sender.as_ref().and_then(|sender| sender.fill(&envelope));
        let sender = from.map(|from| rewritten.as_ref().unwrap_or(from));
        result = try_envelope(&mut connection.wire, sender, to, note).await;
    }
    if let Err(failure) = &result {
        note(failure.step, &failure.text, false);
    }
    quit(&mut connection.wire).await;
    result.map_err(|failure| name_of(failure.step))
}

fn name_of(step: Step) -> &'static str {
    match step {
        Step::Dns => "DNS",
        Step::Connect => "connection",
        Step::Greeting => "greeting",
        Step::Hello => "EHLO",
        Step::Tls => "TLS",
        Step::Login => "login",
        Step::Mail => "sender",
        Step::Rcpt => "recipient",
        Step::Data | Step::Dot => "message",
    }
}

async fn try_envelope(
    wire: &mut Wire,
    from: Option<&Address>,
    to: Option<&Address>,
    note: &(dyn Fn(Step, &str, bool) + Sync),
) -> Result<(), Failure> {
    let convert = |address: &Address| for_lettre(address, address.to_ascii().is_none());
    let mail = (Step::Mail, Mail::new(from.and_then(convert), Vec::new()).to_string());
    let rcpt = to.and_then(convert).map(|to| (Step::Rcpt, Rcpt::new(to, Vec::new()).to_string()));
    for (step, command) in [mail].into_iter().chain(rcpt) {
        let reply = accepted(step, wire.ask(step, &command).await?)?;
        note(step, &format!("{}: {reply}", command.trim_end()), true);
    }
    wire.ask(Step::Mail, &Rset.to_string()).await.map(drop)
}
