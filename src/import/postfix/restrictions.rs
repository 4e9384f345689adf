//! What a listener's `smtpd_*_restrictions` do to the clients in `mynetworks`, as rules.
//!
//! Postfix goes through each list until a restriction permits or refuses. An OK in an access table ends only that
//! list, so it becomes the `unless` of the list's later rules. What rules cannot express is an obstacle, and a
//! listener with an obstacle relays for nobody.

use serde_json::{Map, Value};

use super::access_table::{AccessTable, Action, Members, Subject};
use super::rule;
use super::settings::MainCf;
use crate::import::sheet::{Sheet, TomlTable};

const STAGES: [&str; 7] = ["client", "helo", "sender", "relay", "recipient", "data", "end_of_data"];
/// Restrictions that look only at the mail or its syntax, and so keep no client out.
const ABOUT_MAIL: [&str; 8] = [
    "reject_non_fqdn",
    "reject_invalid",
    "reject_unknown_sender",
    "reject_unknown_recipient",
    "reject_unlisted",
    "reject_unauth_pipelining",
    "reject_multi_recipient_bounce",
    "reject_unverified",
];
/// Restrictions that refuse all mail that a relay would send on.
const REFUSALS: [&str; 4] = ["reject", "reject_unauth_destination", "defer", "defer_unauth_destination"];
const PERMITS: [&str; 2] = ["permit_mynetworks", "permit"];
/// Mail from `sendmail` and the relay's own bounces have no client, and Postfix does not restrict them.
const ANY_CLIENT: [&str; 2] = ["0.0.0.0/0", "::/0"];

#[derive(Default, PartialEq)]
pub struct Restrictions {
    rules: Vec<TomlTable>,
    /// The rules may stop mail that Postfix lets through.
    are_stricter: bool,
    name_recipients: bool,
}

/// One list of restrictions, as far as it has been read.
#[derive(Default)]
struct Stage {
    /// Those whom an OK has let through.
    permitted: Vec<(Subject, Members)>,
    /// A narrower line takes someone out of an OK, which `unless` cannot express.
    has_gap: bool,
}

impl Restrictions {
    /// An error names the obstacle.
    pub fn read(settings: &MainCf<'_>, sheet: &mut Sheet) -> Result<Self, String> {
        let mut restrictions = Self::default();
        let mut obstacle = None;
        for stage in STAGES {
            let name = format!("smtpd_{stage}_restrictions");
            let mut words = settings.list(&name);
            if let Err(word) = restrictions.take_from(&mut words, &name, settings, sheet) {
                obstacle = obstacle.or(Some(format!("{word} in {name}")));
            }
            let is_usual =
                |word: &str| PERMITS.contains(&word) || REFUSALS.contains(&word) || word == "permit_sasl_authenticated";
            words.retain(|word| !is_usual(word));
            if !words.is_empty() {
                sheet.leave_out(&format!("{name}: {}", words.join(" ")), "");
            }
        }
        obstacle.map_or(Ok(restrictions), Err)
    }

    /// Makes rules of one list, and removes from `words` the tables that are carried over. An error is the obstacle.
    fn take_from(
        &mut self,
        words: &mut Vec<String>,
        name: &str,
        settings: &MainCf<'_>,
        sheet: &mut Sheet,
    ) -> Result<(), String> {
        let mut stage = Stage::default();
        let mut others = Vec::new();
        let mut rest = words.iter().cloned();
        while let Some(word) = rest.next() {
            if PERMITS.contains(&word.as_str()) {
                break;
            }
            if REFUSALS.contains(&word.as_str()) && !stage.permitted.is_empty() {
                let reply = if word.starts_with("defer") { "450 4.7.1" } else { "554 5.7.1" };
                let refusal = rule(&format!("{name}: {word}")).with("reject", format!("{reply} Access denied"));
                self.add(refusal, &stage, Vec::new()).ok_or(word)?;
                break;
            }
            if let Some(subject) = Subject::of_restriction(&word) {
                // Without the delay, Postfix skips a check whose subject it has not been told yet.
                if name.contains("data") || settings.text("smtpd_delay_reject").eq_ignore_ascii_case("no") {
                    return Err(word);
                }
                let table = rest.next().unwrap_or_default();
                let table = AccessTable::read(settings, &word, subject, &table, sheet).ok_or(&word)?;
                self.add_table(&table, subject, &word, &mut stage).ok_or(word)?;
            } else if word.starts_with("permit_") || ABOUT_MAIL.iter().any(|start| word.starts_with(start)) {
                others.push(word);
            } else {
                return Err(word);
            }
        }
        others.extend(rest);
        *words = others;
        Ok(())
    }

