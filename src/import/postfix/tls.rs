//! The TLS that Postfix would use with a next hop. In doubt, the import chooses the stronger level.

use super::maps::{self, MapEntry, Tables};
use super::settings::{MainCf, words};
use crate::import::sheet::{Sheet, TomlTable};

/// From `smtp_tls_policy_maps`, and the older `smtp_tls_per_site`.
pub struct TlsPolicies {
    entries: Vec<MapEntry>,
    /// Whether every policy could be read. If not, any hop may have had TLS required.
    is_whole: bool,
}

impl TlsPolicies {
    pub fn read(settings: &MainCf<'_>, sheet: &mut Sheet) -> Self {
        let Tables { mut entries, is_whole, .. } = maps::read_tables(settings, "smtp_tls_policy_maps", sheet);
        let per_site = maps::read_tables(settings, "smtp_tls_per_site", sheet);
        entries.extend(per_site.entries);
        let is_whole = is_whole && per_site.is_whole;
        if !is_whole {
            sheet.advise(
                "Some TLS policies cannot be read, so every processor requires TLS. Loosen `tls` where you may.",
            );
        }
        Self { entries, is_whole }
    }

    /// The security level for a next hop as main.cf writes it. An empty hop stands for a domain with no policy.
    pub fn level(&self, settings: &MainCf<'_>, next_hop: &str) -> String {
        let host = next_hop.split(':').next().unwrap_or_default();
        let mut others = vec![host.trim_matches(['[', ']'])];
        others.extend(host.match_indices('.').map(|(dot, _)| &host[dot..]));
        let own = maps::find(&self.entries, next_hop, &[]).map(level_of);
        let level = own.unwrap_or_else(|| {
            // Whether the bare host and its parent domains count depends on the table, so they only raise the level.
            let other = maps::find(&self.entries, next_hop, &others).map(level_of);
            other.filter(|level| requires_tls(level)).unwrap_or_else(|| usual_level(settings))
        });
        if self.is_whole || requires_tls(&level) { level } else { "verify".into() }
    }

    /// For MX delivery: the pattern of each domain's recipients, and its level. The narrower come first.
    pub fn of_domains(&self) -> Vec<(String, String)> {
        let mut entries: Vec<&MapEntry> =
            self.entries.iter().filter(|entry| !entry.key.contains(['[', ':', '@'])).collect();
        entries.retain(|entry| level_of(entry) != "none");
        entries.sort_by_key(|entry| if entry.key.starts_with('.') { usize::MAX - entry.key.len() } else { 0 });
        let with_pattern = |entry: &MapEntry| {
            let subdomains = if entry.key.starts_with('.') { "*" } else { "" };
            let level = level_of(entry);
            let level = if self.is_whole || requires_tls(&level) { level } else { "verify".into() };
            (format!("*@{subdomains}{}", entry.key), level)
        };
        entries.into_iter().map(with_pattern).collect()
    }
}

fn level_of(entry: &MapEntry) -> String {
    words(&entry.value).first().map(|level| level.to_lowercase()).unwrap_or_default()
}

fn requires_tls(level: &str) -> bool {
    !["none", "may", "dane"].contains(&level)
}

fn usual_level(settings: &MainCf<'_>) -> String {
    match settings.text("smtp_tls_security_level").to_lowercase() {
        level if !level.is_empty() => level,
        _ if settings.is_yes("smtp_enforce_tls") => "verify".into(),
        _ if settings.is_yes("smtp_use_tls") || settings.has_compatibility_level([3, 11]) => "may".into(),
        _ => "none".into(),
    }
}

/// Adds the keys for TLS to a processor that already has its gateway and login.
pub fn secured(table: TomlTable, level: &str, settings: &MainCf<'_>, sheet: &mut Sheet) -> TomlTable {
    let has_login = table.has("username");
    if !table.has("gateway") && ["dane", "dane-only"].contains(&level) {
        return table.with("dane", true).with("tls", (level == "dane-only").then_some("required"));
    }
    let tls = match level {
        _ if settings.is_yes("smtp_tls_wrappermode") => "implicit",
        "none" => return table.with("tls", "none"),
        "may" | "dane" if !has_login => "opportunistic",
        _ => "required",
    };
    if tls != "opportunistic" && ["may", "encrypt"].contains(&level) {
        sheet.advise("Postfix took any certificate from a next hop. respool checks it; for a private one, set `ca_file` or `fingerprint`.");
    }
    if !["may", "encrypt", "verify", "secure"].contains(&level) {
        sheet.leave_out(&format!("the TLS security level {level}"), &format!("TLS is {tls} instead"));
    }
    let loads = |file: &str| Some(settings.path(file)).filter(|path| crate::tls::certificates(path).is_ok());
    let ca_file = if tls == "opportunistic" { None } else { settings.take("smtp_tls_CAfile", loads) };
    table.with("tls", tls).with("ca_file", ca_file.as_deref().and_then(|path| path.to_str()))
}
