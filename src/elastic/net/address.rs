//! The addresses at which the processes of an elastic job listen, and how one dials them over TCP.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::net;
use std::sync::Arc;
use std::time::Duration;

use link::Credential;

use crate::bootstrap::network::{self, Route};
use crate::bootstrap::wait::Deadline;
use crate::elastic::consensus::PeerId;
use crate::error::Result;
use crate::sys::{Poller, unix};
use crate::transport::{Link, dial, is_refused};

/// How long one address gets to answer. If it does not, the next message for it dials it again.
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// An address is vacant after so many refusals in a row. Fewer may be stray resets.
const REFUSALS: usize = 4;

/// The local socket of the process with this id.
pub(super) fn of_peer(id: PeerId) -> net::SocketAddr {
    unix::address(&format!("elastic process {:x}", id.0))
}

/// A seed address of a job on one host.
pub(super) fn of_seed(job: &str, index: usize) -> net::SocketAddr {
    unix::address(&format!("elastic seed {index} of {job}"))
}

/// The addresses at which other hosts can reach this one. Unless an interface is named, that is the
/// address from which this host reaches the seed addresses, or all addresses if no route is known.
pub(super) fn of_this_host(seeds: &[String], interface: Option<&str>) -> Result<Vec<IpAddr>> {
    if interface.is_some() {
        return network::addresses(interface);
    }
    let mut routes = seeds.iter().flat_map(|seed| resolve(seed)).filter_map(source);
    let loopback = Route::of_coordinator(&seeds[0]).only_address();
    let own = loopback.or_else(|| routes.find(|ip| !ip.is_loopback()));
    own.map_or_else(|| network::addresses(None), |ip| Ok(vec![ip]))
}

pub(super) fn is_on_this_host(seed: &str) -> bool {
    resolve(seed).into_iter().any(|at| at.ip().is_loopback() || source(at) == Some(at.ip()))
}

/// Returns no addresses for a name that is not known yet, such as that of a host still starting.
pub(super) fn resolve(seed: &str) -> Vec<SocketAddr> {
    seed.to_socket_addrs().into_iter().flatten().collect()
}

/// The address from which packets for `target` would leave. No packet is sent.
fn source(target: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let probe = UdpSocket::bind((any, 0)).ok()?;
    probe.connect(target).and_then(|()| probe.local_addr()).ok().map(|own| own.ip())
}

/// Connects to the first of `targets` that has the same credential. The error has each one's failure.
pub(super) async fn dial_any(
    targets: Vec<SocketAddr>,
    credential: Credential,
    poller: Arc<Poller>,
) -> Result<Link, Vec<io::Error>> {
    let mut failures = Vec::new();
    for target in targets {
        let dialling = async {
            let mut retries = 1..REFUSALS;
            loop {
                match dial(target, poller.clone(), credential.clone(), ()).await {
                    Err(why) if is_refused(&why) && retries.next().is_some() => {}
                    outcome => return outcome,
                }
            }
        };
        match Deadline::after(DIAL_TIMEOUT).bound(dialling).await {
            Some(Ok((socket, session, ()))) => return Ok(Link::single(socket, session)),
            Some(Err(why)) => failures.push(why),
            None => failures.push(ErrorKind::TimedOut.into()),
        }
    }
    Err(failures)
}