    /// `None` if rules cannot express the table at this place in the list.
    fn add_table(&mut self, table: &AccessTable, subject: Subject, check: &str, stage: &mut Stage) -> Option<()> {
        self.are_stricter |= table.lacks_exception;
        self.name_recipients |= subject == Subject::Recipient;
        for (place, (action, members)) in table.groups.iter().enumerate() {
            let mut stopping = rule(check);
            members.condition(subject).for_each(|(key, list)| stopping.set(key, list));
            match action {
                Action::Reject(reply) => stopping.set("reject", reply.as_str()),
                Action::Discard => stopping.set("discard", true),
                Action::Hold => stopping.set("hold", true),
                Action::Permit | Action::Dunno => continue,
            }
            // An earlier refusal needs no exception, because it wins anyway.
            let is_exception = |earlier: &Action| earlier != action && !matches!(earlier, Action::Reject(_));
            let earlier = table.groups[..place].iter().filter(|(earlier, _)| is_exception(earlier));
            self.add(stopping, stage, earlier.map(|(_, members)| (subject, members.clone())).collect())?;
        }
        let mut has_line_that_goes_on = false;
        for (action, members) in &table.groups {
            has_line_that_goes_on |= matches!(action, Action::Dunno | Action::Hold);
            if *action == Action::Permit {
                stage.permitted.push((subject, members.clone()));
                stage.has_gap |= has_line_that_goes_on;
            }
        }
        Some(())
    }

    /// Adds a rule that spares `exceptions`, and those whom `stage` has let through. `None` if no rule can.
    fn add(&mut self, mut rule: TomlTable, stage: &Stage, mut exceptions: Vec<(Subject, Members)>) -> Option<()> {
        if stage.has_gap {
            return None;
        }
        exceptions.extend_from_slice(&stage.permitted);
        if let Some((subject, _)) = exceptions.first() {
            // The conditions of `unless` must all hold, so it cannot say "this client or that sender".
            if exceptions.iter().any(|(other, _)| other != subject) {
                return None;
            }
            let mut all = Members::default();
            exceptions.iter().for_each(|(_, members)| all.add(members));
            let unless: Map<String, Value> =
                all.condition(*subject).map(|(key, list)| (key.into(), list.into())).collect();
            rule.set("unless", unless);
        }
        if !rule.has("client") && !rule.has("client_file") {
            rule.set("client", ANY_CLIENT.to_vec());
        }
        if !rule.is_valid() {
            return None;
        }
        self.rules.push(rule);
        Some(())
    }
}

/// Adds the rules of all the listeners that relay for someone.
pub fn add_rules(listeners: &[Restrictions], has_aliases: bool, sheet: &mut Sheet) {
    let differ = listeners.iter().any(|listener| *listener != listeners[0]);
    let mut added: Vec<&TomlTable> = Vec::new();
    for listener in listeners {
        let meets_aliases = has_aliases && listener.name_recipients;
        for rule in &listener.rules {
            if added.contains(&rule) {
                continue;
            }
            added.push(rule);
            sheet.advise(
                "The rules made from access tables apply at every listener, and to clients that log in. \
                 An OK in such a table lets nobody relay who is not in mynetworks.",
            );
            if meets_aliases {
                sheet.advise(
                    "Postfix applies check_recipient_access before aliases, and rules come after them. So a rule \
                     also stops an alias's targets, and an OK must name the targets and not the alias.",
                );
            }
            if listener.name_recipients && !rule.has("reject") {
                sheet.advise("A rule holds or discards mail for the recipients it matches, and Postfix does for all.");
            }
            if rule.has("discard") && (differ || meets_aliases || listener.are_stricter) {
                sheet.advise("A rule holds what an access table discards, since it may match more mail than Postfix.");
                sheet.add(&rule.clone().with("discard", Value::Null).with("hold", true));
            } else {
                sheet.add(rule);
            }
        }
    }
}
