//! What each symptom of a destination means, and what to look at.

use crate::retry::{Suspicion, Symptom};

/// For a pause that rests on refusals of mail.
pub fn diagnose_suspicion(symptom: Symptom, suspicion: &Suspicion) -> (String, String) {
    let (what, check) = diagnose(symptom);
    let sender = suspicion.only_sender().filter(|sender| !sender.is_empty());
    let from = sender.map(|sender| format!(" from {sender}")).unwrap_or_default();
    let what = match suspicion.refusals {
        1 => format!("has refused the last message{from}; {what}"),
        count => format!(
            "has refused the last {count} messages{}; {what}",
            sender.map_or(String::new(), |_| format!(", all{from}"))
        ),
    };
    // With a setup that has just worked, the words may well be about that mail alone.
    let check = match symptom {
        Symptom::LoginRequired if suspicion.follows_success => {
            "It took mail just before; ask its operator what it wants"
        }
        _ => check,
    };
    (what, format!("Mail unlike the refused is still tried, and ends the pause if it gets through. {check}"))
}

/// The trouble in plain words, and what to look at.
pub fn diagnose(symptom: Symptom) -> (&'static str, &'static str) {
    match symptom {
        Symptom::NotInDns => ("not found in DNS", "Check the name and the nameserver"),
        Symptom::Unreachable => ("unreachable", "Check that the host is up and that no firewall blocks the port"),
        Symptom::TurnedAway => ("turning us away", "This usually passes; if not, ask the hop's operator"),
        Symptom::Throttled => ("throttling us", "This usually passes; if not, set a lower `rate`"),
        Symptom::Blocked => ("account blocked", "Ask the provider to let the account send"),
        Symptom::HangingUp => ("hanging up or timing out", "Check the host, and any firewall or proxy on the way"),
        Symptom::Deferring => ("deferring everything", "This usually passes; if not, ask the hop's operator"),
        Symptom::Refusing => {
            ("refusing everything", "Ask the provider, or say what its words mean with a `reply` rule")
        }
        Symptom::QuotaUsed => ("quota used up", "Wait for the provider's quota to renew, or raise it"),
        Symptom::TokenRefused => ("token refused", "Check the oauth2 settings"),
        Symptom::UntrustedCertificate => ("certificate not trusted", "Check the host name, `ca_file` or `fingerprint`"),
        Symptom::OldTls => ("TLS too old", "Have the hop offer TLS 1.2 with ECDHE and AES-GCM, or a later version"),
        Symptom::HostnameRefused => ("host name refused", "Set `hostname` or `helo` to a full name that DNS knows"),
        Symptom::NoMechanism => {
            ("no way to log in", "Check the port, `tls` and `mechanisms`, and whether it wants OAuth2")
        }
        Symptom::NoPermission => ("permission missing", "Grant it to the application, with an administrator's consent"),
        Symptom::NoMailbox => ("mailbox not found", "Check that `username` is a licensed mailbox in Exchange Online"),
        Symptom::PolicyUnmet => (
            "TLS policy not met",
            "Tell the domain's postmaster, or route it to a processor with `mta_sts` and `dane` off",
        ),
        Symptom::NoTls => ("no TLS", "Check `tls` and the port"),
        Symptom::LoginRequired => ("login required", "Set `username` and `password`"),
        Symptom::LoginRefused => ("login refused", "Check the password"),
    }
}
