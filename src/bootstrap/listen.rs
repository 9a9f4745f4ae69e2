//! Opens the links of the rendezvous: rank 0 listens, and each other rank dials it.
//!
//! Over TCP, rank 0 answers a rank that passes the handshake with a [`Welcome`], and hangs up. The rank
//! then opens a link at the port of rank 0's [`Network`]. Unlike the port of the rendezvous, that port
//! stays open, so the link can be made again if it breaks.

use std::io::{self, ErrorKind};
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use link::Credential;
use proto::Rank;
use serde::{Deserialize, Serialize};

use super::network::{Route, check_coordinator};
use super::wait::{Deadline, sleep};
use super::{RendezvousAddress, RendezvousConfig};
use crate::error::{Error, Result, error};
use crate::sys::{Poller, unix};
use crate::transport::{
    AuthListener, Endpoint, Link, Listener, Network, Socket, dial, is_wrong_key,
};

/// Rank 0 makes this key for each job and each generation. All TCP links of the job use it.
pub(super) type JobKey = [u8; 32];

#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    pub key: JobKey,
    pub endpoint: Endpoint,
}

/// The socket on which rank 0 waits for the other ranks.
pub(super) enum RendezvousListener {
    /// Accepts only processes of the same user.
    Unix(Listener),
    Tcp(AuthListener<()>, Welcome, Network),
}

impl RendezvousListener {
    /// Starts to listen for a job of `size` ranks. Also returns rank 0's route. If the rendezvous is
    /// over TCP, `start_network` is called with that route.
    pub fn open(
        address: &mut RendezvousAddress,
        size: usize,
        key: JobKey,
        poller: &Arc<Poller>,
        start_network: impl FnOnce(Route) -> Result<Network>,
    ) -> Result<(Self, Route)> {
        match address {
            RendezvousAddress::Host { job } => match Listener::unix(&unix::address(job), poller) {
                Ok(listener) => Ok((Self::Unix(listener), Route::LOOPBACK)),
                Err(why) if why.kind() == ErrorKind::AddrInUse => {
                    Err(error!(Startup, "another process is already rank 0 of the job {job:?}"))
                }
                Err(why) => Err(error!(Startup, "rank 0 cannot listen on a local socket: {why}")),
            },
            RendezvousAddress::Network { addresses, listener, credential } => {
                let address = &addresses[0];
                let route = Route::of_coordinator(&addresses[0]);
                let listener = match listener.take() {
                    Some(listener) => Listener::new(listener, poller),
                    None => route.listen(check_coordinator(address)?, poller).map(|bound| bound.0),
                };
                let listener = listener
                    .map_err(|why| error!(Startup, "rank 0 cannot listen for {address}: {why}"))?;
                let listener = AuthListener::new(listener, credential.clone(), size);
                let network = start_network(route)?;
                let welcome = Welcome { key, endpoint: network.endpoint() };
                Ok((Self::Tcp(listener, welcome, network), route))
            }
        }
    }

    pub fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Link>> {
        match self {
            Self::Unix(listener) => poll_same_user(listener).map_ok(Link::Socket),
            Self::Tcp(listener, welcome, network) => {
                while let Poll::Ready(((), accepted)) = listener.poll_accept(context)? {
                    accepted.reply(welcome);
                }
                network
                    .take_arrival()
                    .map_or(Poll::Pending, |link| Poll::Ready(Ok(Link::Tcp(link))))
            }
        }
    }
}

impl Drop for RendezvousListener {
    fn drop(&mut self) {
        if let Self::Tcp(.., network) = self {
            network.refuse_arrivals();
        }
    }
}

/// What dialling rank 0 gives.
pub(super) enum Dialled {
    OnThisHost(Socket),
    OverTcp(Welcome, Route),
}

/// Accepts the next connection from a process of this user, and closes those of other users.
pub(crate) fn poll_same_user(listener: &Listener) -> Poll<io::Result<Socket>> {
    while let Some(socket) = listener.accept()? {
        if unix::peer_is_same_user(&socket) {
            return Poll::Ready(Ok(socket));
        }
    }
    Poll::Pending
}

