//! The star of connections through which ranks exchange their details before the job exists.

use std::future::poll_fn;
use std::io;
use std::net::ToSocketAddrs;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::network::{Route, check_coordinator};
use super::wait::{Deadline, sleep, unless};
use super::{Meeting, Venue};
use crate::error::{Error, ErrorKind, Result, error};
use crate::linux::{Poller, unix};
use crate::protocol::{Rank, RankSet, limits};
use crate::transport::{Acceptor, Credential, Identity, Listener, Purpose, Socket, dial};

/// How much longer than the start timeout a rank waits for rank 0 to say who is missing.
const GRACE: Duration = Duration::from_secs(5);
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A rank's first message. Its format must never change, so that any two versions can tell that
/// they differ.
#[derive(Serialize, Deserialize)]
struct Ticket {
    version: String,
    rank: Rank,
    size: usize,
    /// Rank 0 gives up when the first rank would, so that all learn who is missing.
    patience: Duration,
}

/// What a rank sends in place of a message when it gives up.
#[derive(Serialize, Deserialize)]
struct Failure {
    is_config: bool,
    message: String,
}

pub(super) struct Rendezvous {
    rank: Rank,
    size: usize,
    /// On rank 0, each other rank that has come. On the others, rank 0.
    links: Vec<(Rank, Socket)>,
}

enum Door {
    Host(Listener),
    Network(Acceptor),
}

impl Rendezvous {
    pub fn new(meeting: &Meeting) -> Self {
        Self { rank: meeting.rank, size: meeting.size, links: Vec::new() }
    }

    /// Waits until all ranks are here.
    pub async fn open(
        &mut self,
        venue: Venue,
        poller: &Arc<Poller>,
        timeout: Duration,
    ) -> Result<Route> {
        if self.size == 1 {
            return Ok(Route::LOOPBACK);
        }
        let deadline = Deadline::after(timeout);
        if self.rank == 0 {
            let (door, route) = self.listen(venue, poller)?;
            // The door closes before anyone is answered, so the next job of these processes
            // cannot walk into this one.
            self.admit(door, deadline).await?;
            for (rank, link) in &self.links {
                send(link, &()).await.map_err(|why| lost(*rank, &why))?;
            }
            return Ok(route);
        }
        let (link, route) = self.reach(&venue, poller, deadline).await?;
        let ticket = Ticket {
            version: VERSION.to_owned(),
            rank: self.rank,
            size: self.size,
            patience: deadline.remaining(),
        };
        send(&link, &ticket).await.map_err(|why| lost(0, &why))?;
        let answer = Deadline::after(ticket.patience.saturating_add(GRACE))
            .bound(receive::<()>(0, &link))
            .await;
        answer.unwrap_or_else(|| {
            Err(error!(Startup, "rank 0 did not answer within RINGFUSE_START_TIMEOUT"))
        })?;
        self.links.push((0, link));
        Ok(route)
    }

