//! What must hold when hops block, reject campaigns and greylist. That good mail does not wait for
//! any of it is checked in `invariants`.

use std::collections::{BTreeMap, BTreeSet};

use super::configs::STEADY_HOP;
use super::configs::on_the_wire;
use super::hop::{BLOCKED, NOT_WANTED};
use super::ledger::{Ledger, Transaction};
use super::log;
use super::scenario::{Scenario, Step};
use crate::queue::Command;
use crate::repository::ViewRow;

pub fn check(ledger: &Ledger, scenario: &Scenario, dead: &[ViewRow], history: &[ViewRow]) -> Vec<String> {
    let mut breaches = Vec::new();
    if log::so_far().contains("destination failing processor=\"steady\"") {
        breaches.push("a hop was paused, although it only rejected and greylisted".into());
    }
    breaches.extend(untrue_endings(ledger, dead));
    breaches.extend(too_many_bounces(ledger, dead, history));
    if !is_mail_sent_again_by_hand(scenario) {
        breaches.extend(too_many_offers_of_kept_mail(ledger, scenario));
        breaches.extend(greylisting_that_cost_more_than_one_retry(ledger));
    }
    breaches
}

fn is_in_unknown_words(reply: &str) -> bool {
    reply.contains(BLOCKED) || reply == NOT_WANTED
}

fn is_mail_sent_again_by_hand(scenario: &Scenario) -> bool {
    let commands = [Command::Retry, Command::Replay];
    scenario.steps.iter().any(|(_, step)| matches!(step, Step::Change { command, .. } if commands.contains(command)))
}

/// Rejected mail was rejected by a hop, and mail that ran out on a hop's answers was offered to one.
fn untrue_endings(ledger: &Ledger, dead: &[ViewRow]) -> Vec<String> {
    let mut breaches = Vec::new();
    for letter in dead {
        let recipient = on_the_wire(letter.text("recipient")).to_owned();
        let error = letter.text("last_error");
        let was_blocked = |one: &Transaction| {
            one.is_blocked
                && one.sender == letter.text("sender")
                && (one.named.is_empty() || one.named.contains(&recipient))
        };
        let is_shown_by = |one: &Transaction| match letter.text("cause") {
            "rejected" => was_blocked(one) || one.rejected.contains(&recipient),
            // The relay quotes a reply that came out of turn, though no hop gave it for this mail.
            "exhausted" if error.contains("out of turn") => true,
            "exhausted" if is_in_unknown_words(error) || error.contains("greylisted") => {
                was_blocked(one) || one.named.contains(&recipient)
            }
            _ => true,
        };
        if !ledger.transactions.is_empty() && !ledger.transactions.iter().any(is_shown_by) {
            breaches.push(format!("{recipient} ended as {} with {error:?}, but no hop said so", letter.text("cause")));
        }
    }
    breaches
}

/// A scenario lasts less than ten minutes, unless its clock jumps.
fn too_many_bounces(ledger: &Ledger, dead: &[ViewRow], history: &[ViewRow]) -> Vec<String> {
    // Kept mail that is given up ends with no answer from a host.
    let answered = history.iter().filter(|row| !row.text("remote").is_empty());
    let answered: BTreeSet<(&str, &str)> = answered.map(|row| (row.text("id"), row.text("recipient"))).collect();
    let mut bounced: BTreeMap<(&str, &str), BTreeSet<&str>> = BTreeMap::new();
    for letter in dead.iter().filter(|letter| letter.text("cause") == "rejected") {
        let processor = letter.text("source_processor");
        let reply = letter.text("last_error");
        // With two hosts, the second may accept a recipient like one that the first refused.
        let may_be_about_mailboxes = processor == "outbound" && reply.ends_with("Rcpt");
        let is_limited = processor != "direct" && is_in_unknown_words(reply) && !may_be_about_mailboxes;
        if is_limited && answered.contains(&(letter.text("id"), letter.text("recipient"))) {
            bounced.entry((processor, reply)).or_default().insert(letter.text("id"));
        }
    }
    bounced.retain(|_, ids| ids.len() > 5 * (1 + ledger.clock_jumps.len()));
    bounced.iter().map(|((processor, reply), ids)| format!("{processor} bounced {} for {reply:?}", ids.len())).collect()
}

/// The probes come a second apart at least. A reload or a jump of the clock lets five more go.
fn too_many_offers_of_kept_mail(ledger: &Ledger, scenario: &Scenario) -> Option<String> {
    let refused = ledger.transactions.iter().filter(|one| one.hop == STEADY_HOP && one.subject.starts_with("spam"));
    let messages: BTreeSet<&str> = refused.clone().map(|one| &*one.subject).collect();
    let seconds = refused.clone().next_back()?.began_at.as_secs() as usize;
    let is_disruption = |step: &Step| matches!(step, Step::Reload(_) | Step::JumpClock | Step::Crash);
    let disruptions = scenario.steps.iter().filter(|(_, step)| is_disruption(step)).count();
    let offered_again = refused.count() - messages.len();
    let most = seconds + 5 * disruptions + messages.len() * ledger.crashes.len();
    (offered_again > most)
        .then(|| format!("rejected mail was offered again {offered_again} times in {seconds} seconds"))
}

fn greylisting_that_cost_more_than_one_retry(ledger: &Ledger) -> Vec<String> {
    let mut offers: BTreeMap<&str, usize> = BTreeMap::new();
    let at_steady_hop = ledger.transactions.iter().filter(|one| one.hop == STEADY_HOP);
    for name in at_steady_hop.flat_map(|one| &one.named).filter(|name| name.starts_with("grey")) {
        *offers.entry(name).or_default() += 1;
    }
    // A stop may cut off a transaction.
    offers.retain(|_, count| *count > 2 + ledger.standstills.len());
    offers.iter().map(|(name, count)| format!("{name} was greylisted once, and offered {count} times")).collect()
}
