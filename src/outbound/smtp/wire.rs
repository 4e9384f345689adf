//! The socket to a next hop, with a time-out on every wait.
//!
//! lettre writes our commands, reads the server's features and does SASL. Its connection type is
//! not used, because it cannot pipeline, time out, or abandon a body half way.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, ClientConfig};
use tokio_util::sync::CancellationToken;

use super::failure::{Failure, Step, during};
use super::reply;
use crate::mail::Reply;
use crate::outbound::trouble::Trouble;
use crate::retry::Symptom;
use crate::text::exact;
use crate::tls::{Stream, cause_of, explain, is_too_old};

/// How long each step with one host may take.
#[derive(Clone)]
pub struct Patience {
    pub peer: String,
    /// Replaces every step's own time-out.
    pub timeout: Option<Duration>,
    pub stopping: CancellationToken,
}

impl Patience {
    pub async fn wait<T>(&self, step: Step, work: impl Future<Output = io::Result<T>>) -> Result<T, Failure> {
        // From RFC 5321 §4.5.3.2, where it names one.
        let limit = self.timeout.unwrap_or(match step {
            Step::Dns | Step::Connect => Duration::from_secs(30),
            Step::Tls => Duration::from_mins(1),
            Step::Data => Duration::from_mins(3),
            Step::Dot => Duration::from_mins(10),
            _ => Duration::from_mins(5),
        });
        tokio::select! {
            biased;
            result = work => result.map_err(|error| self.broken(step, &error)),
            // Hanging up after the dot would have the message sent twice.
            () = self.stopping.cancelled(), if step != Step::Dot => Err(Failure::new(step, Trouble::Interrupted, "the relay is stopping")),
            () = tokio::time::sleep(limit) => {
                Err(Failure::new(step, Trouble::TimedOut, format!("{} timed out ({}) {}", self.peer, exact(limit), during(step))))
            }
        }
    }

    fn broken(&self, step: Step, error: &io::Error) -> Failure {
        let peer = &self.peer;
        match cause_of(error) {
            Some(cause) if is_too_old(cause) => Failure::new(
                step,
                Trouble::Misconfigured(Symptom::OldTls),
                format!("the TLS handshake with {peer} failed: {}", explain(cause)),
            ),
            Some(bad @ (rustls::Error::InvalidCertificate(_) | rustls::Error::General(_))) => Failure::new(
                step,
                Trouble::Misconfigured(Symptom::UntrustedCertificate),
                format!("the TLS certificate of {peer} is not trusted: {}", explain(bad)),
            ),
            _ if step == Step::Connect => {
                Failure::new(step, Trouble::Broken, format!("cannot connect to {peer}: {error}"))
            }
            _ => {
                Failure::new(step, Trouble::Broken, format!("lost the connection to {peer} {}: {error}", during(step)))
            }
        }
    }
}

/// What vouches for the certificate of a next hop.
#[derive(Clone, Copy, PartialEq)]
pub enum Protection {
    Unverified,
    Verified,
    MtaSts,
    Dane,
}

pub struct Wire {
    stream: Box<dyn Stream>,
    unread: Vec<u8>,
    pub patience: Patience,
    /// As history shows it.
    pub tls: Option<&'static str>,
}

impl Wire {
    pub fn new(stream: impl Stream + 'static, patience: Patience) -> Self {
        Self { stream: Box::new(stream), unread: Vec::with_capacity(1024), patience, tls: None }
    }

    pub async fn write(&mut self, step: Step, bytes: &[u8]) -> Result<(), Failure> {
        let stream = &mut self.stream;
        self.patience.wait(step, async { stream.write_all(bytes).await.and(stream.flush().await) }).await
    }

    pub async fn reply(&mut self, step: Step) -> Result<Reply, Failure> {
        let Self { stream, unread, patience, .. } = self;
        let read = async {
            loop {
                if let Some((reply, length)) =
                    reply::parse(unread).map_err(|problem| io::Error::other(format!("it {problem}")))?
                {
                    unread.drain(..length);
                    return Ok(reply);
                }
                if stream.read_buf(unread).await? == 0 {
                    return Err(io::Error::other("it hung up"));
                }
            }
        };
        patience.wait(step, read).await
    }

    pub async fn ask(&mut self, step: Step, command: &str) -> Result<Reply, Failure> {
        self.write(step, command.as_bytes()).await?;
        self.reply(step).await
    }

    /// Whether the server has said something that nothing asked for.
    pub fn is_out_of_step(&self) -> bool {
        !self.unread.is_empty()
    }

    /// What came before the handshake is dropped: anyone on the path could have written it.
    pub async fn into_tls(
        self,
        config: &Arc<ClientConfig>,
        host: &str,
        protection: Protection,
    ) -> Result<Self, Failure> {
        let name = ServerName::try_from(host.to_owned())
            .map_err(|error| Failure::new(Step::Tls, Trouble::Broken, format!("{host}: {error}")))?;
        let stream =
            self.patience.wait(Step::Tls, TlsConnector::from(config.clone()).connect(name, self.stream)).await?;
        let is_newest = stream.get_ref().1.protocol_version() == Some(rustls::ProtocolVersion::TLSv1_3);
        let [older, newest] = match protection {
            Protection::Unverified => ["TLSv1.2", "TLSv1.3"],
            Protection::Verified => ["TLSv1.2 (verified)", "TLSv1.3 (verified)"],
            Protection::MtaSts => ["TLSv1.2 (MTA-STS)", "TLSv1.3 (MTA-STS)"],
            Protection::Dane => ["TLSv1.2 (DANE)", "TLSv1.3 (DANE)"],
        };
        Ok(Self { tls: Some(if is_newest { newest } else { older }), ..Self::new(stream, self.patience) })
    }
}

/// Turns any reply but a 2xx into a failure.
pub fn accepted(step: Step, reply: Reply) -> Result<Reply, Failure> {
    if reply.is_success() { Ok(reply) } else { Err(Failure::refused(step, reply)) }
}