    /// Every rank's value, in rank order.
    pub async fn allgather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        if let [(0, link)] = &self.links[..] {
            send(link, &own).await.map_err(|why| lost(0, &why))?;
            return receive(0, link).await;
        }
        let mut all = vec![own];
        for (rank, link) in &self.links {
            all.push(receive(*rank, link).await?);
        }
        let frame = frame(Ok(&all));
        for (rank, link) in &self.links {
            link.write_all(&frame).await.map_err(|why| lost(*rank, &why))?;
        }
        Ok(all)
    }

    /// Sends `value` to `rank` and returns what it has sent. One of the two is rank 0.
    pub async fn swap<T: Serialize + DeserializeOwned>(
        &self,
        rank: Rank,
        value: impl FnOnce() -> T,
    ) -> Result<T> {
        let link = &self.links[rank.saturating_sub(1)].1;
        // Rank 0 speaks first, and the other makes its value only then.
        let question = if rank == 0 { Some(receive(rank, link).await?) } else { None };
        send(link, &value()).await.map_err(|why| lost(rank, &why))?;
        match question {
            Some(question) => Ok(question),
            None => receive(rank, link).await,
        }
    }

    /// Runs `work`, which waits for other ranks, unless one of them gives up first.
    pub async fn watch<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match unless(work, || self.links.iter().find(|(_, link)| link.has_hung_up())).await {
            Ok(result) => result,
            Err((rank, link)) => {
                receive::<()>(*rank, link).await?;
                Err(lost(*rank, &io::ErrorKind::UnexpectedEof.into()))
            }
        }
    }

    /// Tells the ranks that can still be told why this one gives up.
    pub fn give_up(&self, cause: &Error) {
        self.links.iter().for_each(|(_, link)| refuse(link, cause));
    }

    fn listen(&self, venue: Venue, poller: &Arc<Poller>) -> Result<(Door, Route)> {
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
                Ok((Door::Host(listener), Route::LOOPBACK))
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
                    Door::Network(Acceptor::new(listener, Credential::new(&secret), 0, self.size)),
                    route,
                ))
            }
        }
    }

    async fn admit(&mut self, mut door: Door, mut deadline: Deadline) -> Result<()> {
        let mut arrived = RankSet::single(0);
        while arrived.len() < self.size {
            let arrival =
                self.watch(async { Ok(deadline.bound(door.next_ticket()).await) }).await?;
            let Some(arrival) = arrival else {
                let missing = RankSet::range(0..self.size).difference(&arrived);
                return Err(error!(
                    Startup,
                    "{missing} of {} did not start within RINGFUSE_START_TIMEOUT. Look at {} output, and \
                     check that all ranks have the same coordinator and secret, or the same job name",
                    self.size,
                    missing.verb("its", "their"),
                ));
            };
            let (Ticket { version, rank, size, patience }, link) = arrival
                .map_err(|why| error!(Startup, "rank 0 cannot accept a connection: {why}"))?;
            if arrived.contains(rank) {
                refuse(
                    &link,
                    &error!(Startup, "another process is already rank {rank} of this job"),
                );
                continue;
            }
            self.links.push((rank, link));
            if version != VERSION {
                return Err(error!(
                    Config,
                    "rank 0 runs ringfuse {VERSION} but rank {rank} runs {version}"
                ));
            }
            if size != self.size || rank >= size {
                return Err(error!(
                    Config,
                    "rank 0 is in a job of {} ranks but rank {rank} in one of {size}", self.size
                ));
            }
            arrived.insert(rank);
            deadline = Deadline::after(deadline.remaining().min(patience));
        }
        self.links.sort_by_key(|(rank, _)| *rank);
        Ok(())
    }

    /// Ranks start in any order, so this tries until the deadline.
    async fn reach(
        &self,
        venue: &Venue,
        poller: &Arc<Poller>,
        deadline: Deadline,
    ) -> Result<(Socket, Route)> {
        let mut patience = Duration::from_secs(2);
        loop {
            let attempt = match venue {
                Venue::Host { job } => knock(job, poller)
                    .map_err(|why| format!("no process of this host is rank 0 of {job:?} ({why})")),
                Venue::Network { addresses, secret, .. } => {
                    self.call(addresses, secret, poller, patience.min(deadline.remaining())).await?
                }
            };
            match attempt {
                Ok(connection) => return Ok(connection),
                Err(why) if deadline.has_passed() => {
                    return Err(error!(
                        Startup,
                        "rank {} did not reach rank 0 within RINGFUSE_START_TIMEOUT: {why}",
                        self.rank
                    ));
                }
                Err(_) => sleep(Duration::from_millis(1)).await,
            }
            patience = (patience * 2).min(Duration::from_secs(20));
        }
    }

    /// Tries each address once. The inner error is worth another try.
    async fn call(
        &self,
        addresses: &[String],
        secret: &[u8],
        poller: &Arc<Poller>,
        patience: Duration,
    ) -> Result<Result<(Socket, Route), String>> {
        let credential = Credential::new(secret);
        let identity = Identity { from: self.rank, to: 0, purpose: Purpose::Rendezvous };
        let mut failures = Vec::new();
        for address in addresses {
            let targets =
                address.to_socket_addrs().map_err(|why| failures.push(format!("{address}: {why}")));
            for target in targets.into_iter().flatten() {
                let dialled = Deadline::after(patience)
                    .bound(dial(target, poller, &credential, identity))
                    .await;
                let dialled = dialled.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()));
                match dialled.and_then(|socket| {
                    Ok((Route::of_connection(address, target, &socket)?, socket))
                }) {
                    Ok((route, socket)) => return Ok(Ok((socket, route))),
                    Err(why)
                        if why.kind() == io::ErrorKind::PermissionDenied
                            && why.raw_os_error().is_none()
                            && addresses.len() == 1 =>
                    {
                        return Err(error!(
                            Config,
                            "the coordinator at {address} refused rank {}: {why}. Check RINGFUSE_SECRET",
                            self.rank
                        ));
                    }
                    Err(why) => failures.push(format!("{target}: {why}")),
                }
            }
        }
        Ok(Err(failures.join("; ")))
    }
}

