//! Rules for what Postfix does to senders: `sender_canonical_maps`, `smtp_generic_maps` and `myorigin`.

use std::collections::BTreeSet;

use serde_json::json;

use super::addresses::Addressing;
use super::maps::MapEntry;
use super::routes::SenderRewrite;
use super::rule;
use crate::import::sheet::Sheet;
use crate::mail::Address;

impl Addressing {
    pub fn sender_rewrites(&self) -> Vec<SenderRewrite> {
        let rewrite = |entry: &MapEntry| {
            let to = if entry.value.starts_with('@') { entry.value.clone() } else { self.completed(&entry.value) };
            SenderRewrite { patterns: self.patterns(entry), to: to.to_lowercase() }
        };
        let mut rewrites: Vec<SenderRewrite> = self.canonical.entries.iter().map(rewrite).collect();
        if self.origin != self.hostname {
            let patterns = vec![format!("*@{}", self.hostname)];
            rewrites.push(SenderRewrite { patterns, to: format!("@{}", self.origin) });
        }
        rewrites
    }

    pub fn add_sender_rules(&self, sheet: &mut Sheet) {
        let canonical = self.canonical.entries.iter().map(|entry| (entry, false));
        let generic = self.generic.entries.iter().map(|entry| (entry, true));
        for (entry, is_final) in canonical.chain(generic) {
            let address = self.rewritten(&entry.value, "{local}");
            let address = if is_final { address } else { self.as_sent(address) };
            sheet.add_if_valid(
                &rule(&entry.origin).with("sender", self.patterns(entry)).with("rewrite_sender", address),
                &entry.origin,
            );
        }
        if self.origin != self.hostname {
            sheet.advise(format!(
                "A bare name gets @{0}, not myorigin. A rule gives senders there @{1}. A bare recipient, also in an \
                 alias file, needs an alias of its own: it is not looked up or sent at @{1}.",
                self.hostname, self.origin
            ));
            let to_origin = rule("myorigin").with("sender", format!("*@{}", self.hostname));
            sheet.add_if_valid(&to_origin.with("rewrite_sender", format!("{{local}}@{}", self.origin)), "myorigin");
        }
        self.hide_from_reply_to(sheet);
    }

    /// Keeps the addresses that `generic` hides out of Reply-To.
    ///
    /// One rule removes a client's Reply-To that shows such an address. But where a message has no Reply-To,
    /// `rewrite_sender` adds one with the old author, if replies can reach that author. So those authors get a
    /// Reply-To with their new address.
    fn hide_from_reply_to(&self, sheet: &mut Sheet) {
        const NAME: &str = "smtp_generic_maps in Reply-To";
        let mut hidden: BTreeSet<String> = self.generic.entries.iter().flat_map(|entry| self.patterns(entry)).collect();
        if hidden.is_empty() {
            return;
        }
        let has_address = json!({ "header": { "Reply-To": "*@*" } });
        // After the rules have seen a Reply-To, the relay completes `root` and `root@localhost` there.
        let hostname = format!("@{}", self.hostname);
        if hidden.iter().any(|pattern| pattern.ends_with(&hostname)) {
            hidden.insert("*@localhost".into());
            let bare = rule(NAME).with("header", json!({ "Reply-To": "*" })).with("unless", has_address.clone());
            sheet.add(&bare.with("remove_headers", "Reply-To"));
        }
        let anywhere = |pattern: &str| format!("*{}*", pattern.trim_matches('*'));
        let addresses: BTreeSet<String> = hidden.iter().map(|pattern| anywhere(pattern)).collect();
        let domains: BTreeSet<String> =
            hidden.iter().map(|pattern| anywhere(&pattern[pattern.rfind('@').unwrap_or(0)..])).collect();
        let removal = rule(NAME).with("header", json!({ "Reply-To": addresses })).with("remove_headers", "Reply-To");
        sheet.add_if_valid(&removal, NAME);

        let can_receive_replies = |pattern: &String| {
            Address::parse(pattern, "").is_none_or(|address| self.files.names().can_receive_replies(&address))
        };
        for entry in &self.generic.entries {
            let authors: Vec<String> = self.patterns(entry).into_iter().filter(can_receive_replies).collect();
            if authors.is_empty() {
                continue;
            }
            let name = format!("{} in Reply-To", entry.origin);
            let field = json!({ "Reply-To": self.rewritten(&entry.value, "{local}") });
            let addition = rule(&name).with("from", authors).with("add_headers", field);
            sheet.add_if_valid(&addition.clone().with("unless", has_address.clone()), &name);
            sheet.add_if_valid(&addition.with("header", json!({ "Reply-To": domains })), &name);
        }
    }
}
