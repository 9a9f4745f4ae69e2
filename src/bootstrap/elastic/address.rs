//! Where a process of an elastic job listens for other hosts, and how it calls them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use crate::bootstrap::network::{self, Route};
use crate::bootstrap::wait::Deadline;
use crate::error::Result;
use crate::linux::Poller;
use crate::transport::{Credential, Identity, Purpose, Socket, dial};

/// How long one address gets to answer. Whoever still needs it calls again.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// This host's addresses for the others: that of the route to the job's doors, if it is known.
pub(super) fn own(doors: &[String], interface: Option<&str>) -> Result<Vec<IpAddr>> {
    if interface.is_some() {
        return network::addresses(interface);
    }
    if let Some(loopback) = Route::of_coordinator(&doors[0]).only_address() {
        return Ok(vec![loopback]);
    }
    let mut routes = doors.iter().flat_map(|door| resolve(door)).filter_map(source);
    routes.find(|ip| !ip.is_loopback()).map_or_else(|| network::addresses(None), |ip| Ok(vec![ip]))
}

pub(super) fn is_here(door: &str) -> bool {
    resolve(door).into_iter().any(|at| at.ip().is_loopback() || source(at) == Some(at.ip()))
}

/// Empty for a name that is not known yet, as that of a host which is still starting.
pub(super) fn resolve(door: &str) -> Vec<SocketAddr> {
    door.to_socket_addrs().into_iter().flatten().collect()
}

/// The address from which packets for `target` would leave. None is sent.
fn source(target: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let probe = UdpSocket::bind((any, 0)).ok()?;
    probe.connect(target).and_then(|()| probe.local_addr()).ok().map(|own| own.ip())
}

/// A connection to the first of `targets` that proves the credential, or else why each failed.
pub(super) async fn call(
    targets: Vec<SocketAddr>,
    credential: Credential,
    poller: Arc<Poller>,
) -> Result<Socket, Vec<io::Error>> {
    let identity = Identity { from: 0, to: 0, purpose: Purpose::Rendezvous };
    let mut failures = Vec::new();
    for target in targets {
        match Deadline::after(PATIENCE).bound(dial(target, &poller, &credential, identity)).await {
            Some(Ok(socket)) => return Ok(socket),
            Some(Err(why)) => failures.push(why),
            None => failures.push(io::ErrorKind::TimedOut.into()),
        }
    }
    Err(failures)
}
