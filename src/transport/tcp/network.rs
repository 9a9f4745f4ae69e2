//! One member's TCP port, and all its TCP links.
//!
//! A link has work to do even while nobody reads or writes it: it sends again what was lost, and answers
//! its peer. So the links belong to the network, and the network's owner makes them all progress.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use foldhash::HashMap;
use link::Credential;
use parking_lot::Mutex;
use proto::{MemberId, Rank};
use serde::{Deserialize, Serialize};

use super::handshake::Accepted;
use super::tcp_link::{DIAL_PAUSE, Dial, LinkState};
use super::{AuthListener, LinkId, Listener, Peer, Socket, TcpLink, dial};
use crate::config::Settings;
use crate::sys::Poller;
use crate::transport::Link;

/// Where a member accepts TCP connections.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    /// It is `None` for a member that listens on all interfaces of its host.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

impl Endpoint {
    /// `host` is an address at which the member's host has been reached.
    pub fn on(self, host: IpAddr) -> SocketAddr {
        (self.ip.unwrap_or(host), self.port).into()
    }
}

/// What a dialer asks for. The reply says whether the acceptor agrees.
#[derive(Serialize, Deserialize)]
struct Request {
    id: LinkId,
    purpose: Purpose,
    from: MemberId,
    to: MemberId,
    /// Where the acceptor can dial back.
    endpoint: Endpoint,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Purpose {
    /// The first connection of a link, which the acceptor may not have opened yet.
    First,
    /// Another connection of a link that both ends have had.
    Further,
    /// A link within one host. It is the bare socket, since its packets never leave the kernel.
    WithinHost,
}

/// Clones share the links. The links close when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Network(Arc<Mutex<Inner>>);

struct Inner {
    /// This is dropped before the links, so that a peer that sees them close is refused at once.
    listener: AuthListener<Request>,
    dialer: Dialer,
    links: HashMap<LinkId, Arc<Mutex<LinkState>>>,
    /// The links within this host that have been accepted, and not yet asked for.
    sockets: HashMap<LinkId, Socket>,
    /// The links of the rendezvous that have not been taken yet. It is `None` if no more are accepted.
    arrivals: Option<VecDeque<TcpLink>>,
    is_encrypted: bool,
    /// How long a link may be interrupted.
    timeout: Duration,
    /// The sum of the times between the ticks.
    now: Duration,
    is_dialling: bool,
}

struct Dialer {
    me: MemberId,
    endpoint: Endpoint,
    credential: Credential,
    poller: Arc<Poller>,
}

impl Dialer {
    fn dial(&self, id: LinkId, peer: Peer, purpose: Purpose) -> Dial {
        let request =
            Request { id, purpose, from: self.me, to: peer.member, endpoint: self.endpoint };
        Box::pin(dial(peer.address, self.poller.clone(), self.credential.clone(), request))
    }
}

impl Network {
    /// `key` belongs to one generation of one job, which has so many `members`.
    pub fn new(
        (listener, endpoint): (Listener, Endpoint),
        key: [u8; 32],
        me: MemberId,
        members: usize,
        settings: &Settings,
    ) -> Self {
        let credential = Credential::Shared(key);
        let poller = listener.poller().clone();
        Self(Arc::new(Mutex::new(Inner {
            listener: AuthListener::new(listener, credential.clone(), members),
            dialer: Dialer { me, endpoint, credential, poller },
            links: HashMap::default(),
            sockets: HashMap::default(),
            arrivals: (me == 0).then(VecDeque::new),
            is_encrypted: settings.encryption,
            timeout: settings.link_timeout(),
            now: Duration::ZERO,
            is_dialling: false,
        })))
    }

    pub fn endpoint(&self) -> Endpoint {
        self.0.lock().dialer.endpoint
    }

    /// Returns a link to another host. It can be used at once, and moves data when the peer has opened
    /// it too.
    pub fn open(&self, id: LinkId, peer: Peer) -> TcpLink {
        TcpLink(self.0.lock().link(id, peer).clone())
    }

    /// Returns a link to a member of this host, when that member has asked for it too.
    pub async fn open_within_host(&self, id: LinkId, peer: Peer) -> io::Result<Link> {
        let socket = if self.0.lock().dialer.me > peer.member {
            let dial = self.0.lock().dialer.dial(id, peer, Purpose::WithinHost);
            let (socket, _, is_accepted) = dial.await?;
            is_accepted
                .then_some(socket)
                .ok_or_else(|| io::Error::other("another rank is there"))?
        } else {
            poll_fn(|_| self.0.lock().sockets.remove(&id).map_or(Poll::Pending, Poll::Ready)).await
        };
        socket.ignore_reachability();
        Ok(Link::Socket(socket))
    }

