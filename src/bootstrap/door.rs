//! How a rank gets a connection to rank 0: the listening end and the calling end.

use std::io;
use std::net::ToSocketAddrs;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Venue;
use super::network::{Route, check_coordinator};
use super::wait::{Deadline, sleep};
use crate::error::{Result, error};
use crate::linux::{Poller, unix};
use crate::protocol::Rank;
use crate::transport::{Acceptor, Credential, Identity, Listener, Purpose, Socket, dial};

/// It lets in only the same user, or whoever proves the secret.
pub(super) enum Door {
    Host(Listener),
    Network(Acceptor),
}

impl Door {
    pub fn open(venue: Venue, size: usize, poller: &Arc<Poller>) -> Result<(Self, Route)> {
        match venue {
            Venue::Host { job } => {
                let listener = UnixListener::bind_addr(&unix::address(&job))
                    .and_then(|bound| Listener::new(bound.into(), poller));
                let listener = listener.map_err(|why| match why.kind() {
                    io::ErrorKind::AddrInUse => {
                        error!(Startup, "another process is already rank 0 of the job {job:?}")
                    }
                    _ => error!(Startup, "rank 0 cannot listen on a local socket: {why}"),
                })?;
                Ok((Self::Host(listener), Route::LOOPBACK))
            }
            Venue::Network { addresses, listener, secret } => {
                let route = Route::of_coordinator(&addresses[0]);
                let listener = match listener {
                    Some(listener) => Listener::new(listener, poller),
                    None => route
                        .listen(check_coordinator(&addresses[0])?, poller)
                        .map(|(listener, _)| listener),
                };
                let listener = listener.map_err(|why| {
                    error!(Startup, "rank 0 cannot listen for {}: {why}", addresses[0])
                })?;
                Ok((
                    Self::Network(Acceptor::new(listener, Credential::new(&secret), 0, size)),
                    route,
                ))
            }
        }
    }

    pub fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Socket>> {
        match self {
            Self::Host(listener) => poll_same_user(listener),
            Self::Network(acceptor) => acceptor.poll_accept(context).map_ok(|(_, socket)| socket),
        }
    }
}

pub(super) fn poll_same_user(listener: &Listener) -> Poll<io::Result<Socket>> {
    while let Some(socket) = listener.accept()? {
        if unix::peer_is_same_user(&socket) {
            return Poll::Ready(Ok(socket));
        }
    }
    Poll::Pending
}

/// Ranks start in any order, so this tries until the deadline.
pub(super) async fn reach(
    rank: Rank,
    venue: &Venue,
    poller: &Arc<Poller>,
    deadline: Deadline,
) -> Result<(Socket, Route)> {
    let mut patience = Duration::from_secs(2);
    loop {
        let attempt = match venue {
            Venue::Host { job } => knock(job, poller).map_err(|why| {
                format!("no process of this host waits as rank 0 of {job:?} ({why})")
            }),
            Venue::Network { addresses, secret, .. } => {
                call(rank, addresses, secret, poller, patience.min(deadline.remaining())).await?
            }
        };
        match attempt {
            Ok(connection) => return Ok(connection),
            Err(why) if deadline.has_passed() => {
                return Err(error!(
                    Startup,
                    "rank {rank} did not reach rank 0 within RINGFUSE_START_TIMEOUT: {why}. Either \
                     rank 0 is not running, or the job has started with another process as this rank"
                ));
            }
            Err(_) => sleep(Duration::from_millis(1)).await,
        }
        patience = (patience * 2).min(Duration::from_secs(20));
    }
}

/// Tries each address once. The inner error is worth another try.
async fn call(
    rank: Rank,
    addresses: &[String],
    secret: &[u8],
    poller: &Arc<Poller>,
    patience: Duration,
) -> Result<Result<(Socket, Route), String>> {
    let credential = Credential::new(secret);
    let identity = Identity { from: rank, to: 0, purpose: Purpose::Rendezvous };
    let mut failures = Vec::new();
    for address in addresses {
        let targets =
            address.to_socket_addrs().map_err(|why| failures.push(format!("{address}: {why}")));
        for target in targets.into_iter().flatten() {
            let dialled =
                Deadline::after(patience).bound(dial(target, poller, &credential, identity)).await;
            let dialled = dialled.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()));
            match dialled
                .and_then(|socket| Ok((Route::of_connection(address, target, &socket)?, socket)))
            {
                Ok((route, socket)) => return Ok(Ok((socket, route))),
                Err(why)
                    if why.kind() == io::ErrorKind::PermissionDenied
                        && why.raw_os_error().is_none()
                        && addresses.len() == 1 =>
                {
                    return Err(error!(
                        Config,
                        "the coordinator at {address} refused rank {rank}: {why}. Check RINGFUSE_SECRET"
                    ));
                }
                Err(why) => failures.push(format!("{target}: {why}")),
            }
        }
    }
    Ok(Err(failures.join("; ")))
}

fn knock(job: &str, poller: &Arc<Poller>) -> io::Result<(Socket, Route)> {
    let socket = Socket::new(unix::connect(&unix::address(job))?, poller)?;
    if !unix::peer_is_same_user(&socket) {
        return Err(io::Error::other("another user has taken the socket's name"));
    }
    Ok((socket, Route::LOOPBACK))
}

/// Keeps other processes of this host from starting as the same rank, for as long as the result
/// lives. The door cannot: it closes once the job is complete, to be free for the next one.
pub(super) fn claim(rank: Rank, venue: &Venue, poller: &Arc<Poller>) -> Result<Option<Listener>> {
    let job = match venue {
        Venue::Host { job } => job,
        Venue::Network { addresses, .. } => &addresses[0],
    };
    let address = unix::address(&format!("rank {rank} of {job}"));
    if let Ok(bound) = UnixListener::bind_addr(&address) {
        return Ok(Listener::new(bound.into(), poller).ok());
    }
    match unix::connect(&address)
        .ok()
        .filter(|socket| unix::peer_is_same_user(socket))
        .and_then(unix::peer_pid)
    {
        Some(pid) if pid != std::process::id() => Err(error!(
            Startup,
            "another process (pid {pid}) is already rank {rank} of the job {job:?}"
        )),
        // One process may be in several jobs.
        _ => Ok(None),
    }
}
