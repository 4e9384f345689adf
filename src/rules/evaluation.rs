//! What the rules that match do to a message.

use std::collections::{BTreeMap, HashSet};

use wildmatch::WildMatch;

use super::counts::Counts;
use super::limits::Charges;
use super::matching::Matched;
use crate::clock::Timestamp;
use crate::config::{Facts, Rule, Rules};
use crate::mail::{Address, Notify, Priority, Recipient, header};
use crate::retry::Name;

/// A message has only one of each of these fields, so a rule's field replaces the client's.
const SINGLE_FIELDS: [&str; 8] = ["From", "Sender", "Reply-To", "To", "Cc", "Subject", "Date", "Message-ID"];

#[derive(Clone, Debug, PartialEq)]
pub struct Rejection {
    pub reply: String,
    pub rule: Name,
}

#[derive(Debug, Default)]
pub struct RuleEffects {
    /// If the message is rejected, the other effects do not apply.
    pub rejection: Option<Rejection>,
    pub matched: Vec<Name>,
    pub addressees: Vec<Addressee>,
    pub discarded: Vec<Recipient>,
    pub send_as: Option<Address>,
    pub added_fields: Vec<(String, String)>,
    pub removed_fields: Vec<WildMatch>,
    /// What to count if the message is accepted.
    pub charges: Charges,
}

/// Someone who gets the mail.
#[derive(Debug)]
pub struct Addressee {
    pub recipient: Recipient,
    pub held_by: Option<Name>,
    /// `None` if no rule in the config sets a priority.
    pub priority: Option<Priority>,
}

/// `matches` is what `match_all` gives for `recipients`.
pub fn evaluate(
    rules: &Rules,
    facts: &Facts<'_>,
    recipients: &[Recipient],
    mut matches: Vec<Matched<'_>>,
    counts: &Counts,
    now: Timestamp,
) -> RuleEffects {
    let mut effects = RuleEffects::default();
    for matched in &mut matches {
        effects.charges.add_recipient(matched, facts, counts, now);
    }
    let in_order: BTreeMap<usize, &Rule> = matches.iter().flatten().copied().collect();
    for rule in in_order.into_values() {
        effects.act_on_message(rule, facts);
    }
    let mut list =
        AddresseeList { usual_priority: rules.has_priorities.then_some(Priority::Normal), ..AddresseeList::default() };
    for (recipient, matched) in recipients.iter().zip(&matches) {
        let recipient = Recipient { rules: names_of(matched), ..recipient.clone() };
        if first(matched, |rule| rule.discard) == Some(true) {
            effects.discarded.push(recipient);
            continue;
        }
        match first(matched, |rule| Some(&rule.redirect).filter(|others| !others.is_empty())) {
            Some(others) => others.iter().for_each(|other| list.add(redirected(&recipient, other), matched)),
            None => list.add(recipient, matched),
        }
    }
    // Copies are added last. An address that is also a real recipient then stays one, and its failure still causes a
    // bounce.
    for (recipient, matched) in recipients.iter().zip(&matches) {
        for address in matched.iter().flat_map(|(_, rule)| &rule.copy) {
            let original = Some(recipient.address.to_string());
            let notify = Some(Notify::default());
            list.add(
                Recipient { original, notify, rules: names_of(matched), ..Recipient::plain(address.clone()) },
                matched,
            );
        }
    }
    RuleEffects { addressees: list.addressees, ..effects }
}

/// At RCPT: whether a rule is sure to reject this recipient, whatever the message turns out to say.
/// `charges` holds the earlier recipients' charges. This recipient's are added if it is accepted.
pub fn screen(
    mut matched: Matched<'_>,
    facts: &Facts<'_>,
    charges: &mut Charges,
    counts: &Counts,
    now: Timestamp,
) -> Option<Rejection> {
    let mut with_this_one = charges.clone();
    with_this_one.add_recipient(&mut matched, facts, counts, now);
    let rejection = first(&matched, rejection_by);
    if rejection.is_none() {
        *charges = with_this_one;
    }
    rejection
}

