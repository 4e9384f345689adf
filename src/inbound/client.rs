//! Who is at the other end of a connection.

use std::net::{IpAddr, Ipv6Addr};

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub ip: IpAddr,
    /// A proxy did not say whose connection this is, so `ip` is the proxy's own and proves nothing.
    pub is_hidden: bool,
}

/// The address that limits are counted by. For IPv6 that is the /64, since one customer has all of it.
pub fn owner_of(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        IpAddr::V4(_) => ip,
    }
}
