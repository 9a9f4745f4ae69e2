//! A link to another host: a [`Stream`], and the dialling that keeps it connected.
//!
//! The higher member makes the first connection. Later, either end dials when it has no connection
//! left. If both do, the stream simply has two. Dialling also tells a lost link from a lost peer:
//!
//! - If the peer has closed the link, or its host keeps refusing connections, the peer is *gone*.
//! - If nothing gets through for the peer timeout, the link is *down*.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use link::{Connection, MAX_WINDOW, MIN_WINDOW, Session, Stream};
use parking_lot::{Mutex, MutexGuard};
use proto::{MemberId, Rank};
use serde::{Deserialize, Serialize};

use super::{Socket, is_refused, is_wrong_key};

/// The pause after a dial has failed.
pub(super) const DIAL_PAUSE: Duration = Duration::from_millis(25);
/// A peer is gone if its host refuses connections for this long. It is also gone if it has closed one, and
/// no new one is made for this long, because its container may have vanished with its address.
const DOUBT_TIME: Duration = Duration::from_millis(500);
/// What a link gets beyond the peer timeout, in order to connect again after an outage of that length.
const RECONNECT_TIME: Duration = Duration::from_secs(1);
/// A data link has one connection, and one window, for each such time in its round trip. One connection
/// is limited by the kernel's buffers, and slows down after each lost packet for many round trips.
const ROUND_TRIP_PER_CONNECTION: Duration = Duration::from_millis(3);
/// Rank 0 sends the table of all ranks to each of them, and must not keep a whole copy for each.
const RENDEZVOUS_KEPT_BYTES: usize = 32 << 10;

/// Names a link. Both ends have the same name for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum LinkId {
    /// From a starting process to rank 0. The number is random, since two processes may claim one rank.
    Rendezvous(u64),
    /// From this member to its parent.
    Control(MemberId),
    /// Between two ranks, the lower one first.
    Data([Rank; 2]),
}

/// The member at the other end of a link.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    pub member: MemberId,
    pub address: SocketAddr,
}

/// A dial, whose reply says whether the peer has the link.
pub(super) type Dial = Pin<Box<dyn Future<Output = io::Result<(Socket, Session, bool)>> + Send>>;

/// The time from the loss of a connection until data is acknowledged again.
struct Outage {
    length: Duration,
    /// How many bytes had been delivered at its start.
    delivered: u64,
}

/// What this end knows of the peer's process.
#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Alive,
    /// It has closed a connection in order, which only a process that ends the link does.
    Closed(Instant),
    /// Its host has refused every connection since then, as a firewall may also do for a moment.
    Refused(Instant),
    Gone,
}

/// The part of a link that the [`Network`](super::Network) serves.
pub(super) struct LinkState {
    pub stream: Stream<Socket>,
    id: LinkId,
    peer: Peer,
    is_encrypted: bool,
    /// How long an outage may last.
    timeout: Duration,
    dials_first: bool,
    has_connected: bool,
    /// How many connections this end keeps up.
    wanted: usize,
    dials: Vec<Dial>,
    /// When and why the last dial has failed, until one succeeds.
    dial_failure: Option<(Instant, String)>,
    presence: Presence,
    outage: Option<Outage>,
    /// Its [`TcpLink`] has been dropped.
    is_released: bool,
}

impl LinkState {
    pub fn new(
        id: LinkId,
        peer: Peer,
        dials_first: bool,
        is_encrypted: bool,
        timeout: Duration,
    ) -> Self {
        let mut stream = Stream::default();
        if let LinkId::Rendezvous(_) = id {
            stream.keep_at_most(RENDEZVOUS_KEPT_BYTES);
        }
        Self {
            stream,
            id,
            peer,
            is_encrypted,
            timeout,
            dials_first,
            has_connected: false,
            wanted: dials_first.into(),
            dials: Vec::new(),
            dial_failure: None,
            presence: Presence::Alive,
            outage: dials_first.then_some(Outage { length: Duration::ZERO, delivered: 0 }),
            is_released: false,
        }
    }

