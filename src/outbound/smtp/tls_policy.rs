//! What a domain asks of the TLS with one of its hosts.

use std::sync::Arc;

use super::dialer::Dialer;
use super::failure::{SmtpError, Step};
use super::wire::Protection;
use crate::config::Gateway;
use crate::outbound::dane::{self, Tlsa};
use crate::outbound::dns::MxAnswer;
use crate::outbound::error::SendErrorKind;
use crate::outbound::mta_sts::{Finder, StsPolicy};
use crate::retry::{Name, Symptom};

#[derive(Clone, Default, PartialEq)]
pub enum TlsPolicy {
    /// The processor's own `tls` decides.
    #[default]
    Nothing,
    MtaSts,
    Dane(Arc<Tlsa>),
}

impl TlsPolicy {
    pub fn protection(&self) -> Option<Protection> {
        match self {
            Self::Nothing => None,
            Self::MtaSts => Some(Protection::MtaSts),
            Self::Dane(tlsa) if tlsa.can_verify() => Some(Protection::Dane),
            Self::Dane(_) => Some(Protection::Unverified),
        }
    }

    /// Names the policy in a failure that mail without one would not have met.
    pub fn explain(&self, domain: &str, failure: SmtpError) -> SmtpError {
        let is_about_tls =
            failure.step == Step::Tls && !matches!(failure.kind, SendErrorKind::Interrupted | SendErrorKind::TimedOut);
        match self {
            Self::MtaSts if is_about_tls => unmet("MTA-STS", domain, &failure.text),
            Self::Dane(_) if is_about_tls => unmet("DANE", domain, &failure.text),
            _ => failure,
        }
    }
}

fn unmet(policy: &str, domain: &str, problem: &str) -> SmtpError {
    let text = format!("the {policy} policy of {domain} is not met: {problem}");
    SmtpError::new(Step::Tls, SendErrorKind::Misconfigured(Symptom::PolicyUnmet), text)
}

impl Dialer<'_> {
    /// The domain's MTA-STS policy, if it has one that is enforced.
    pub async fn enforced_policy(&self, domain: &Name) -> Result<Option<Arc<StsPolicy>>, SmtpError> {
        let Some(client) = self.processor.policy_client.as_ref() else { return Ok(None) };
        let is_address_literal = domain.starts_with('[');
        if is_address_literal {
            return Ok(None);
        }
        let note = |text: &str| (self.note)(Step::Tls, text, true);
        let finder = Finder { dns: &self.setup.dns, client, repository: self.repository, note: &note };
        let search = self.stopping.run_until_cancelled(Box::pin(self.setup.policies.of(domain, &finder)));
        let found = self.unless_recalled(async { Ok(search.await) }).await?;
        let found =
            found.ok_or_else(|| SmtpError::new(Step::Dns, SendErrorKind::Interrupted, "the relay is stopping"))?;
        let Some(policy) = found.map_err(|send_error| SmtpError::at(Step::Dns, send_error))? else { return Ok(None) };
        let mode = if policy.is_enforced { "is enforced" } else { "is not enforced" };
        note(&format!("the MTA-STS policy of {domain} {mode}, and names {}", policy.hosts.join(", ")));
        if policy.is_enforced { Ok(Some(policy)) } else { Ok(None) }
    }

    /// Where both are published, DANE's check of the certificate counts (RFC 8461 §2).
    pub async fn tls_policy(
        &self,
        domain: &str,
        host: &Gateway,
        mx_answer: MxAnswer,
        policy: Option<&StsPolicy>,
    ) -> Result<TlsPolicy, SmtpError> {
        let name = host.host.trim_end_matches('.');
        let is_host_vouched_for = match mx_answer {
            MxAnswer::Signed => true,
            MxAnswer::Unsigned => false,
            // An empty MX answer may be forged, so it must not bypass the MTA-STS policy's list of hosts.
            MxAnswer::Empty => policy.is_none_or(|policy| policy.names(name)),
        };
        let tlsa =
            self.tlsa(domain, host, is_host_vouched_for).await?.filter(|tlsa| tlsa.can_verify() || policy.is_none());
        match (tlsa, policy) {
            (Some(tlsa), _) => Ok(TlsPolicy::Dane(Arc::new(tlsa))),
            (None, Some(policy)) if policy.names(name) => Ok(TlsPolicy::MtaSts),
            (None, Some(policy)) => Err(unmet(
                "MTA-STS",
                domain,
                &format!("it names {}, and not the MX host {name}", policy.hosts.join(", ")),
            )),
            (None, None) => Ok(TlsPolicy::Nothing),
        }
    }

    async fn tlsa(&self, domain: &str, host: &Gateway, is_vouched_for: bool) -> Result<Option<Tlsa>, SmtpError> {
        let name = host.host.trim_end_matches('.');
        if !self.processor.smtp.domain_policies.dane || name.parse::<std::net::IpAddr>().is_ok() {
            return Ok(None);
        }
        if !is_vouched_for {
            (self.note)(Step::Tls, &format!("DANE: no MX record that the nameserver vouches for names {name}"), true);
            return Ok(None);
        }
        let tlsa = match self.lookup(name, dane::look_up(&self.setup.dns, domain, &host.host, host.port)).await {
            Err(failure) if failure.kind != SendErrorKind::Interrupted => {
                let text = format!("the DANE policy of {domain} for {name} cannot be learnt: {}", failure.text);
                return Err(SmtpError { text, ..failure });
            }
            found => found?,
        };
        let has = if tlsa.is_some() {
            "has signed TLSA records"
        } else {
            "has no TLSA record that the nameserver vouches for"
        };
        (self.note)(Step::Tls, &format!("DANE: {name} {has}"), true);
        Ok(tlsa)
    }
}
