//! Waiting for sockets.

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

/// What a socket may be able to do. [`Poller::poll`] sets a flag, and the socket's owner clears it
/// when a call would block. Both happen on the thread that drives the engine.
#[derive(Default)]
pub(crate) struct Readiness {
    pub readable: AtomicBool,
    pub writable: AtomicBool,
    /// Never cleared: the other end has closed, or the connection has failed.
    pub hung_up: AtomicBool,
    /// Never cleared: [`Poller::find_cuts`] has given up on the connection.
    pub is_cut: AtomicBool,
}

/// All sockets of one member, edge-triggered.
pub(crate) struct Poller {
    epoll: OwnedFd,
    /// By descriptor number, so that a closed socket's entry is reused with its number.
    sockets: Mutex<HashMap<u64, Arc<Readiness>>>,
    /// The TCP connections, each with the time since which the other host has not answered.
    connections: Mutex<HashMap<RawFd, Option<Duration>>>,
    /// How long that may last.
    pub patience: Duration,
}

impl Poller {
    pub fn new(patience: Duration) -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            sockets: Mutex::default(),
            connections: Mutex::default(),
            patience,
        })
    }

    /// Watches `socket` until it is closed.
    pub fn register(&self, socket: impl AsFd, writes: bool) -> io::Result<Arc<Readiness>> {
        let number = socket.as_fd().as_raw_fd() as u64;
        let mut interest = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        interest.set(EventFlags::OUT, writes);
        epoll::add(&self.epoll, socket, EventData::new_u64(number), interest)?;
        let readiness = Arc::new(Readiness::default());
        self.sockets.lock().insert(number, readiness.clone());
        Ok(readiness)
    }

    /// Stops watching `socket`. Closing it is not enough while a forked child holds a copy.
    pub fn deregister(&self, socket: impl AsFd) {
        self.connections.lock().remove(&socket.as_fd().as_raw_fd());
        self.sockets.lock().remove(&(socket.as_fd().as_raw_fd() as u64));
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Includes a registered TCP socket in [`find_cuts`](Self::find_cuts).
    pub fn watch_for_cut(&self, socket: impl AsFd) {
        self.connections.lock().insert(socket.as_fd().as_raw_fd(), None);
    }

    /// Marks the connections on which the other host's kernel has not answered for too long. A
    /// peer that merely does not read still answers, which `TCP_USER_TIMEOUT` would not respect.
    pub fn find_cuts(&self, now: Duration) {
        for (&socket, since) in &mut *self.connections.lock() {
            *since = is_unanswered(socket).then(|| since.unwrap_or(now));
            if since.is_some_and(|since| now - since > self.patience)
                && let Some(readiness) = self.sockets.lock().get(&(socket as u64))
            {
                readiness.is_cut.store(true, Relaxed);
            }
        }
    }

    /// Waits at most `timeout` for any socket, and updates their flags. Returns whether any changed.
    pub fn poll(&self, timeout: Duration) -> io::Result<bool> {
        let mut events = [MaybeUninit::uninit(); 64];
        let events = wait(&self.epoll, &mut events, timeout)?;
        for &Event { flags, data } in events {
            let Some(readiness) = self.sockets.lock().get(&data.u64()).cloned() else { continue };
            let set = |flag: &AtomicBool, causes| flag.fetch_or(flags.intersects(causes), Relaxed);
            set(&readiness.readable, EventFlags::IN);
            set(&readiness.writable, EventFlags::OUT);
            set(&readiness.hung_up, EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        }
        Ok(!events.is_empty())
    }
}

/// Whether the kernel is repeating a segment or a probe.
#[allow(unsafe_code)]
fn is_unanswered(socket: RawFd) -> bool {
    // The first bytes of `tcp_info`: state, congestion state, retransmissions and probes.
    let mut info = [0_u8; 4];
    let mut len = info.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `info`.
    let status = unsafe {
        libc::getsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut len,
        )
    };
    status == 0 && (info[2] > 0 || info[3] > 0)
}

/// Lets the background thread sleep until a [`Poller`] has news, without taking the news from it.
pub(crate) struct Watch {
    epoll: OwnedFd,
    poller: Arc<Poller>,
}

impl Watch {
    pub fn new(poller: Arc<Poller>) -> io::Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &poller.epoll, EventData::new_u64(0), EventFlags::IN)?;
        Ok(Self { epoll, poller })
    }

    /// Returns whether there is news.
    pub fn wait(&self, timeout: Duration) -> io::Result<bool> {
        Ok(!wait(&self.epoll, &mut [MaybeUninit::uninit()], timeout)?.is_empty())
    }

    /// While muted, [`wait`](Self::wait) sleeps through news. What is left is reported afterwards.
    pub fn mute(&self, muted: bool) -> io::Result<()> {
        let interest = if muted { EventFlags::empty() } else { EventFlags::IN };
        Ok(epoll::modify(&self.epoll, &self.poller.epoll, EventData::new_u64(0), interest)?)
    }
}

fn wait<'a>(
    epoll: &OwnedFd,
    events: &'a mut [MaybeUninit<Event>],
    timeout: Duration,
) -> io::Result<&'a [Event]> {
    // Longer waits would need a system call that kernels before 5.11 lack.
    let timeout =
        Timespec::try_from(timeout.min(Duration::from_secs(3600))).expect("an hour is in range");
    match epoll::wait(epoll, events, Some(&timeout)) {
        Ok((events, _)) => Ok(events),
        Err(Errno::INTR) => Ok(&[]),
        Err(errno) => Err(errno.into()),
    }
}
