//! Which addresses to listen on, and which to tell the other hosts.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Result, error};
use crate::linux::Poller;
use crate::transport::{Listener, Socket, bind_tcp};

/// Where a member accepts TCP links.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    /// `None` on the coordinator's host, which each member reaches the way that it already has.
    ip: Option<IpAddr>,
    port: u16,
}

/// How this member reaches rank 0, and so how others reach it.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    coordinator: IpAddr,
    /// This end's address. `None` if that is the coordinator's host, where the others may come in
    /// on any interface.
    own: Option<IpAddr>,
}

impl Route {
    /// For a job that stays on this host.
    pub const LOOPBACK: Self = Self::within(IpAddr::V4(Ipv4Addr::LOCALHOST));

    const fn within(ip: IpAddr) -> Self {
        Self { coordinator: ip, own: Some(ip) }
    }

    /// Rank 0's route, if the others are told `address`.
    pub fn of_coordinator(address: &str) -> Self {
        // A host's own name often resolves to loopback there and to something else elsewhere, so
        // only an address that is loopback everywhere keeps the job off the network.
        match address.parse::<SocketAddr>() {
            Ok(literal) if literal.ip().is_loopback() => Self::within(literal.ip()),
            _ if address.to_lowercase().starts_with("localhost:") => Self::LOOPBACK,
            _ => Self { own: None, ..Self::LOOPBACK },
        }
    }

    /// The route that `socket` took to `coordinator`, which is what `address` resolved to.
    pub fn of_connection(
        address: &str,
        coordinator: SocketAddr,
        socket: &Socket,
    ) -> io::Result<Self> {
        let own = socket.local_address()?.ip();
        let is_local = own.is_loopback() || own == coordinator.ip();
        Ok(Self {
            coordinator: coordinator.ip(),
            own: if is_local { Self::of_coordinator(address).own } else { Some(own) },
        })
    }

    /// The same, but with this end on the named interface.
    pub fn through(self, interface: &str) -> Result<Self> {
        let own = addresses(Some(interface))?
            .into_iter()
            .min_by_key(|ip| ip.is_ipv4() != self.coordinator.is_ipv4());
        Ok(Self { own, ..self })
    }

    /// Port 0 is any free port.
    pub fn listen(self, port: u16, poller: &Arc<Poller>) -> io::Result<(Listener, Endpoint)> {
        let listener = self.bind(|ip| Listener::tcp((ip, port).into(), poller))?;
        let endpoint = Endpoint { ip: self.own, port: listener.address()?.port() };
        Ok((listener, endpoint))
    }

    /// A port that nothing else gets while the socket lives, but on which [`listen`](Self::listen) can.
    pub fn reserve(self) -> io::Result<(OwnedFd, u16)> {
        let socket = self.bind(|ip| bind_tcp((ip, 0).into()))?;
        let port = SocketAddr::try_from(rustix::net::getsockname(&socket)?)?.port();
        Ok((socket, port))
    }

    /// This end's address, unless any of the host's may be.
    pub fn only_address(self) -> Option<IpAddr> {
        self.own
    }

    fn bind<T>(self, on: impl Fn(IpAddr) -> io::Result<T>) -> io::Result<T> {
        match self.own {
            Some(ip) => on(ip),
            None => on(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into())),
        }
    }

    pub fn resolve(self, endpoint: Endpoint) -> SocketAddr {
        (endpoint.ip.unwrap_or(self.coordinator), endpoint.port).into()
    }
}

/// The addresses of a list. Never empty.
pub(super) fn split_coordinator(list: &str) -> Result<Vec<String>> {
    let addresses: Vec<_> =
        list.split([',', ';', ' ', '\t', '\n']).filter(|it| !it.is_empty()).collect();
    check_coordinator(addresses.first().unwrap_or(&list))?;
    addresses
        .into_iter()
        .map(|address| check_coordinator(address).map(|_| address.to_owned()))
        .collect()
}

/// The port of a `host:port`.
pub(super) fn check_coordinator(address: &str) -> Result<u16> {
    let is_host = |host: &str| {
        !host.is_empty()
            && !host.contains(['/', ' '])
            && (host.starts_with('[') || !host.contains(':'))
    };
    let port = address
        .rsplit_once(':')
        .filter(|(host, _)| is_host(host))
        .and_then(|(_, port)| port.parse().ok());
    port.filter(|&port| port != 0).ok_or_else(|| {
        error!(Config, "RINGFUSE_COORDINATOR={address:?}: expected host:port, such as node-a:29500 or [fd00::1]:29500")
    })
}

pub(super) fn interfaces() -> Result<Vec<if_addrs::Interface>> {
    if_addrs::get_if_addrs()
        .map_err(|why| error!(System, "cannot list the network interfaces: {why}"))
}

pub(super) fn list(interfaces: &[if_addrs::Interface]) -> String {
    let each = interfaces.iter().map(|found| format!("{} ({})", found.name, found.ip()));
    each.collect::<Vec<_>>().join(", ")
}

/// The addresses of the named interface, or of all that may lead to other hosts. Never empty.
pub(crate) fn addresses(interface: Option<&str>) -> Result<Vec<IpAddr>> {
    let all = interfaces()?;
    let chosen = all.iter().filter(|found| {
        !found.is_link_local() && interface.map_or(!found.is_loopback(), |name| found.name == name)
    });
    let addresses: Vec<IpAddr> = chosen.map(if_addrs::Interface::ip).collect();
    if !addresses.is_empty() {
        return Ok(addresses);
    }
    let known = list(&all);
    Err(match interface {
        Some(name) => error!(
            Config,
            "RINGFUSE_INTERFACE={name:?}: no such interface has an address. This host has {known}"
        ),
        None => error!(Startup, "no interface of this host leads to other hosts. It has {known}"),
    })
}