    pub fn add(&mut self, socket: Socket, session: Session) {
        let mut connections = 1;
        if let LinkId::Data(_) = self.id {
            let needed = socket.round_trip().div_duration_f32(ROUND_TRIP_PER_CONNECTION) as usize;
            connections = needed.clamp(1, MAX_WINDOW / MIN_WINDOW);
        }
        if connections > 1 {
            socket.keep_little_unsent();
        }
        self.stream.widen(connections * MIN_WINDOW);
        self.stream.add(Connection::new(socket, session, self.is_encrypted));
        self.wanted = if self.dials_first { connections } else { 1 };
        self.has_connected = true;
        self.dial_failure = None;
        self.presence = Presence::Alive;
    }

    /// Moves the stream's bytes, and makes the connections that are missing. `dial` is told whether
    /// the link has had a connection before. Wakes the context if the link's user can go further.
    pub fn progress(&mut self, context: &mut Context<'_>, dial: impl Fn(Peer, bool) -> Dial) {
        if self.stream.progress() {
            context.waker().wake_by_ref();
        }
        if let Some(why) = self.stream.take_loss() {
            let delivered = self.stream.delivered();
            self.outage.get_or_insert(Outage { length: Duration::ZERO, delivered });
            if why.kind() == ErrorKind::UnexpectedEof {
                self.presence = Presence::Closed(Instant::now());
            } else {
                tracing::info!("a connection with {} has broken: {why}", self.peer.address);
            }
        }
        // A dial goes on even if the peer has connected meanwhile, because the peer may already use it.
        let has_paused = |(time, _): &(Instant, _)| time.elapsed() >= DIAL_PAUSE;
        if self.is_dialling() && self.dial_failure.as_ref().is_none_or(has_paused) {
            // Each dial holds several sockets during an outage, so one goes ahead of the others.
            let missing = match self.stream.connections() {
                0 => 1,
                connections => self.wanted - connections,
            };
            while self.dials.len() < missing {
                self.dials.push(dial(self.peer, self.has_connected));
            }
        }
        for mut dial in std::mem::take(&mut self.dials) {
            match dial.as_mut().poll(context) {
                Poll::Pending => self.dials.push(dial),
                Poll::Ready(outcome) => {
                    self.handle_dial(outcome);
                    context.waker().wake_by_ref();
                }
            }
        }
        if let Presence::Closed(since) = self.presence
            && since.elapsed() > DOUBT_TIME
            && self.stream.connections() == 0
        {
            self.presence = Presence::Gone;
            context.waker().wake_by_ref();
        }
        if self.is_gone() {
            self.dials.clear();
        }
    }

    fn handle_dial(&mut self, outcome: io::Result<(Socket, Session, bool)>) {
        let (is_certain, why) = match outcome {
            Ok((socket, session, true)) => return self.add(socket, session),
            Ok(_) => (true, io::Error::other("it has closed the link")),
            Err(why) => (is_wrong_key(&why), why),
        };
        let is_refused = is_refused(&why);
        let now = Instant::now();
        let earlier = self.dial_failure.replace((now, why.to_string()));
        let follows_closely = earlier.is_some_and(|(time, _)| now - time < DOUBT_TIME);
        self.presence = match self.presence {
            // A connection that is left may still bring the peer's last bytes.
            presence if self.stream.connections() > 0 => presence,
            _ if is_certain => Presence::Gone,
            Presence::Closed(_) if is_refused => Presence::Gone,
            presence @ (Presence::Closed(_) | Presence::Gone) => presence,
            _ if !is_refused => Presence::Alive,
            Presence::Refused(since) if follows_closely && now - since > DOUBT_TIME => {
                Presence::Gone
            }
            Presence::Refused(since) if follows_closely => Presence::Refused(since),
            _ => Presence::Refused(now),
        };
    }

