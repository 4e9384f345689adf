//! Which rules' conditions hold for each recipient of a message. `over` is left to `limits`.
//!
//! What a rule asks of the message as a whole is worked out once, however many recipients there are.

use std::collections::HashMap;

use super::expansion::Target;
use crate::config::{Authors, Facts, Rule, Rules};
use crate::mail::Address;

/// The rules that match for one recipient, in order, each with its place in the config.
pub type Matched<'a> = Vec<(usize, &'a Rule)>;

/// The rules that match for each recipient. Before the header has come, only rules that are sure to match are given.
pub fn match_all<'a>(rules: &'a Rules, facts: &Facts<'_>, targets: &[Target]) -> Vec<Matched<'a>> {
    let mut matcher =
        Matcher { rules, facts, candidates: rules.candidates_for_message(facts), message_matches: HashMap::new() };
    targets.iter().map(|target| matcher.rules_for(target)).collect()
}

struct Matcher<'a, 'f, 'm> {
    rules: &'a Rules,
    facts: &'f Facts<'m>,
    candidates: Vec<usize>,
    /// By the rule's place.
    message_matches: HashMap<usize, MessageMatch>,
}

/// What one rule makes of the message, whoever it is for.
#[derive(Clone, Copy)]
struct MessageMatch {
    conditions_hold: bool,
    /// Also true if only the header can tell, and the header has not come yet.
    exception_may_hold: bool,
}

impl<'a> Matcher<'a, '_, '_> {
    fn rules_for(&mut self, target: &Target) -> Matched<'a> {
        let mut forms = target.recipient.address.forms();
        let of_final = forms.len();
        forms.extend(target.led_by.iter().flat_map(Address::forms));
        let mut places = self.candidates.clone();
        places.extend(forms.iter().flat_map(|form| self.rules.asking_for(form)));
        places.sort_unstable();
        places.dedup();
        places.retain(|place| self.is_match(*place, &forms, &forms[..of_final]));
        places.into_iter().map(|place| (place, &self.rules.all[place])).collect()
    }

    /// A rule's `recipient` matches any address on the way, but that of its `unless` only the final one.
    fn is_match(&mut self, place: usize, on_the_way: &[String], recipient: &[String]) -> bool {
        let rule = &self.rules.all[place];
        let facts = self.facts;
        if !rule.conditions.hold_for_recipient(facts, on_the_way) {
            return false;
        }
        if rule.final_recipient.is_given() && !rule.final_recipient.match_any(recipient, facts.envelope) {
            return false;
        }
        let message = *self.message_matches.entry(place).or_insert_with(|| match_message(rule, facts));
        let is_excepted = message.exception_may_hold
            && rule.unless.as_ref().is_some_and(|unless| unless.hold_for_recipient(facts, recipient));
        message.conditions_hold && !is_excepted
    }
}

fn match_message(rule: &Rule, facts: &Facts<'_>) -> MessageMatch {
    let conditions_hold = rule.conditions.hold_for_message(facts, Authors::Any) == Some(true);
    let exception_may_hold = conditions_hold
        && rule.unless.as_ref().is_some_and(|unless| unless.hold_for_message(facts, Authors::All) != Some(false));
    MessageMatch { conditions_hold, exception_may_hold }
}
