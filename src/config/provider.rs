//! Defaults for well-known providers, from their published limits. Any key overrides them.

use wildmatch::WildMatch;

use super::Gateway;
use crate::retry::{Meaning, ProviderReply, Symptom};

#[derive(Debug)]
pub struct Provider {
    /// `{region}` stands for the `region` key.
    pub gateway: Option<&'static str>,
    /// For a provider that is reached over HTTP instead.
    pub api_url: Option<&'static str>,
    pub username: Option<&'static str>,
    /// The provider refuses `<>` and a second DKIM signature, and writes a Date and a Message-ID of its own.
    pub remakes_mail: bool,
    pub connections: usize,
    pub recipients_per_message: usize,
    pub messages_per_connection: usize,
    pub rates: &'static [&'static str],
    pub replies: &'static [ProviderReply],
    pub oauth: OAuthEndpoints,
}

/// `{tenant}` stands for the `tenant` key.
#[derive(Debug)]
pub struct OAuthEndpoints {
    pub token_url: Option<&'static str>,
    pub device_url: Option<&'static str>,
    pub authorize_url: Option<&'static str>,
    /// The name for this machine that the provider accepts in an OAuth2 redirect.
    pub redirect_host: &'static str,
    /// For a program that logs in as itself, where the provider allows that.
    pub application_scope: Option<&'static str>,
    /// For a token that a person granted.
    pub user_scope: Option<&'static str>,
}

pub const PROVIDERS: [(&str, &Provider); 6] = [
    ("microsoft365", &MICROSOFT),
    ("microsoft-graph", &GRAPH),
    ("gmail", &GMAIL),
    ("google-relay", &GOOGLE_RELAY),
    ("ses", &SES),
    ("sendgrid", &SENDGRID),
];

/// The provider that this host belongs to, with its name.
pub fn provider_at(gateway: &Gateway) -> Option<(&'static str, &'static Provider)> {
    PROVIDERS.into_iter().find(|(_, provider)| {
        let Some((host, _port)) = provider.gateway.and_then(|gateway| gateway.split_once(':')) else { return false };
        WildMatch::new_case_insensitive(&host.replace("{region}", "*")).matches(gateway.host.trim_end_matches('.'))
    })
}

/// The replies of the provider that all these hosts belong to. A provider's words mean something else at any other host.
pub fn replies_at(gateways: &[Gateway]) -> &'static [ProviderReply] {
    let replies_of = |gateway: &Gateway| provider_at(gateway).map_or(NONE.replies, |(_, provider)| provider.replies);
    let first = gateways.first().map_or(NONE.replies, replies_of);
    if gateways.iter().all(|gateway| replies_of(gateway) == first) { first } else { NONE.replies }
}

pub const NONE: Provider = Provider {
    gateway: None,
    api_url: None,
    remakes_mail: false,
    username: None,
    connections: 20,
    recipients_per_message: 1000,
    messages_per_connection: 1000,
    rates: &[],
    replies: &[],
    oauth: OAuthEndpoints {
        token_url: None,
        device_url: None,
        authorize_url: None,
        redirect_host: "127.0.0.1",
        application_scope: None,
        user_scope: None,
    },
};

const fn reply(code: u16, mentions: &'static str, symptom: Symptom) -> ProviderReply {
    ProviderReply { code, mentions, meaning: Meaning::Account(symptom) }
}

/// A reply that is about one message and not the account, however often the reply comes.
const fn rejection(code: u16, mentions: &'static str) -> ProviderReply {
    ProviderReply { code, mentions, meaning: Meaning::Reject }
}

const MICROSOFT: Provider = Provider {
    gateway: Some("smtp.office365.com:587"),
    connections: 3,
    rates: &["30/minute", "10000 recipients/day"],
    replies: &[
        reply(432, "4.3.2", Symptom::TurnedAway),
        // Other texts under 5.2.0 are about the message.
        reply(554, "quotaexceeded", Symptom::QuotaUsed),
        // On submission this is the sender's own mailbox, where a copy is kept.
        reply(554, "5.2.2 ", Symptom::QuotaUsed),
        reply(550, "5.7.30 ", Symptom::LoginRefused),
        reply(550, "sender throttled", Symptom::QuotaUsed),
        reply(554, "refusequota", Symptom::QuotaUsed),
        reply(554, "outboundspamexception", Symptom::Blocked),
        reply(550, "5.1.8 ", Symptom::Blocked),
        reply(550, "5.7.705 ", Symptom::Blocked),
        rejection(554, "sendasdenied"),
    ],
    oauth: OAuthEndpoints {
        token_url: Some("https://login.microsoftonline.com/{tenant}/oauth2/v2.0/token"),
        device_url: Some("https://login.microsoftonline.com/{tenant}/oauth2/v2.0/devicecode"),
        authorize_url: Some("https://login.microsoftonline.com/{tenant}/oauth2/v2.0/authorize"),
        redirect_host: "localhost",
        application_scope: Some("https://outlook.office365.com/.default"),
        user_scope: Some("https://outlook.office.com/SMTP.Send offline_access"),
    },
    ..NONE
};

