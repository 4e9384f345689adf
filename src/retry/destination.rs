//! A destination: a gateway or a domain, with a queue and a failure timer of its own.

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
    /// The destination that stands for the whole processor. For a gateway, that is the gateway itself. Under MX
    /// delivery it has no mail, and pausing it pauses every domain.
    pub fn whole_processor(&self) -> Self {
        Self { processor: self.processor.clone(), domain: Name::default() }
    }

    pub fn is_gateway(&self) -> bool {
        self.domain.is_empty()
    }
}
