//! Finds the addresses and ports at which the ranks of one host can be reached from the others.

use std::net::{IpAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;

use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};

use crate::bootstrap::network::{self, Route};
use crate::cli::error::Result;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostNetwork {
    /// Each address with the length of its subnet's prefix, the likeliest first. It is empty in a
    /// job on one host.
    pub addresses: Vec<(IpAddr, u8)>,
    /// A free port for `MASTER_PORT`.
    pub master_port: u16,
    /// Free ports for `RINGFUSE_COORDINATOR`. In an elastic job, each slot has one.
    pub ports: Vec<u16>,
}

impl HostNetwork {
    /// Describes this host, with `count` ports. The ports stay reserved while the returned sockets
    /// are open. The sockets never listen, so the ranks can still bind the ports.
    pub fn of_this_host(count: usize, interface: Option<&str>) -> Result<(Self, Vec<OwnedFd>)> {
        let reserved: Result<Vec<_>, _> = (0..=count).map(|_| Route::ANY.reserve()).collect();
        let reserved = reserved.map_err(|why| format!("cannot reserve a port: {why}"))?;
        let (sockets, mut ports): (Vec<_>, Vec<_>) = reserved.into_iter().unzip();
        let master_port = ports.remove(0);
        let addresses = if ports.is_empty() { Vec::new() } else { own_addresses(interface)? };
        Ok((Self { addresses, master_port, ports }, sockets))
    }

    /// Returns this host's addresses, first those that most probably work from all `others`.
    ///
    /// An address that another host has too, as with Docker's bridge, cannot work. An address in a
    /// subnet that all hosts are in probably does.
    pub fn ranked_addresses(&self, others: &[&Self]) -> Vec<IpAddr> {
        let mut addresses = self.addresses.clone();
        addresses.sort_by_key(|&(ip, prefix)| {
            let count = |is_match: &dyn Fn(IpAddr) -> bool| {
                others.iter().filter(|host| host.addresses.iter().any(|it| is_match(it.0))).count()
            };
            let neighbours = count(&|other| is_same_subnet(ip, other, prefix));
            (count(&|other| other == ip), std::cmp::Reverse(neighbours))
        });
        addresses.into_iter().map(|(ip, _)| ip).collect()
    }
}

fn own_addresses(interface: Option<&str>) -> Result<Vec<(IpAddr, u8)>> {
    let interfaces = network::interfaces()?;
    let with_prefix = |ip: IpAddr| {
        let prefix = interfaces.iter().find(|it| it.ip() == ip).map(|it| match &it.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        });
        (ip, prefix.unwrap_or(u8::MAX))
    };
    let mut addresses = network::addresses(interface)?;
    // The address at which ssh has reached this host is known to work from one other host.
    let connection = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let reached_at = connection.split(' ').nth(2).and_then(|ip| ip.parse().ok());
    addresses.sort_by_key(|&ip| Some(ip) != reached_at);
    Ok(addresses.into_iter().map(with_prefix).collect())
}

fn is_same_subnet(a: IpAddr, b: IpAddr, prefix: u8) -> bool {
    let common_bits = match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    common_bits >= prefix.into()
}

/// Whether a listed host is this one, and so needs no ssh. A name with a user is left to ssh.
pub fn is_this_host(name: &str) -> bool {
    let own = crate::sys::hostname();
    let own_names = ["localhost", &own, own.split('.').next().unwrap_or_default()];
    let is_own_address = |ip: IpAddr| {
        ip.is_loopback()
            || network::interfaces().is_ok_and(|all| all.iter().any(|it| it.ip() == ip))
    };
    own_names.iter().any(|own| own.eq_ignore_ascii_case(name))
        || !name.contains('@')
            && (name, 0).to_socket_addrs().into_iter().flatten().any(|at| is_own_address(at.ip()))
}