/// Sources differ on which HTTP status comes with each of Graph's error codes, so any status matches.
const ANY: u16 = ProviderReply::ANY_CODE;

const GRAPH: Provider = Provider {
    gateway: None,
    api_url: Some("https://graph.microsoft.com/v1.0"),
    connections: 4,
    recipients_per_message: 500,
    replies: &[
        reply(ANY, "errorexceededmessagelimit", Symptom::QuotaUsed),
        reply(ANY, "errorsubmissionquotaexceeded", Symptom::QuotaUsed),
        reply(ANY, "errorquotaexceeded", Symptom::QuotaUsed),
        reply(ANY, "errormessagesubmissionblocked", Symptom::Blocked),
        reply(ANY, "applicationthrottled", Symptom::Throttled),
        rejection(ANY, "errorsendasdenied"),
        rejection(ANY, "errorinvalidrecipients"),
        rejection(ANY, "errormessagesizeexceeded"),
    ],
    oauth: OAuthEndpoints {
        application_scope: Some("https://graph.microsoft.com/.default"),
        user_scope: Some(
            "https://graph.microsoft.com/Mail.Send https://graph.microsoft.com/Mail.ReadWrite offline_access",
        ),
        ..MICROSOFT.oauth
    },
    ..MICROSOFT
};

const GMAIL: Provider = Provider {
    gateway: Some("smtp.gmail.com:587"),
    connections: 5,
    recipients_per_message: 100,
    messages_per_connection: 100,
    replies: &[
        reply(550, "5.4.5 ", Symptom::QuotaUsed),
        reply(550, "relay limit", Symptom::QuotaUsed),
        reply(550, "email quota exceeded", Symptom::QuotaUsed),
        reply(550, "mail sending denied", Symptom::Blocked),
        reply(550, "daily ", Symptom::QuotaUsed),
        reply(550, "invalid credentials for relay", Symptom::Blocked),
        reply(550, "mail relay denied", Symptom::Blocked),
        reply(421, "4.7.", Symptom::TurnedAway),
        reply(454, "too many login attempts", Symptom::TurnedAway),
    ],
    oauth: OAuthEndpoints {
        token_url: Some("https://oauth2.googleapis.com/token"),
        // Google's device flow does not grant the mail scope.
        device_url: None,
        authorize_url: Some("https://accounts.google.com/o/oauth2/v2/auth?access_type=offline&prompt=consent"),
        user_scope: Some("https://mail.google.com/"),
        ..NONE.oauth
    },
    ..NONE
};

const GOOGLE_RELAY: Provider = Provider { gateway: Some("smtp-relay.gmail.com:587"), ..GMAIL };

const SES: Provider = Provider {
    gateway: Some("email-smtp.{region}.amazonaws.com:587"),
    recipients_per_message: 50,
    remakes_mail: true,
    replies: &[
        reply(454, "quota", Symptom::QuotaUsed),
        reply(454, "throttling", Symptom::Throttled),
        reply(454, "rate exceeded", Symptom::Throttled),
        reply(554, "sending paused", Symptom::Blocked),
        reply(554, "access denied", Symptom::Blocked),
        rejection(554, "not verified"),
        rejection(501, "invalid mail from address"),
    ],
    ..NONE
};

const SENDGRID: Provider = Provider {
    gateway: Some("smtp.sendgrid.net:587"),
    username: Some("apikey"),
    messages_per_connection: 100,
    replies: &[
        reply(451, "credits", Symptom::QuotaUsed),
        reply(550, "unauthenticated", Symptom::LoginRequired),
        reply(550, "temporarily blocked", Symptom::Blocked),
    ],
    ..NONE
};
