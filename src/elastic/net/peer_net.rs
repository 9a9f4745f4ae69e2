//! One process's sockets for the consensus: where it listens, and how it sends.
//!
//! A connection carries messages in one direction, and is made when the first message is sent. A
//! message that cannot be sent soon is dropped, which the consensus allows for.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{self, UnixListener};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use link::Credential;
use proto::limits::ELASTIC_LOCAL_RANKS;

use super::address;
use super::death_watch::Deposit;
use super::discovery::{Discovery, Seeds};
use super::inbound::Inbound;
use super::state_file::StateFile;
use crate::bootstrap::framed::{Frame, FramedConn};
use crate::bootstrap::network::{self, Route};
use crate::config::Settings;
use crate::elastic::consensus::{
    AcceptorState, Event, Generation, Message, Peer, PeerId, Recipient,
};
use crate::error::{Result, error};
use crate::sys::{self, Poller, unix};
use crate::transport::{AuthListener, Link, Listener, Socket, is_refused, is_wrong_key};

/// How many messages may wait for a process that does not read them.
const BACKLOG: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Peer(PeerId),
    /// The seed address with this index.
    Seed(usize),
}

impl Target {
    /// What both ends of a TCP connection to this target must know. A peer's credential includes its
    /// id, so a process that has since taken over the peer's port cannot pass for the peer.
    fn credential(self, secret: &[u8]) -> Credential {
        match self {
            Self::Peer(id) => Credential::of_secret(secret, &id.0.to_le_bytes()),
            Self::Seed(_) => Credential::of_secret(secret, b"seed"),
        }
    }

    fn accept_on(self, listener: Listener, secret: &[u8]) -> AuthListener<()> {
        AuthListener::new(listener, self.credential(secret), ELASTIC_LOCAL_RANKS)
    }
}

type Dial = Pin<Box<dyn Future<Output = Result<Link, Vec<io::Error>>>>>;

pub(crate) struct PeerNet {
    pub me: Peer,
    pub poller: Arc<Poller>,
    seeds: Seeds,
    state_file: StateFile,
    deposit: Option<Deposit>,
    /// The state that is in the file.
    recorded: AcceptorState,
    /// The indices of the network's seed addresses that belong to this host. This is emptied once
    /// this process listens at one of them.
    own_seeds: Vec<usize>,
    /// Keeps `me.rendezvous_port` from being given to another process.
    _reserved_port: Option<OwnedFd>,
    inbound: Inbound,
    outbound: BTreeMap<Target, FramedConn>,
    /// The TCP connections that are being made, each with the latest message for it.
    dials: BTreeMap<Target, (Dial, Frame)>,
    events: Vec<Result<Event>>,
}

impl PeerNet {
    pub fn listen(discovery: &Discovery, settings: &Settings) -> Result<Self> {
        let failed = |why| error!(Startup, "this process cannot listen for the other ranks: {why}");
        let id = PeerId(u128::from_le_bytes(sys::random().map_err(failed)?));
        let poller = Arc::new(Poller::new(settings.peer_timeout).map_err(failed)?);
        let description = format!("{}, pid {}", sys::hostname(), std::process::id());
        let launcher_rank = discovery.launcher_rank;
        // On one host, every process gets a seed address.
        let is_hidden =
            discovery.initial_size.is_none() && matches!(discovery.seeds, Seeds::Network { .. });
        let mut this = Self {
            me: Peer { id, launcher_rank, description, is_hidden, ..Peer::default() },
            poller: poller.clone(),
            seeds: discovery.seeds.clone(),
            state_file: StateFile::new(id).map_err(failed)?,
            deposit: None,
            recorded: AcceptorState::default(),
            own_seeds: Vec::new(),
            _reserved_port: None,
            inbound: Inbound::default(),
            outbound: BTreeMap::new(),
            dials: BTreeMap::new(),
            events: Vec::new(),
        };
        let listen = |name| Listener::new(UnixListener::bind_addr(&name)?.into(), &poller);
        this.inbound.local_listeners.push(listen(address::of_peer(id)).map_err(failed)?);
        let deposit = |launcher: &String| Deposit::new(launcher, &this.state_file, &poller).ok();
        this.deposit = settings.launcher.as_ref().and_then(deposit);
        match &discovery.seeds {
            Seeds::Host { job } => {
                // Only the launcher's rank 0 may take the first seed address.
                let first = if launcher_rank == Some(0) { 0 } else { 1 };
                let most = ELASTIC_LOCAL_RANKS;
                let seed =
                    (first..most).find_map(|index| listen(address::of_seed(job, index)).ok());
                let full =
                    || error!(Config, "an elastic job can have {most} processes on one host");
                this.inbound.local_listeners.push(seed.ok_or_else(full)?);
            }
            Seeds::Network { addresses, secret } => {
                let own = address::of_this_host(addresses, settings.interface.as_deref())?;
                let route = Route::of_coordinator(&SocketAddr::new(own[0], 0).to_string());
                let (listener, _) = route.listen(0, &poller).map_err(failed)?;
                let port = listener.address().map_err(failed)?.port();
                this.me.addresses = own.into_iter().map(|ip| (ip, port).into()).collect();
                this.inbound.tcp_listeners.push(Target::Peer(id).accept_on(listener, secret));
                let (socket, port) = route.reserve().map_err(failed)?;
                this._reserved_port = Some(socket);
                this.me.rendezvous_port = port;
                let is_own = |&index: &usize| address::is_on_this_host(&addresses[index]);
                this.own_seeds = (0..addresses.len()).filter(is_own).collect();
                this.listen_at_seed(launcher_rank == Some(0));
            }
        }
        Ok(this)
    }

