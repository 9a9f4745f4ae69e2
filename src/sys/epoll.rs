//! Waits for sockets with epoll, and detects TCP connections whose other host is unreachable.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;

/// The calls that may succeed on a socket. [`Poller::poll`] sets a flag, and the socket's owner
/// clears it when a call would block. Both happen on the thread that drives the engine.
#[derive(Default)]
pub(crate) struct Readiness {
    pub readable: AtomicBool,
    pub writable: AtomicBool,
    /// The other end has closed, or the connection has failed. This is never cleared.
    pub hung_up: AtomicBool,
    /// [`Poller::find_unreachable`] has given up on the connection. This is never cleared.
    pub is_unreachable: AtomicBool,
}

/// An edge-triggered epoll instance that holds all sockets of one member.
pub(crate) struct Poller {
    epoll: OwnedFd,
    /// The key is the descriptor, so a new socket replaces the entry of a closed one with its
    /// number.
    sockets: Mutex<HashMap<RawFd, Arc<Readiness>>>,
    /// For each TCP connection, the time since which the other host has not answered.
    connections: Mutex<HashMap<RawFd, Option<Duration>>>,
    /// How long a host may fail to answer before a connection is given up.
    patience: Duration,
}

impl Poller {
    pub fn new(peer_timeout: Duration) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let patience = Duration::from_secs(1).min(peer_timeout / 4);
        Ok(Self { epoll, sockets: Mutex::default(), connections: Mutex::default(), patience })
    }

    /// Watches `socket` until it is closed: for reading and, if `writes` is true, for writing.
    pub fn register(&self, socket: impl AsFd, writes: bool) -> io::Result<Arc<Readiness>> {
        let number = socket.as_fd().as_raw_fd();
        let mut interest = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        interest.set(EventFlags::OUT, writes);
        epoll::add(&self.epoll, socket, EventData::new_u64(number as u64), interest)?;
        let readiness = Arc::new(Readiness::default());
        self.sockets.lock().insert(number, readiness.clone());
        Ok(readiness)
    }

    /// Stops watching `socket`. Closing it is not enough while a forked child holds a copy.
    pub fn deregister(&self, socket: impl AsFd) {
        self.ignore_reachability(&socket);
        self.sockets.lock().remove(&socket.as_fd().as_raw_fd());
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Includes a registered TCP socket in [`find_unreachable`](Self::find_unreachable).
    pub fn monitor_reachability(&self, socket: impl AsFd) {
        self.connections.lock().insert(socket.as_fd().as_raw_fd(), None);
    }

    /// Leaves a socket out of [`find_unreachable`](Self::find_unreachable).
    pub fn ignore_reachability(&self, socket: impl AsFd) {
        self.connections.lock().remove(&socket.as_fd().as_raw_fd());
    }

    /// Marks the connections on which the other host's kernel has stopped answering. The next call on
    /// such a socket fails, and its owner dials again. The kernel would instead repeat its packets less
    /// and less often, and notice the end of an outage only long afterwards.
    ///
    /// `TCP_USER_TIMEOUT` cannot replace this. It would also end the connection to a peer that is
    /// merely not reading, although that peer's kernel still answers.
    pub fn find_unreachable(&self, now: Duration) {
        for (&socket, since) in &mut *self.connections.lock() {
            *since = super::tcp::is_unanswered(socket).then(|| since.unwrap_or(now));
            if since.is_some_and(|since| now - since >= self.patience)
                && let Some(readiness) = self.sockets.lock().get(&socket)
            {
                readiness.is_unreachable.store(true, Relaxed);
            }
        }
    }

    /// Waits at most `timeout` for an event on any socket, and updates the sockets' flags. Returns
    /// whether there was an event.
    pub fn poll(&self, timeout: Duration) -> io::Result<bool> {
        let mut events = [MaybeUninit::uninit(); 64];
        let events = wait(&self.epoll, &mut events, timeout)?;
        for &Event { flags, data } in events {
            let socket = data.u64() as RawFd;
            let Some(readiness) = self.sockets.lock().get(&socket).cloned() else { continue };
            let set = |flag: &AtomicBool, causes| flag.fetch_or(flags.intersects(causes), Relaxed);
            set(&readiness.readable, EventFlags::IN);
            set(&readiness.writable, EventFlags::OUT);
            set(&readiness.hung_up, EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        }
        Ok(!events.is_empty())
    }
}

/// Lets the background thread sleep until a [`Poller`] has events, without consuming those events.
/// It is a second epoll instance that watches the first one.
pub(crate) struct BackgroundPoller {
    epoll: OwnedFd,
    poller: Arc<Poller>,
}

impl BackgroundPoller {
    pub fn new(poller: Arc<Poller>) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &poller.epoll, EventData::new_u64(0), EventFlags::IN)?;
        Ok(Self { epoll, poller })
    }

    /// Waits at most `timeout`, and returns whether the [`Poller`] has events.
    pub fn wait(&self, timeout: Duration) -> io::Result<bool> {
        Ok(!wait(&self.epoll, &mut [MaybeUninit::uninit()], timeout)?.is_empty())
    }

    /// While suspended, events do not end a [`wait`](Self::wait). Events that are still unconsumed
    /// when the suspension ends are reported then.
    pub fn suspend(&self, is_suspended: bool) -> io::Result<()> {
        let interest = if is_suspended { EventFlags::empty() } else { EventFlags::IN };
        Ok(epoll::modify(&self.epoll, &self.poller.epoll, EventData::new_u64(0), interest)?)
    }
}

fn wait<'a>(
    epoll: &OwnedFd,
    events: &'a mut [MaybeUninit<Event>],
    timeout: Duration,
) -> io::Result<&'a [Event]> {
    // A very long wait would need a system call that kernels before 5.11 lack.
    let timeout =
        Timespec::try_from(timeout.min(Duration::from_secs(3600))).expect("an hour is in range");
    match epoll::wait(epoll, events, Some(&timeout)) {
        Ok((events, _)) => Ok(events),
        Err(Errno::INTR) => Ok(&[]),
        Err(errno) => Err(errno.into()),
    }
}