/// Connects `rank` to rank 0. Rank 0 may start later, so this tries again until the deadline.
pub(super) async fn dial_rank_0(
    rank: Rank,
    address: &RendezvousAddress,
    poller: &Arc<Poller>,
    deadline: Deadline,
) -> Result<Dialled> {
    // How long one TCP address may take to answer. It doubles with each attempt.
    let mut timeout = Duration::from_secs(2);
    let mut failure = None;
    loop {
        let attempt = match address {
            RendezvousAddress::Host { job } => dial_on_this_host(job, poller),
            RendezvousAddress::Network { addresses, credential, .. } => {
                dial_any(rank, addresses, credential, poller, timeout.min(deadline.remaining()))
                    .await
            }
        };
        match attempt {
            Ok(dialled) => return Ok(dialled),
            Err(DialError::Refused(error)) => return Err(error),
            Err(DialError::Unreachable(why)) if deadline.has_passed() => {
                // The deadline has cut the last attempt short, so the one before says more.
                let why = failure.unwrap_or(why);
                return Err(error!(
                    Startup,
                    "rank {rank} did not reach rank 0 within RINGFUSE_START_TIMEOUT: {why}. Either \
                     rank 0 is not running, or it runs another version of ringfuse, or the job has \
                     started with another process as this rank"
                ));
            }
            Err(DialError::Unreachable(why)) => failure = Some(why),
        }
        sleep(Duration::from_millis(1)).await;
        timeout = (timeout * 2).min(Duration::from_secs(20));
    }
}

enum DialError {
    /// A later attempt may succeed. The text says why each address has failed.
    Unreachable(String),
    /// No later attempt will succeed.
    Refused(Error),
}

fn dial_on_this_host(job: &str, poller: &Arc<Poller>) -> Result<Dialled, DialError> {
    match Socket::connect_unix(&unix::address(job), poller) {
        Ok(socket) => Ok(Dialled::OnThisHost(socket)),
        Err(why) => Err(DialError::Unreachable(format!(
            "no process of this host is rank 0 of {job:?} ({why}). Ranks on several hosts, or in \
             several pods, need the same RINGFUSE_SECRET, and either MASTER_ADDR or \
             RINGFUSE_COORDINATOR"
        ))),
    }
}

/// Tries each address once.
async fn dial_any(
    rank: Rank,
    addresses: &[String],
    credential: &Credential,
    poller: &Arc<Poller>,
    timeout: Duration,
) -> Result<Dialled, DialError> {
    let mut failures = Vec::new();
    for address in addresses {
        let targets = match address.to_socket_addrs() {
            Ok(targets) => targets,
            Err(why) => {
                failures.push(format!("{address}: {why}"));
                continue;
            }
        };
        for target in targets {
            let dialling = dial(target, poller.clone(), credential.clone(), ());
            let outcome = Deadline::after(timeout).bound(dialling).await;
            let outcome = outcome.unwrap_or_else(|| Err(ErrorKind::TimedOut.into()));
            match outcome.and_then(|(socket, _, welcome)| Ok((socket.local_address()?, welcome))) {
                Ok((own, welcome)) => {
                    let route = Route::of_connection(address, target.ip(), own.ip());
                    return Ok(Dialled::OverTcp(welcome, route));
                }
                // Of several addresses, one may lead to another job and the next one to ours.
                Err(why) if is_wrong_key(&why) && addresses.len() == 1 => {
                    let problem = format!("the coordinator at {address} refused rank {rank}");
                    let error = error!(Config, "{problem}: {why}. Check RINGFUSE_SECRET");
                    return Err(DialError::Refused(error));
                }
                Err(why) => failures.push(format!("{target}: {why}")),
            }
        }
    }
    Err(DialError::Unreachable(failures.join("; ")))
}

/// Binds a Unix socket that is named after the job and the rank. While the returned socket is open,
/// another process on this host that starts as the same rank fails at once.
///
/// Rank 0's listener cannot detect such a process. It closes as soon as all ranks have arrived, so
/// that the next job can use its address.
pub(super) fn claim_rank(
    RendezvousConfig { rank, size, address, .. }: &RendezvousConfig,
    poller: &Arc<Poller>,
) -> Result<Option<Listener>> {
    let job = match address {
        _ if *size == 1 => return Ok(None),
        RendezvousAddress::Host { job } => job,
        RendezvousAddress::Network { addresses, .. } => &addresses[0],
    };
    let address = unix::address(&format!("rank {rank} of {job}"));
    if let Ok(listener) = Listener::unix(&address, poller) {
        return Ok(Some(listener));
    }
    match Socket::connect_unix(&address, poller).ok().and_then(unix::peer_pid) {
        Some(pid) if pid != std::process::id() => Err(error!(
            Startup,
            "another process (pid {pid}) is already rank {rank} of the job {job:?}"
        )),
        // This process itself may hold the name, because one process can be in several jobs.
        _ => Ok(None),
    }
}