    /// Stores the state for the others to find. Call this before sending messages that depend on it.
    pub fn record(&mut self, state: AcceptorState) -> io::Result<()> {
        if state != self.recorded {
            self.state_file.write(&state)?;
            self.recorded = state;
        }
        Ok(())
    }

    /// Drops the connections that the new generation does not need, passes this process's state file
    /// to the members on this host, and takes over a seed address if one has become free.
    pub fn enter(&mut self, generation: &Generation) {
        self.outbound.retain(|target, _| matches!(target, Target::Peer(id) if generation.has(*id)));
        self.dials.retain(|target, _| matches!(target, Target::Peer(_)));
        let me = self.me.id;
        for member in generation.members.iter().filter(|member| member.id != me) {
            let _ = self.connect_locally(Target::Peer(member.id), &address::of_peer(member.id));
        }
        self.listen_at_seed(true);
    }

    pub fn send(&mut self, to: &Recipient, message: &Message) {
        let frame = Frame::of(message);
        let seeds = self.seeds.clone();
        let indices = match (to, &seeds) {
            (Recipient::Peer(peer), _) => return self.send_to_peer(peer, &frame),
            (&Recipient::Seed(index), _) => index..index + 1,
            (Recipient::OtherSeeds, Seeds::Host { .. }) => 1..ELASTIC_LOCAL_RANKS,
            (Recipient::OtherSeeds, Seeds::Network { addresses, .. }) => 1..addresses.len(),
        };
        for (index, target) in indices.map(|index| (index, Target::Seed(index))) {
            match &seeds {
                Seeds::Host { job } => {
                    let outcome = self.connect_locally(target, &address::of_seed(job, index));
                    // Only a probe waits for this news, and most of these addresses are vacant.
                    if matches!(to, Recipient::Seed(_)) && outcome.is_err_and(|it| is_refused(&it))
                    {
                        self.events.push(Ok(Event::VacantSeed(index)));
                    }
                }
                Seeds::Network { addresses, .. } => {
                    self.dial(target, || address::resolve(&addresses[index]), &frame);
                }
            }
            self.write(target, &frame);
        }
    }

    /// Call this when the others have been told that this process leaves.
    pub fn withdraw_deposit(&mut self) {
        if let Some(deposit) = self.deposit.take() {
            deposit.withdraw();
        }
    }

    /// Whether every message that was sent has been written to a socket or dropped.
    pub fn is_flushed(&self) -> bool {
        self.dials.is_empty() && self.outbound.values().all(FramedConn::is_flushed)
    }

    /// Reads and writes what the sockets allow, and returns what has happened. An error says that
    /// the process at a seed address has turned this process away.
    pub fn poll(&mut self, context: &mut Context<'_>, now: Duration) -> Vec<Result<Event>> {
        self.poller.find_unreachable(now);
        self.poll_dials(context);
        self.outbound.values_mut().for_each(FramedConn::progress);
        self.outbound.retain(|_, connection| !connection.is_closed());
        self.events.drain(..).chain(self.inbound.poll(context, now).into_iter().map(Ok)).collect()
    }