fn knock(job: &str, poller: &Arc<Poller>) -> io::Result<(Socket, Route)> {
    let socket = Socket::new(unix::connect(&unix::address(job))?, poller)?;
    if !unix::peer_is_same_user(&socket) {
        return Err(io::Error::other("another user has taken the socket's name"));
    }
    Ok((socket, Route::LOOPBACK))
}

impl Door {
    async fn next_ticket(&mut self) -> io::Result<(Ticket, Socket)> {
        loop {
            let link = match self {
                Self::Host(listener) => accept_same_user(listener).await?,
                Self::Network(acceptor) => acceptor.accept().await?.1,
            };
            if let Ok(ticket) = receive(0, &link).await {
                return Ok((ticket, link));
            }
        }
    }
}

pub(super) async fn accept_same_user(listener: &Listener) -> io::Result<Socket> {
    loop {
        let socket = poll_fn(|_| {
            listener.accept().transpose().map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await?;
        if unix::peer_is_same_user(&socket) {
            return Ok(socket);
        }
    }
}

fn frame<T: Serialize>(content: Result<&T, Failure>) -> Vec<u8> {
    let body = postcard::to_stdvec(&content).expect("a Vec takes any message");
    [&(body.len() as u32).to_le_bytes(), &body[..]].concat()
}

async fn send<T: Serialize>(link: &Socket, value: &T) -> io::Result<()> {
    link.write_all(&frame(Ok(value))).await
}

/// Does not wait: a rank that cannot take a short message finds the connection closed instead.
fn refuse(link: &Socket, cause: &Error) {
    let failure = Failure {
        is_config: cause.kind() == ErrorKind::Config,
        message: cause.message().to_owned(),
    };
    let _ = link.write(&[io::IoSlice::new(&frame::<()>(Err(failure)))]);
}

async fn receive<T: DeserializeOwned>(from: Rank, link: &Socket) -> Result<T> {
    let read = async {
        let mut header = [0; 4];
        link.read_exact(&mut header).await?;
        let length = u32::from_le_bytes(header) as usize;
        if length > limits::FRAME_BYTES {
            return Err(io::Error::other("its message is too long"));
        }
        let mut body = vec![0; length];
        link.read_exact(&mut body).await?;
        postcard::from_bytes::<Result<T, Failure>>(&body).map_err(io::Error::other)
    };
    read.await.map_err(|why| lost(from, &why))?.map_err(|Failure { is_config, message }| {
        Error::new(if is_config { ErrorKind::Config } else { ErrorKind::Startup }, message)
    })
}

fn lost(rank: Rank, why: &io::Error) -> Error {
    error!(Startup, "rank {rank} went away while the job was starting: {why}")
}
