//! A link to another host: a [`Stream`], and the dialling that keeps it connected.
//!
//! The higher member makes the first connection. Later, either end dials when it has no connection
//! left. If both do, the stream simply has two. Dialling also tells a lost link from a lost peer:
//!
//! - If the peer's host refuses the connection, or the peer no longer has the link, the peer is *gone*.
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

use super::{Socket, is_wrong_key};

/// The pause after a dial has failed.
pub(super) const DIAL_PAUSE: Duration = Duration::from_millis(25);
/// A peer is gone if its host refuses for this long. A single refusal may be a stray reset.
const REFUSAL_TIME: Duration = Duration::from_millis(40);
/// A peer is gone if it has closed a connection in order, and no new one is made for this long. A process
/// closes in order only when it ends, and its container may by now have vanished with its address.
const CLOSED_TIME: Duration = Duration::from_millis(600);
/// What a link gets beyond the peer timeout, in order to connect again after an outage of that length.
const RECONNECT_TIME: Duration = Duration::from_secs(1);
/// A data link has one connection, and one window, for each such time in its round trip. One connection
/// is limited by the kernel's buffers, and slows down after each lost packet for many round trips.
const ROUND_TRIP_PER_CONNECTION: Duration = Duration::from_millis(3);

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

/// The part of a link that the [`Network`](super::Network) serves.
pub(super) struct LinkState {
    pub stream: Stream<Socket>,
    id: LinkId,
    peer: Peer,
    is_encrypted: bool,
    dials_first: bool,
    has_connected: bool,
    /// How many connections this end keeps up.
    wanted: usize,
    dials: Vec<Dial>,
    next_dial: Option<Instant>,
    /// Why the last dial has failed, until one succeeds.
    dial_failure: Option<String>,
    refused_since: Option<Instant>,
    closed_at: Option<Instant>,
    outage: Option<Outage>,
    /// How long an outage may last.
    timeout: Duration,
    is_gone: bool,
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
        Self {
            stream: Stream::default(),
            id,
            peer,
            is_encrypted,
            dials_first,
            has_connected: false,
            wanted: dials_first.into(),
            dials: Vec::new(),
            next_dial: None,
            dial_failure: None,
            refused_since: None,
            closed_at: None,
            outage: dials_first.then_some(Outage { length: Duration::ZERO, delivered: 0 }),
            timeout,
            is_gone: false,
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
        (self.dial_failure, self.refused_since, self.closed_at) = (None, None, None);
    }

    /// Moves the stream's bytes, and makes the connections that are missing. `dial` is told whether
    /// the link has had a connection before. Wakes the context if the link's user can go further.
    pub fn progress(&mut self, context: &mut Context<'_>, dial: impl Fn(Peer, bool) -> Dial) {
        if self.stream.progress() {
            context.waker().wake_by_ref();
        }
        if let Some(why) = self.stream.take_loss() {
            tracing::info!(
                "a connection with {} is lost, and is made again: {why}",
                self.peer.address
            );
            let delivered = self.stream.delivered();
            self.outage.get_or_insert(Outage { length: Duration::ZERO, delivered });
            if why.kind() == ErrorKind::UnexpectedEof {
                self.closed_at.get_or_insert_with(Instant::now);
            }
        }
        if !self.is_dialling() {
            return;
        }
        if self.next_dial.is_none_or(|time| Instant::now() >= time) {
            while self.stream.connections() + self.dials.len() < self.wanted {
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
        if self.closed_at.is_some_and(|time| time.elapsed() > CLOSED_TIME) && self.give_up() {
            context.waker().wake_by_ref();
        }
    }

    fn handle_dial(&mut self, outcome: io::Result<(Socket, Session, bool)>) {
        let has_ended = match outcome {
            Ok((socket, session, true)) => return self.add(socket, session),
            Ok(_) => true,
            Err(why) => {
                self.dial_failure = Some(why.to_string());
                if why.kind() == ErrorKind::ConnectionRefused {
                    let since = self.refused_since.get_or_insert_with(Instant::now);
                    self.closed_at.is_some() || since.elapsed() > REFUSAL_TIME
                } else {
                    self.refused_since = None;
                    is_wrong_key(&why)
                }
            }
        };
        if has_ended {
            self.give_up();
        }
        self.next_dial = Some(Instant::now() + DIAL_PAUSE);
    }

    /// Takes the peer for gone, unless a connection is left that may still bring its last bytes.
    fn give_up(&mut self) -> bool {
        self.is_gone = self.stream.connections() == 0;
        if self.is_gone {
            self.dials.clear();
        }
        self.is_gone
    }

    pub fn is_dialling(&self) -> bool {
        !self.is_gone && (self.stream.connections() < self.wanted || !self.dials.is_empty())
    }

    /// `passed` is the time since the last tick.
    pub fn handle_tick(&mut self, passed: Duration) {
        if self.is_gone {
            return;
        }
        let stream = &mut self.stream;
        stream.handle_tick();
        // A new connection is not enough, since a network may lose only the large packets.
        self.outage.take_if(|outage| {
            outage.length += passed;
            stream.connections() > 0
                && (stream.is_delivered() || stream.delivered() > outage.delivered)
        });
    }

    fn is_down(&self) -> bool {
        let Some(outage) = &self.outage else { return false };
        if self.is_gone {
            // A peer that goes late in an outage has run out of time first, and could not say so.
            outage.length > self.timeout.saturating_sub(RECONNECT_TIME).max(self.timeout / 2)
        } else {
            outage.length > self.timeout.saturating_add(RECONNECT_TIME)
        }
    }

    /// Whether bytes are stuck, because the link is down.
    pub fn is_stuck(&self) -> bool {
        self.is_down() && !self.is_settled()
    }

    /// Whether the peer has got all that was written, or needs it no more.
    pub fn is_settled(&self) -> bool {
        self.is_gone || self.stream.is_delivered()
    }

    pub fn is_needed(&self) -> bool {
        !self.is_released || !(self.is_down() || self.is_settled())
    }

    /// Passes on the result of a read or a write, unless that moved nothing and never will.
    fn check(&self, count: usize) -> io::Result<usize> {
        let (kind, otherwise) = match count {
            0 if self.is_down() => (ErrorKind::TimedOut, "no answer"),
            0 if self.is_gone => (ErrorKind::UnexpectedEof, "it has closed the link"),
            _ => return Ok(count),
        };
        let why = self.dial_failure.as_deref().unwrap_or(otherwise);
        Err(io::Error::new(kind, format!("{}: {why}", self.peer.address)))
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
            state.check(state.has_connected.into())?;
            if state.has_connected { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Whether the link is in an outage. The peer's silence then says nothing about the peer.
    pub fn is_interrupted(&self) -> bool {
        self.state().outage.is_some()
    }

    /// Returns whether the peer has got all that was written. The peer is asked to say so at once.
    pub fn finish(&self) -> bool {
        let mut state = self.state();
        state.stream.finish();
        state.is_settled()
    }

    fn state(&self) -> MutexGuard<'_, LinkState> {
        self.0.lock()
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        self.finish();
        self.state().is_released = true;
    }
}