    /// Listens at a free network seed address of this host. A new job starts at the first seed
    /// address, so only rank 0 and members of a running job may take that one.
    pub fn listen_at_seed(&mut self, may_take_first: bool) {
        let Seeds::Network { addresses, secret } = &self.seeds else { return };
        let listen = |&index: &usize| {
            let seed = &addresses[index];
            let port = network::check_coordinator(&addresses[index]).ok()?;
            let (listener, _) = Route::of_coordinator(seed).listen(port, &self.poller).ok()?;
            Some(Target::Seed(index).accept_on(listener, secret))
        };
        let mut indices = self.own_seeds.iter().filter(|&&index| index > 0 || may_take_first);
        if let Some(listener) = indices.find_map(listen) {
            self.inbound.tcp_listeners.push(listener);
            self.own_seeds.clear();
            self.me.is_hidden = false;
        }
    }

    /// Uses the peer's local socket if the peer is on this host, and TCP otherwise.
    fn send_to_peer(&mut self, peer: &Peer, frame: &Frame) {
        let target = Target::Peer(peer.id);
        if self.connect_locally(target, &address::of_peer(peer.id)).is_err_and(|it| is_refused(&it))
        {
            match self.seeds {
                Seeds::Host { .. } => self.events.push(Ok(Event::Unreachable(peer.id))),
                Seeds::Network { .. } => self.dial(target, || peer.addresses.clone(), frame),
            }
        }
        self.write(target, frame);
    }

    fn connect_locally(&mut self, target: Target, name: &net::SocketAddr) -> io::Result<()> {
        if !self.outbound.contains_key(&target) {
            let socket = Socket::new(unix::connect(name)?, &self.poller)?;
            if !unix::peer_is_same_user(&socket) {
                return Err(ErrorKind::PermissionDenied.into());
            }
            unix::send_file(&socket, self.state_file.0.as_fd())?;
            self.outbound.insert(target, FramedConn::new(Link::Socket(socket), String::new()));
        }
        Ok(())
    }

    /// Starts a TCP connection unless there is one, and keeps `frame` to be its first message.
    fn dial(&mut self, target: Target, resolve: impl FnOnce() -> Vec<SocketAddr>, frame: &Frame) {
        let Seeds::Network { secret, .. } = &self.seeds else { return };
        if let Some((_, latest)) = self.dials.get_mut(&target) {
            latest.clone_from(frame);
        } else if !self.outbound.contains_key(&target) {
            let dial = address::dial_any(resolve(), target.credential(secret), self.poller.clone());
            self.dials.insert(target, (Box::pin(dial), frame.clone()));
        }
    }

    fn write(&mut self, target: Target, frame: &Frame) {
        if let Some(connection) = self.outbound.get_mut(&target).filter(|it| it.backlog() < BACKLOG)
        {
            connection.send(frame.clone());
        }
    }

    fn poll_dials(&mut self, context: &mut Context<'_>) {
        let Seeds::Network { addresses, .. } = &self.seeds else { return };
        self.dials.retain(|&target, (dial, frame)| {
            let Poll::Ready(outcome) = dial.as_mut().poll(context) else { return true };
            match (outcome, target) {
                (Ok(link), _) => {
                    let mut connection = FramedConn::new(link, String::new());
                    connection.send(frame.clone());
                    self.outbound.insert(target, connection);
                }
                (Err(failures), Target::Peer(id)) => {
                    let is_gone = failures.iter().all(|why| is_refused(why) || is_wrong_key(why));
                    self.events.extend(is_gone.then_some(Ok(Event::Unreachable(id))));
                }
                (Err(failures), Target::Seed(index)) if failures.iter().any(is_wrong_key) => {
                    self.events.push(Err(error!(
                        Config,
                        "the process that listens at {} has another secret, or is not part of an \
                         elastic job. Check RINGFUSE_SECRET",
                        addresses[index]
                    )));
                }
                // A name that does not resolve has no failures. One with several addresses is vacant if
                // its host has refused at any, since the others may be of a family without a route.
                (Err(failures), Target::Seed(index)) if failures.iter().any(is_refused) => {
                    self.events.push(Ok(Event::VacantSeed(index)));
                }
                _ => {}
            }
            false
        });
    }
}
