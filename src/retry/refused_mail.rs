//! Which mail a pause holds, when the pause began with a refusal of mail.
//!
//! Words such as "quota exceeded" may be about the whole account, or about one message, sender or
//! domain. So such a pause holds only mail that is like the refused mail. It holds a message if
//!
//! - ten messages with the same sender, author and domain were refused; or
//! - the same sender and author were refused at twenty domains; or
//! - the last ten tries were all refused, and its sender, its author and its domain have each been refused.
//!
//! The list begins anew with each probe, since a block may have been lifted for some senders.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Stage;
use crate::clock::{Timestamp, as_millis};
use crate::mail::{Address, Message};

/// Until this many messages are refused, each may be at fault for a reason of its own.
const FREE_TRIES: u64 = 10;
/// With this many refused domains, the domain is not the reason.
const MAX_DOMAINS: usize = 20;
/// The list is stored with each refusal. Mail whose entry drops out of it only gets another try.
const MAX_ENTRIES: usize = 200;
/// After so many refusals in a row, earlier successes no longer show that other mail gets through.
const BLOCKED_AFTER: u64 = 5;
/// Each new list causes a new search of the queue, so a list is kept this long however short the pauses are.
const SHORTEST_ROUND: Duration = Duration::from_secs(30);

/// What a hop may hold against one recipient's mail, other than its content. All in lower case.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    sender: String,
    author: String,
    /// Empty in the list, for a refusal that came before the hop had heard a recipient.
    domain: String,
}

impl Names {
    pub fn new(sender: &str, author: Option<&str>, recipient: &Address) -> Self {
        Self {
            sender: sender.to_lowercase(),
            author: author.unwrap_or_default().to_lowercase(),
            domain: recipient.dns_domain().into_owned(),
        }
    }