    pub fn is_gone(&self) -> bool {
        self.presence == Presence::Gone
    }

    pub fn is_dialling(&self) -> bool {
        !self.is_gone() && self.stream.connections() < self.wanted
    }

    /// `passed` is the time since the last tick.
    pub fn handle_tick(&mut self, passed: Duration) {
        self.stream.handle_tick();
        let Some(outage) = self.outage.as_mut().filter(|_| self.presence != Presence::Gone) else {
            return;
        };
        outage.length += passed;
        // A new connection is not enough, since a network may lose only the large packets.
        let has_moved = self.stream.is_delivered() || self.stream.delivered() > outage.delivered;
        if self.stream.connections() > 0 && has_moved {
            self.outage = None;
            self.presence = Presence::Alive;
        }
    }

    fn is_down(&self) -> bool {
        let Some(outage) = &self.outage else { return false };
        if self.is_gone() {
            // A peer that goes late in an outage has run out of time first, and could not say so.
            outage.length > self.timeout.saturating_sub(RECONNECT_TIME).max(self.timeout / 2)
        } else {
            outage.length > self.timeout.saturating_add(RECONNECT_TIME)
        }
    }

    /// Why the link will carry nothing more, if that is so.
    pub fn failure(&self) -> Option<io::Error> {
        let kind = match (self.is_down(), self.is_gone()) {
            (true, _) => ErrorKind::TimedOut,
            (false, true) => ErrorKind::UnexpectedEof,
            (false, false) => return None,
        };
        let why = self.dial_failure.as_ref().map_or("no answer", |(_, why)| why);
        Some(io::Error::new(kind, format!("{}: {why}", self.peer.address)))
    }

    /// Whether the peer has got all that was written. A peer that leaves may take its last acknowledgement
    /// with it, and one that has died is reported by its control link.
    pub fn is_settled(&self) -> bool {
        self.stream.is_delivered() || (self.is_gone() && self.has_connected)
    }

    pub fn is_needed(&self) -> bool {
        !self.is_released || !(self.is_settled() || self.failure().is_some())
    }

    /// Passes on the result of a read or a write, unless that moved nothing and never will.
    fn check(&self, count: usize) -> io::Result<usize> {
        if count > 0 { Ok(count) } else { self.failure().map_or(Ok(0), Err) }
    }
}

/// Its calls fail with `UnexpectedEof` if the peer is gone, and with `TimedOut` if the link is down.
/// When it is dropped, the network still delivers what has been written.
pub(crate) struct TcpLink(pub(super) Arc<Mutex<LinkState>>);

impl TcpLink {
    /// See [`Link::write`](crate::transport::Link::write).
    pub fn write(&self, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut state = self.state();
        let count = state.stream.write(bytes);
        state.check(count)
    }

    /// See [`Link::read`](crate::transport::Link::read).
    pub fn read(&self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let mut state = self.state();
        let count = state.stream.read(bytes);
        state.check(count)
    }

    /// Waits for the first connection.
    pub async fn connected(&self) -> io::Result<()> {
        poll_fn(|_| {
            let state = self.state();
            match (state.has_connected, state.failure()) {
                (true, _) => Poll::Ready(Ok(())),
                (false, Some(why)) => Poll::Ready(Err(why)),
                (false, None) => Poll::Pending,
            }
        })
        .await
    }

    /// Whether the link is in an outage. The peer's silence then says nothing about the peer.
    pub fn is_interrupted(&self) -> bool {
        self.state().outage.is_some()
    }

    /// Returns whether the peer has got all that was written. The peer is asked to say so at once.
    pub fn settle(&self) -> bool {
        let mut state = self.state();
        state.stream.hasten();
        state.is_settled()
    }

    fn state(&self) -> MutexGuard<'_, LinkState> {
        self.0.lock()
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        self.settle();
        self.state().is_released = true;
    }
}
