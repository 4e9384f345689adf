//! The PROXY protocol, versions 1 and 2, by which a load balancer names the real client.

use std::io::Cursor;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use proxy_header::{Error, ParseConfig, ProxyHeader};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::client::Client;
use crate::tls::Stream;

/// A proxy sends its header as soon as it connects, so the wait is short.
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds memory, and leaves room for the optional fields of version 2.
const MAX_HEADER: usize = 4096;

pub async fn read_header(mut stream: TcpStream, proxy: IpAddr) -> anyhow::Result<(Box<dyn Stream>, Client)> {
    let mut input = Vec::with_capacity(512);
    let read = async {
        loop {
            match ProxyHeader::parse(&input, ParseConfig::default()) {
                Ok((header, length)) => {
                    return Ok((header.proxied_address().map(|address| address.source.ip()), length));
                }
                Err(Error::BufferTooShort) if input.len() < MAX_HEADER => {
                    ensure!(stream.read_buf(&mut input).await? > 0, "it hung up")
                }
                Err(_) => bail!("what it sent is not one"),
            }
        }
    };
    let (source, length) = tokio::time::timeout(HEADER_TIMEOUT, read).await.context("it sent none in time")??;
    let client = Client { ip: source.unwrap_or(proxy).to_canonical(), is_hidden: source.is_none() };
    // The client's own first bytes may have come with the header.
    let (reader, writer) = stream.into_split();
    Ok((Box::new(tokio::io::join(Cursor::new(input.split_off(length)).chain(reader), writer)), client))
}