    /// The message's names for each domain among `recipients`.
    pub fn of<'a>(message: &Message, recipients: impl Iterator<Item = &'a Address>) -> Vec<Self> {
        let sender = message.envelope.sender_text();
        let mut all: Vec<Self> = recipients.map(|to| Self::new(sender, message.author.as_deref(), to)).collect();
        all.sort_unstable_by(|a, b| a.domain.cmp(&b.domain));
        all.dedup();
        all
    }

    fn has_source_of(&self, other: &Self) -> bool {
        self.sender == other.sender && self.author == other.author
    }

    fn covers_domain_of(&self, other: &Self) -> bool {
        self.domain.is_empty() || self.domain == other.domain
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct RefusedNames {
    names: Names,
    refusals: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefusedMail {
    /// The stage of the last refusal that began or lengthened the pause.
    pub stage: Stage,
    /// When the attempt that began the pause had begun.
    #[serde(with = "as_millis")]
    pub first_refused_at: Timestamp,
    /// The attempt before the pause succeeded, so the setup has worked as it is.
    pub follows_success: bool,
    pub refusals_in_a_row: u64,
    /// Like `refusals_in_a_row`, but counted only since the list was begun.
    listed_in_a_row: u64,
    has_any_passed: bool,
    has_passed_since_listed: bool,
    #[serde(with = "as_millis")]
    listed_since: Timestamp,
    /// Goes up whenever mail that was held may no longer be.
    pub generation: u64,
    /// The newest last.
    entries: Vec<RefusedNames>,
}

impl RefusedMail {
    pub fn new(stage: Stage, first_refused_at: Timestamp, follows_success: bool, now: Timestamp) -> Self {
        Self {
            stage,
            first_refused_at,
            follows_success,
            refusals_in_a_row: 0,
            listed_in_a_row: 0,
            has_any_passed: false,
            has_passed_since_listed: false,
            listed_since: now,
            generation: 0,
            entries: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether other mail is getting through during the pause.
    pub fn is_partial(&self) -> bool {
        self.has_any_passed && self.refusals_in_a_row < BLOCKED_AFTER
    }

    pub fn note_refusal(&mut self, stage: Stage, refused: Vec<Names>) {
        self.refusals_in_a_row += 1;
        self.listed_in_a_row += 1;
        for mut names in refused.into_iter().take(MAX_DOMAINS) {
            if stage == Stage::Sender {
                names.domain.clear();
            }
            let known = self.entries.iter().position(|entry| entry.names == names);
            let earlier = known.map_or(0, |place| self.entries.remove(place).refusals);
            self.entries.push(RefusedNames { names, refusals: earlier + 1 });
        }
        self.entries.drain(..self.entries.len().saturating_sub(MAX_ENTRIES));
    }

    pub fn note_success(&mut self, passed: &[Names]) {
        let is_disproved = |entry: &RefusedNames| {
            passed.iter().any(|names| entry.names.has_source_of(names) && entry.names.covers_domain_of(names))
        };
        self.entries.retain(|entry| !is_disproved(entry));
        if self.listed_in_a_row >= FREE_TRIES || !self.has_passed_since_listed {
            self.generation += 1;
        }
        self.refusals_in_a_row = 0;
        self.listed_in_a_row = 0;
        self.has_any_passed = true;
        self.has_passed_since_listed = true;
    }

    /// Empties the list after a failed probe, unless the list is younger than `SHORTEST_ROUND`.
    pub fn begin_anew(&mut self, stage: Stage, now: Timestamp) {
        self.stage = stage;
        if !(self.listed_since..self.listed_since + SHORTEST_ROUND).contains(&now) {
            self.entries.clear();
            self.listed_in_a_row = 0;
            self.has_passed_since_listed = false;
            self.listed_since = now;
            self.generation += 1;
        }
    }

    pub fn holds(&self, names: &Names) -> bool {
        let same_source = self.entries.iter().filter(|entry| entry.names.has_source_of(names));
        let same_domain = same_source.clone().filter(|entry| entry.names.covers_domain_of(names));
        same_domain.map(|entry| entry.refusals).sum::<u64>() >= FREE_TRIES
            || same_source.count() >= MAX_DOMAINS
            || (self.listed_in_a_row >= FREE_TRIES && self.new_names(names) == 0)
    }

    /// Like `holds`, for mail that was itself refused. A block of the whole account may have been
    /// lifted, while the pause goes on for one sender.
    pub fn holds_refused(&self, names: &Names) -> bool {
        let is_like = |entry: &RefusedNames| entry.names.has_source_of(names) && entry.names.covers_domain_of(names);
        !self.has_passed_since_listed || self.entries.iter().any(is_like) || self.holds(names)
    }

    /// How many of a message's sender, author and domain have not been refused. The more there are, the likelier the
    /// message is to get through.
    pub fn new_names(&self, names: &Names) -> usize {
        let refused = || self.entries.iter().map(|entry| &entry.names);
        let covers_domain =
            |other: &Names| other.domain == names.domain || (other.domain.is_empty() && other.sender == names.sender);
        let is_new = [
            refused().all(|other| other.sender != names.sender),
            refused().all(|other| other.author != names.author),
            !refused().any(covers_domain) && !self.has_many_domains(),
        ];
        is_new.into_iter().map(usize::from).sum()
    }

    fn has_many_domains(&self) -> bool {
        let mut domains: Vec<&str> = Vec::new();
        for entry in &self.entries {
            if !domains.contains(&&*entry.names.domain) {
                domains.push(&entry.names.domain);
            }
            if domains.len() >= MAX_DOMAINS {
                return true;
            }
        }
        false
    }

    /// The one sender of all the refused mail, if there is only one.
    pub fn only_sender(&self) -> Option<&str> {
        let sender = &self.entries.first()?.names.sender;
        let is_only_sender = self.entries.iter().all(|entry| entry.names.sender == *sender);
        if is_only_sender { Some(sender.as_str()) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(sender: u32, domain: u32) -> Names {
        Names { sender: format!("s{sender}"), author: format!("s{sender}"), domain: format!("d{domain}") }
    }

    /// Offers each message that is not held, has it refused, and gives how many were offered.
    fn refuse_all(list: &mut RefusedMail, mail: impl Iterator<Item = Names>) -> usize {
        let mut offered = 0;
        for names in mail {
            if !list.holds(&names) {
                list.note_refusal(Stage::Message, vec![names]);
                offered += 1;
            }
        }
        offered
    }

    fn empty_list() -> RefusedMail {
        RefusedMail::new(Stage::Message, Timestamp::MIN, false, Timestamp::MIN)
    }

    #[test]
    fn a_block_of_the_account_costs_few_tries() {
        assert_eq!(refuse_all(&mut empty_list(), (0..1000).map(|n| names(n / 100, n % 10))), 19);
        assert_eq!(refuse_all(&mut empty_list(), (0..1000).map(|n| names(0, n))), 20);
    }

    #[test]
    fn a_new_sender_goes_however_many_have_been_refused() {
        let mut list = empty_list();
        refuse_all(&mut list, (0..1000).map(|n| names(n, 0)));
        assert!(!list.holds(&names(1000, 0)));
    }

    #[test]
    fn once_other_mail_passes_only_the_very_names_that_were_refused_are_held() {
        let mut list = empty_list();
        refuse_all(&mut list, (0..50).map(|_| names(1, 0)));
        list.note_success(&[names(2, 2)]);
        refuse_all(&mut list, (0..50).map(|_| names(0, 1)));
        list.note_success(&[names(2, 2)]);

        assert_eq!([names(1, 0), names(0, 1), names(0, 0)].map(|names| list.holds(&names)), [true, true, false]);
    }
}
