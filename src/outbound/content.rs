//! The bytes that one attempt sends: the stored message, with its header edited and signed.

use bytes::Bytes;

use super::setup::Setup;
use super::trouble::{Setback, Trouble};
use crate::config::Smtp;
use crate::mail::header;
use crate::queue::Progress;
use crate::repository::{Content, Delivery, Repository};
use crate::retry::Preprocess;

pub struct Outgoing {
    pub header: Bytes,
    /// Clone it to read it.
    pub content: Content,
    pub size: u64,
}

impl Outgoing {
    pub async fn prepare(
        setup: &Setup,
        smtp: &Smtp,
        delivery: &Delivery,
        repository: &Repository,
    ) -> Result<Self, Setback> {
        let (header, content) = repository.open_body(&delivery.body).await.map_err(Setback::reading)?;
        let mut outgoing = Self { header, content, size: delivery.message.size };

        let furthest = delivery.recipients.iter().map(|row| &row.progress).max_by_key(|progress| progress.attempts);
        if let Some(progress) = furthest.filter(|progress| progress.attempts > 0) {
            outgoing.preprocess(&setup.config.policy(&progress.policy).preprocess, progress);
        }
        if let Some(sender) = &smtp.rewrite_sender {
            outgoing.replace_header(header::rewrite_from(&outgoing.header, sender));
        }
        if let Some(domain) = setup.signers.domain_for(&outgoing.header) {
            let signatures = outgoing.sign(setup, domain).await?;
            outgoing.replace_header([signatures.as_bytes(), &outgoing.header].concat());
        }
        Ok(outgoing)
    }

    async fn sign(&self, setup: &Setup, domain: String) -> Result<String, Setback> {
        let (signers, runtime) = (setup.signers.clone(), tokio::runtime::Handle::current());
        let (header, content) = (self.header.clone(), self.content.clone());
        let pieces = move || {
            let (mut content, runtime) = (content.clone(), runtime.clone());
            let rest =
                std::iter::from_fn(move || runtime.block_on(content.next()).map_err(Setback::reading).transpose());
            std::iter::once(Ok(header.clone())).chain(rest)
        };
        let signed = tokio::task::spawn_blocking(move || signers.sign(&domain, pieces)).await;
        signed.map_err(|error| Setback::new(Trouble::Poisoned, error))?
    }

    fn preprocess(&mut self, edits: &Preprocess, progress: &Progress) {
        if edits.is_empty() {
            return;
        }
        let error = progress.original_error.as_deref().unwrap_or_default();
        let field = |(name, template): &(String, String)| {
            header::text_field(name, &Preprocess::fill(template, progress.attempts, error))
        };
        let added: Vec<u8> = edits.add_headers.iter().flat_map(field).collect();
        self.replace_header(header::edit(&self.header, &edits.remove_headers, &added));
    }

    fn replace_header(&mut self, header: Vec<u8>) {
        self.size = self.size.saturating_sub(self.header.len() as u64) + header.len() as u64;
        self.header = header.into();
    }
}