fn rejection_by(rule: &Rule) -> Option<Rejection> {
    Some(Rejection { reply: rule.reject.clone()?, rule: rule.name.clone() })
}

/// Where two rules set the same thing, the first wins.
fn first<'a, T>(matched: &[(usize, &'a Rule)], setting: impl Fn(&'a Rule) -> Option<T>) -> Option<T> {
    matched.iter().find_map(|(_, rule)| setting(rule))
}

fn names_of(matched: &[(usize, &Rule)]) -> Option<String> {
    let names: Vec<&str> = matched.iter().map(|(_, rule)| &*rule.name).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

fn redirected(recipient: &Recipient, to: &Address) -> Recipient {
    // A bounce then names the address that the sender wrote to (RFC 3461 §5.2.7.2).
    let orcpt = recipient.orcpt.clone().or_else(|| Some(format!("rfc822;{}", recipient.address)));
    let orcpt = orcpt.filter(|orcpt| orcpt.len() <= Recipient::MAX_ORCPT);
    Recipient { address: to.clone(), orcpt, original: Some(recipient.address.to_string()), ..recipient.clone() }
}

#[derive(Default)]
struct AddresseeList {
    addressees: Vec<Addressee>,
    seen: HashSet<String>,
    usual_priority: Option<Priority>,
}

impl AddresseeList {
    /// No address gets two copies. `Bob` and `bob` may be two mailboxes (RFC 5321 §2.4).
    fn add(&mut self, recipient: Recipient, matched: &[(usize, &Rule)]) {
        let key = format!("{}@{}", recipient.address.local_part(), recipient.address.dns_domain());
        if !self.seen.insert(key) {
            return;
        }
        let held_by = match matched.iter().find(|(_, rule)| rule.hold.is_some()) {
            Some((_, rule)) if rule.hold == Some(true) => Some(rule.name.clone()),
            _ => None,
        };
        let priority = first(matched, |rule| rule.priority).or(self.usual_priority);
        self.addressees.push(Addressee { recipient, held_by, priority });
    }
}

impl RuleEffects {
    /// What becomes of mail when there are no rules.
    pub fn unchanged(recipients: Vec<Recipient>) -> Self {
        let addressees = recipients.into_iter().map(|recipient| Addressee { recipient, held_by: None, priority: None });
        Self { addressees: addressees.collect(), ..Self::default() }
    }

    fn act_on_message(&mut self, rule: &Rule, facts: &Facts<'_>) {
        self.matched.push(rule.name.clone());
        if self.rejection.is_none() {
            self.rejection = rejection_by(rule);
        }
        if self.send_as.is_none() {
            self.send_as = rule.rewrite_sender.as_ref().and_then(|sender| sender.fill(facts.envelope));
        }
        self.removed_fields.extend(rule.remove_headers.iter().cloned());
        for (name, template) in &rule.add_headers {
            if !self.added_fields.iter().any(|(known, _)| known.eq_ignore_ascii_case(name)) {
                let value = template.fill(facts.envelope, |value| Some(value.unwrap_or_default().to_owned()));
                self.added_fields.push((name.clone(), value.unwrap_or_default()));
            }
        }
    }

    pub fn removes(&self, field: &str) -> bool {
        self.removed_fields.iter().any(|pattern| pattern.matches(field))
    }

    pub fn remove_fields(&self, message: Vec<u8>) -> Vec<u8> {
        if self.removed_fields.is_empty() {
            return message;
        }
        header::retain(&message, |field| !self.removes(field.name()), b"")
    }

    pub fn add_fields(&self, message: Vec<u8>) -> Vec<u8> {
        if self.added_fields.is_empty() {
            return message;
        }
        let names: Vec<&String> = self.added_fields.iter().map(|(name, _)| name).collect();
        let added: Vec<u8> =
            self.added_fields.iter().flat_map(|(name, value)| header::text_field(name, value)).collect();
        header::retain(&message, |field| !(field.is_any(&SINGLE_FIELDS) && field.is_any(&names)), &added)
    }
}
