//! What has a queue and a failure timer of its own.

use std::sync::Arc;

/// A processor's name or a domain; cheap to copy.
pub type Name = Arc<str>;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    pub processor: Name,
    /// Empty for a gateway, so that changing the gateway rewrites no queued mail.
    pub domain: Name,
}

impl Destination {
    /// A gateway itself. Under MX delivery it has no mail, and a pause of it holds for every domain.
    pub fn whole_processor(&self) -> Self {
        Self { processor: self.processor.clone(), domain: Name::default() }
    }

    pub fn is_gateway(&self) -> bool {
        self.domain.is_empty()
    }
}
