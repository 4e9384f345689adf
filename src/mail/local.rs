//! The names by which programs on this machine address each other.

use super::Address;

/// Names under these endings are not in the public DNS, so nobody outside can answer mail from them.
const PRIVATE_ENDINGS: [&str; 7] =
    [".local", ".localdomain", ".localhost", ".lan", ".internal", ".home.arpa", ".invalid"];

#[derive(Clone, Debug)]
pub struct LocalNames {
    hostname: String,
    short_forms: Vec<String>,
}

impl LocalNames {
    /// The domain that a bare name such as `root` has until intake completes it.
    pub const OF_BARE_NAME: &str = "localhost";

    /// `machine` is what the kernel calls this machine.
    pub fn new(hostname: &str, machine: &str) -> Self {
        let first_label = |name: &'_ str| name.split('.').next().unwrap_or(name).to_owned();
        let short_forms =
            vec!["localhost".into(), "localhost.localdomain".into(), first_label(hostname), first_label(machine)];
        Self { hostname: hostname.into(), short_forms }
    }

    pub fn hostname(&self) -> &str {
        &self.hostname
    }

    pub fn has_full_name(&self) -> bool {
        !self.is_short_form(&self.hostname)
    }

    /// Whether `domain` means this machine, but would mean nothing to another.
    pub fn is_short_form(&self, domain: &str) -> bool {
        self.short_forms.iter().any(|form| form.eq_ignore_ascii_case(domain))
    }

    pub fn is_local(&self, address: &Address) -> bool {
        self.is_short_form(address.domain()) || address.dns_domain() == self.hostname
    }

    /// Puts the host name in the place of a short form.
    pub fn complete(&self, address: Address) -> Address {
        if !self.is_short_form(address.domain()) {
            return address;
        }
        Address::stored(format!("{}@{}", address.local_part(), self.hostname))
    }

    /// Whether a reply from outside could reach this address.
    pub fn can_receive_replies(&self, address: &Address) -> bool {
        let domain = address.dns_domain();
        let is_public = domain.contains('.')
            && !domain.starts_with('[')
            && !PRIVATE_ENDINGS.iter().any(|ending| domain.ends_with(ending));
        is_public && !self.is_local(address)
    }
}
