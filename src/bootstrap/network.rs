//! Chooses the IP address on which a member listens, and the one that it tells the other hosts.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::error::{Result, error};
use crate::sys::Poller;
use crate::transport::{Endpoint, Listener, bind_tcp};

/// The two ends of this member's path to rank 0. Other members reach this member on the same
/// interface that leads it to rank 0.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    coordinator: IpAddr,
    /// This end's address. It is `None` on rank 0's host, which other members may reach on any of
    /// its interfaces.
    own: Option<IpAddr>,
}

impl Route {
    /// The route of a job that stays on this host.
    pub const LOOPBACK: Self = Self::local(IpAddr::V4(Ipv4Addr::LOCALHOST));

    /// The route of a member that other hosts may reach on any of its interfaces.
    pub const ANY: Self = Self { own: None, ..Self::LOOPBACK };

    const fn local(ip: IpAddr) -> Self {
        Self { coordinator: ip, own: Some(ip) }
    }

    /// Returns rank 0's own route, given the `host:port` that the other ranks are told.
    pub fn of_coordinator(address: &str) -> Self {
        // A host's own name often resolves to a loopback address on that host, and to a real
        // address on other hosts. So rank 0 listens on loopback alone only if `address` means
        // loopback on every host.
        match address.parse::<SocketAddr>() {
            Ok(literal) if literal.ip().is_loopback() => Self::local(literal.ip()),
            _ if address.to_lowercase().starts_with("localhost:") => Self::LOOPBACK,
            _ => Self::ANY,
        }
    }

    /// Returns the route of a connection from `own` to `coordinator`, to which `address` resolved.
    pub fn of_connection(address: &str, coordinator: IpAddr, own: IpAddr) -> Self {
        let is_local = own.is_loopback() || own == coordinator;
        let own = if is_local { Self::of_coordinator(address).own } else { Some(own) };
        Self { coordinator, own }
    }

    /// Moves this end to the interface, if one is named. It prefers an address of the coordinator's IP
    /// version.
    pub fn via(self, interface: Option<&str>) -> Result<Self> {
        if interface.is_none() {
            return Ok(self);
        }
        let is_other_version = |ip: &IpAddr| ip.is_ipv4() != self.coordinator.is_ipv4();
        let own = addresses(interface)?.into_iter().min_by_key(is_other_version);
        Ok(Self { own, ..self })
    }

    /// Listens at this end of the route. With port 0, the kernel chooses a free port.
    pub fn listen(self, port: u16, poller: &Arc<Poller>) -> io::Result<(Listener, Endpoint)> {
        let listener = self.bind(|ip| Listener::tcp((ip, port).into(), poller))?;
        let endpoint = Endpoint { ip: self.own, port: listener.address()?.port() };
        Ok((listener, endpoint))
    }

    /// Reserves a free port. While the returned socket is open, the kernel chooses that port for no
    /// other socket, but [`listen`](Self::listen) can still use it.
    pub fn reserve(self) -> io::Result<(OwnedFd, u16)> {
        let socket = self.bind(|ip| bind_tcp((ip, 0).into()))?;
        let port = SocketAddr::try_from(rustix::net::getsockname(&socket)?)?.port();
        Ok((socket, port))
    }

    /// Returns this end's address, or `None` if this end listens on all interfaces.
    pub fn only_address(self) -> Option<IpAddr> {
        self.own
    }

    fn bind<T>(self, on: impl Fn(IpAddr) -> io::Result<T>) -> io::Result<T> {
        match self.own {
            Some(ip) => on(ip),
            None => on(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into())),
        }
    }

    /// Returns the address at which this member reaches `endpoint`. Only a member on rank 0's host listens
    /// on all interfaces.
    pub fn resolve(self, endpoint: Endpoint) -> SocketAddr {
        endpoint.on(self.coordinator)
    }
}

/// Splits the value of `RINGFUSE_COORDINATOR` into checked addresses. The result is never empty.
pub(crate) fn split_coordinator(list: &str) -> Result<Vec<String>> {
    let addresses = list.split([',', ';', ' ', '\t', '\n']).filter(|address| !address.is_empty());
    check_coordinator(addresses.clone().next().unwrap_or(list))?;
    addresses.map(|address| check_coordinator(address).map(|_| address.to_owned())).collect()
}

/// Checks that `address` has the form `host:port`, and returns the port.
pub(crate) fn check_coordinator(address: &str) -> Result<u16> {
    let (host, port) = address.rsplit_once(':').unwrap_or_default();
    let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
    let is_host = !host.is_empty() && !host.contains(['/', ' ']) && !is_bare_ipv6;
    let expected = "expected host:port, such as node-a:29500 or [fd00::1]:29500";
    let bad = || error!(Config, "RINGFUSE_COORDINATOR={address:?}: {expected}");
    port.parse().ok().filter(|&port| is_host && port != 0).ok_or_else(bad)
}

/// Listens on a free port, and returns the addresses at which other hosts may reach that port: those
/// of the named interface, or else all.
pub(crate) fn listen_on_all(interface: Option<&str>) -> Result<(OwnedFd, Vec<SocketAddr>)> {
    let failed = |why| error!(Startup, "cannot listen on a TCP port: {why}");
    let any: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, 0).into(), (Ipv4Addr::UNSPECIFIED, 0).into()];
    let listener = TcpListener::bind(&any[..]).map_err(failed)?;
    let port = listener.local_addr().map_err(failed)?.port();
    Ok((listener.into(), addresses(interface)?.into_iter().map(|ip| (ip, port).into()).collect()))
}

pub(crate) fn interfaces() -> Result<Vec<if_addrs::Interface>> {
    if_addrs::get_if_addrs()
        .map_err(|why| error!(System, "cannot list the network interfaces: {why}"))
}

/// Formats interfaces for a message: `lo (127.0.0.1), eth0 (10.0.0.2)`.
pub(crate) fn list(interfaces: &[if_addrs::Interface]) -> String {
    let each = interfaces.iter().map(|found| format!("{} ({})", found.name, found.ip()));
    each.collect::<Vec<_>>().join(", ")
}

/// Returns the addresses of the named interface or, without a name, those of all interfaces that
/// may lead to other hosts. The result is never empty.
///
/// `interface` may be a list with commas, and then means the first interface that this host has.
pub(crate) fn addresses(interface: Option<&str>) -> Result<Vec<IpAddr>> {
    let all = interfaces()?;
    let mut usable: Vec<_> = all.iter().filter(|found| !found.is_link_local()).collect();
    let mut names = interface.into_iter().flat_map(|list| list.split(',').map(str::trim));
    let name = names.find(|name| usable.iter().any(|found| found.name == *name));
    usable.retain(|found| match interface {
        Some(_) => Some(&found.name[..]) == name,
        None => !found.is_loopback(),
    });
    // The likeliest come first. Bridges for containers and virtual machines seldom lead anywhere.
    let is_bridge = |name: &str| ["docker", "br-", "virbr"].iter().any(|it| name.starts_with(it));
    usable.sort_by_key(|found| (is_bridge(&found.name), found.ip().is_ipv6()));
    let addresses: Vec<IpAddr> = usable.into_iter().map(if_addrs::Interface::ip).collect();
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
