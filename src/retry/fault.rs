//! What can be wrong with a destination.

use crate::words::words;

words! {
    /// A class of trouble, with a failure timer of its own. Later ones are more likely to need the operator.
    pub enum Fault {
        Network = "network",
        Busy = "busy",
        Setup = "setup",
        Quota = "quota",
    }
}

words! {
    /// The trouble itself, as closely as is needed to advise the operator.
    pub enum Symptom {
        NotInDns = "dns",
        Unreachable = "unreachable",
        TurnedAway = "turned_away",
        NoTls = "no_tls",
        UntrustedCertificate = "certificate",
        LoginRequired = "login_required",
        LoginRefused = "login_refused",
        TokenRefused = "token_refused",
        QuotaUsed = "quota",
    }
}

impl Symptom {
    pub fn fault(self) -> Fault {
        match self {
            Self::NotInDns | Self::Unreachable => Fault::Network,
            Self::TurnedAway => Fault::Busy,
            Self::NoTls | Self::UntrustedCertificate => Fault::Setup,
            Self::LoginRequired | Self::LoginRefused | Self::TokenRefused => Fault::Setup,
            Self::QuotaUsed => Fault::Quota,
        }
    }
}

/// A reply with which a provider speaks of the account, whatever its code suggests.
#[derive(Debug, PartialEq)]
pub struct ProviderReply {
    pub code: u16,
    /// In lower case.
    pub mentions: &'static str,
    pub symptom: Symptom,
}
