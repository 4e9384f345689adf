//! Who has been refused while it is not known whether the fault is theirs, and who has since been
//! shown to be at fault. Both are small, since they are stored with the destination.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Deferral, Refusal, Stage};
use crate::clock::{Timestamp, as_millis};
use crate::mail::{Address, Message};

/// Once more senders than this are refused, the sender is not the reason; and so for authors and domains.
const FEW_PARTIES: usize = 12;
/// Until this many messages are refused, each may be at fault for reasons of its own.
const FEW_MESSAGES: u64 = 10;
/// How long it is remembered that a party's mail is refused.
const MEMORY: Duration = Duration::from_hours(1);
const MAX_CULPRITS: usize = 100;

/// What a hop may hold against a message, other than its content.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    Sender,
    Author,
    Domain,
}

impl Role {
    const ALL: [Self; 3] = [Self::Sender, Self::Author, Self::Domain];
}

/// The names in each role, in lower case.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Parties([Vec<String>; 3]);

impl Parties {
    pub fn of<'a>(message: &Message, recipients: impl IntoIterator<Item = &'a Address>) -> Self {
        Self::new(message.envelope.sender_text(), message.author.as_deref(), recipients)
    }

    pub fn new<'a>(sender: &str, author: Option<&str>, recipients: impl IntoIterator<Item = &'a Address>) -> Self {
        let mut domains: Vec<String> = recipients.into_iter().map(|to| to.dns_domain().into_owned()).collect();
        domains.sort_unstable();
        domains.dedup();
        Self([vec![sender.to_lowercase()], author.iter().map(|author| author.to_lowercase()).collect(), domains])
    }

    pub fn domains(&self) -> usize {
        self.named(Role::Domain).len()
    }

    fn named(&self, role: Role) -> &[String] {
        &self.0[role as usize]
    }

    pub fn add(&mut self, more: &Self) {
        for (names, more) in self.0.iter_mut().zip(&more.0) {
            for name in more {
                if names.len() <= FEW_PARTIES && !names.contains(name) {
                    names.push(name.clone());
                }
            }
        }
    }

    /// The roles in which these are few and `other` is not among them, so that they may explain a difference.
    fn roles_unlike<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Role> + 'a {
        Role::ALL.into_iter().filter(|role| {
            let names = self.named(*role);
            names.len() <= FEW_PARTIES && other.named(*role).iter().any(|name| !names.contains(name))
        })
    }
}

/// A pause that rests on refusals of mail, which other mail may yet disprove.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Suspicion {
    pub stage: Stage,
    pub gist: String,
    /// When the attempt that raised it began.
    #[serde(with = "as_millis")]
    pub raised_at: Timestamp,
    /// The attempt before the refusals succeeded, so the setup has worked as it is.
    pub follows_success: bool,
    /// Messages refused in a row.
    pub refusals: u64,
    /// A round is one search for a witness. The next two count from its start.
    #[serde(with = "as_millis")]
    pub round_began_at: Timestamp,
    pub round_refusals: u64,
    pub refused: Parties,
}

impl Suspicion {
    pub fn note_refusal(&mut self, parties: &Parties) {
        self.refusals += 1;
        self.round_refusals += 1;
        self.refused.add(parties);
    }

    /// How much this mail would tell as a witness, or `None` if it is no witness. It never comes
    /// to be one later in the same round.
    pub fn worth_as_witness(&self, parties: &Parties, was_tried: bool) -> Option<usize> {
        let differences = self.refused.roles_unlike(parties).count();
        (differences > 0 || (!was_tried && self.round_refusals < FEW_MESSAGES)).then_some(differences)
    }

    /// The one sender of all the refused mail, if there is only one.
    pub fn only_sender(&self) -> Option<&str> {
        if let [sender] = self.refused.named(Role::Sender) { Some(sender) } else { None }
    }
}

/// Those whose mail was refused while other mail got through, the likeliest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Culprits(Vec<Culprit>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Culprit {
    /// `None` stands for the very messages that were refused during the pause.
    party: Option<(Role, String)>,
    gist: String,
    #[serde(with = "as_millis")]
    until: Timestamp,
}

impl Culprits {
    pub fn has_any(&self, now: Timestamp) -> bool {
        self.0.iter().any(|culprit| culprit.until > now)
    }

    /// Mail of `witness` has got through, so the fault lies with what sets the refused mail apart from it.
    pub fn convict_parties(&mut self, suspicion: &Suspicion, witness: &Parties, now: Timestamp) {
        let Suspicion { refused, stage, .. } = suspicion;
        let has_heard_of = |role: &Role| *role != Role::Domain || *stage > Stage::Sender;
        let mut roles: Vec<Role> = refused.roles_unlike(witness).filter(has_heard_of).collect();
        // The fewest names explain it best. Among equals, it is what the hop was being told of.
        let is_at_stage = |role: Role| (role == Role::Domain) == (*stage == Stage::Recipient);
        roles.sort_by_key(|role| (refused.named(*role).len(), !is_at_stage(*role)));
        for role in roles.into_iter().rev() {
            for name in refused.named(role).iter().filter(|name| !witness.named(role).contains(name)) {
                self.add(Some((role, name.clone())), suspicion, now);
            }
        }
    }

    pub fn convict_messages(&mut self, suspicion: &Suspicion, now: Timestamp) {
        self.add(None, suspicion, now);
    }

    fn add(&mut self, party: Option<(Role, String)>, suspicion: &Suspicion, now: Timestamp) {
        self.0.insert(0, Culprit { party, gist: suspicion.gist.clone(), until: now + MEMORY });
        self.0.truncate(MAX_CULPRITS);
    }

    /// Mail of these parties has got through. True if that, or time, has changed anything.
    pub fn acquit(&mut self, parties: &Parties, now: Timestamp) -> bool {
        let before = self.0.len();
        self.0.retain(|culprit| culprit.until > now && !culprit.is_among(parties));
        self.0.len() < before
    }

    /// Whose fault this refusal is known to be, if it is known.
    pub fn explain(
        &self,
        refusal: &Refusal,
        parties: &Parties,
        was_suspected: bool,
        now: Timestamp,
    ) -> Option<Deferral> {
        let mut relevant = self.0.iter().filter(|culprit| culprit.until > now && culprit.gist == refusal.gist);
        match relevant.clone().find(|culprit| culprit.is_among(parties)).and_then(|culprit| culprit.party.as_ref()) {
            Some((Role::Domain, _)) => Some(Deferral::Domain),
            Some((Role::Sender | Role::Author, _)) => Some(Deferral::Sender),
            None => (was_suspected && relevant.any(|culprit| culprit.party.is_none())).then_some(Deferral::Message),
        }
    }
}

impl Culprit {
    fn is_among(&self, parties: &Parties) -> bool {
        self.party.as_ref().is_some_and(|(role, name)| parties.named(*role).contains(name))
    }
}