    /// On member 0, returns the next link that a process has opened for the rendezvous.
    pub fn take_arrival(&self) -> Option<TcpLink> {
        self.0.lock().arrivals.as_mut()?.pop_front()
    }

    pub fn refuse_arrivals(&self) {
        self.0.lock().arrivals = None;
    }

    /// Accepts connections, and makes all links progress. Wakes the context if something has moved.
    /// An error says that a connection cannot be accepted for now.
    ///
    /// The owner must call this whenever a socket may be ready, after the links' users have had their
    /// turn, and within [`longest_sleep`](Self::longest_sleep).
    pub fn progress(&self, context: &mut Context<'_>) -> io::Result<()> {
        let inner = &mut *self.0.lock();
        let result = inner.accept_all(context);
        inner.is_dialling = false;
        inner.links.retain(|&id, link| {
            let mut link = link.lock();
            link.progress(context, |peer, has_connected| {
                let purpose = if has_connected { Purpose::Further } else { Purpose::First };
                inner.dialer.dial(id, peer, purpose)
            });
            inner.is_dialling |= link.is_dialling();
            link.is_needed()
        });
        result
    }

    pub fn longest_sleep(&self) -> Duration {
        if self.0.lock().is_dialling { DIAL_PAUSE } else { Duration::MAX }
    }

    /// The owner must call this a few times a second, with the time that has `passed` while this process
    /// was not suspended. Returns the ranks at the ends of a data link that has failed with data to send.
    /// Nobody else may notice that, because a rank that has written its data makes no further call.
    pub fn handle_tick(&self, passed: Duration) -> Option<([Rank; 2], io::Error)> {
        let inner = &mut *self.0.lock();
        inner.now += passed;
        inner.dialer.poller.find_unreachable(inner.now);
        let mut stuck = None;
        for (id, link) in &inner.links {
            let mut link = link.lock();
            link.handle_tick(passed);
            if let (LinkId::Data(ends), false) = (id, link.is_settled()) {
                stuck = stuck.or(link.failure().map(|why| (*ends, why)));
            }
        }
        stuck
    }

    /// Returns whether the peers have got all that was written to the data links and in the rendezvous.
    /// They are asked to say so at once.
    pub fn settle(&self) -> bool {
        let mut is_settled = true;
        let inner = self.0.lock();
        for (_, link) in inner.links.iter().filter(|(id, _)| !matches!(id, LinkId::Control(_))) {
            let mut link = link.lock();
            link.stream.hasten();
            is_settled &= link.is_settled();
        }
        is_settled
    }
}

impl Inner {
    fn link(&mut self, id: LinkId, peer: Peer) -> &Arc<Mutex<LinkState>> {
        // The rendezvous is where the ranks check that they agree on encryption.
        let is_encrypted = self.is_encrypted || matches!(id, LinkId::Rendezvous(_));
        let dials_first = self.dialer.me > peer.member;
        let new = || LinkState::new(id, peer, dials_first, is_encrypted, self.timeout);
        self.links.entry(id).or_insert_with(|| Arc::new(Mutex::new(new())))
    }

    fn accept_all(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while let Poll::Ready((request, accepted)) = self.listener.poll_accept(context)? {
            self.accept(request, accepted);
            context.waker().wake_by_ref();
        }
        Ok(())
    }

    fn accept(&mut self, Request { id, purpose, from, to, endpoint }: Request, accepted: Accepted) {
        // This fails if the connection has been reset. The dialer then tries again.
        let Ok(source) = accepted.socket.peer_address() else { return };
        let link = self.links.get(&id);
        let is_arrival = link.is_none() && matches!(id, LinkId::Rendezvous(_));
        let is_closed = match link {
            Some(link) => link.lock().is_gone(),
            None => purpose == Purpose::Further || (is_arrival && self.arrivals.is_none()),
        };
        let agrees = to == self.dialer.me && !is_closed;
        let Some((socket, session)) = accepted.reply(&agrees).filter(|_| agrees) else { return };
        if purpose == Purpose::WithinHost {
            self.sockets.insert(id, socket);
            return;
        }
        let peer = Peer { member: from, address: endpoint.on(source.ip().to_canonical()) };
        let link = self.link(id, peer).clone();
        link.lock().add(socket, session);
        if let Some(arrivals) = self.arrivals.as_mut().filter(|_| is_arrival) {
            arrivals.push_back(TcpLink(link));
        }
    }
}
