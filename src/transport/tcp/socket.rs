//! Non-blocking stream sockets, TCP or Unix. A socket makes a system call only when the [`Poller`]
//! says that the call may succeed, so polling an idle socket costs no system call.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{SocketAddr as UnixAddr, UnixListener};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType, sendmsg, sockopt,
};

use crate::sys::{self, Poller, Readiness, fork, unix};
use crate::transport::{Step, drive};

/// The most buffers that one vectored call takes (`IOV_MAX`).
const PARTS: usize = 1024;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// See [`Socket::keep_little_unsent`].
const UNSENT_BYTES: i32 = 32 << 10;

pub(crate) struct Socket {
    descriptor: OwnedFd,
    readiness: Arc<Readiness>,
    poller: Arc<Poller>,
    is_tcp: bool,
}

impl Socket {
    pub fn new(descriptor: OwnedFd, poller: &Arc<Poller>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        let family = rustix::net::getsockname(&descriptor)?.address_family();
        let is_tcp = matches!(family, AddressFamily::INET | AddressFamily::INET6);
        if is_tcp {
            sockopt::set_tcp_nodelay(&descriptor, true)?;
            // Heartbeats travel only on control links. Keepalive probes detect a network failure
            // that affects only an idle data link.
            sockopt::set_socket_keepalive(&descriptor, true)?;
            sockopt::set_tcp_keepidle(&descriptor, Duration::from_secs(1))?;
            sockopt::set_tcp_keepintvl(&descriptor, Duration::from_secs(1))?;
        }
        let readiness = poller.register(&descriptor, true)?;
        if is_tcp && !sockopt::socket_acceptconn(&descriptor)? {
            poller.monitor_reachability(&descriptor);
        }
        fork::close_in_children(descriptor.as_raw_fd(), true);
        Ok(Self { readiness, descriptor, poller: poller.clone(), is_tcp })
    }

    /// Starts a TCP connection. If the connection fails later, the first read reports the error.
    pub fn connect(address: SocketAddr, poller: &Arc<Poller>) -> io::Result<Self> {
        let descriptor = tcp_socket(address)?;
        match rustix::net::connect(&descriptor, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Self::new(descriptor, poller),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Connects to a Unix socket, and fails unless a process of this user listens there.
    pub fn connect_unix(address: &UnixAddr, poller: &Arc<Poller>) -> io::Result<Self> {
        let descriptor = Some(unix::connect(address)?).filter(|fd| unix::peer_is_same_user(fd));
        let taken = || io::Error::other("another user has taken the socket's name");
        Self::new(descriptor.ok_or_else(taken)?, poller)
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(rustix::net::getsockname(self)?.try_into()?)
    }

    pub fn peer_address(&self) -> io::Result<SocketAddr> {
        Ok(rustix::net::getpeername(self)?.ok_or(ErrorKind::NotConnected)?.try_into()?)
    }

    /// Whether [`connect`](Self::connect) has succeeded or failed by now.
    pub fn has_finished_connecting(&self) -> bool {
        self.readiness.writable.load(Relaxed) || self.has_hung_up()
    }

    /// The shortest round trip that the kernel has seen on this connection.
    pub fn round_trip(&self) -> Duration {
        sys::tcp::shortest_round_trip(self.descriptor.as_raw_fd())
    }

    /// Makes the socket count as full as soon as a little data waits for the congestion window.
    pub fn keep_little_unsent(&self) {
        sys::tcp::limit_unsent(self.as_fd(), UNSENT_BYTES);
    }

    /// Chooses whether dropping the socket resets the connection, or closes it in order.
    pub fn reset_on_close(&self, resets: bool) {
        // This cannot fail on an open socket.
        let _ = sockopt::set_socket_linger(self, resets.then_some(Duration::ZERO));
    }

    /// Exempts this socket from [`Poller::find_unreachable`].
    pub fn ignore_reachability(&self) {
        self.poller.ignore_reachability(self);
    }

    pub fn has_hung_up(&self) -> bool {
        self.readiness.hung_up.load(Relaxed)
    }

    /// See [`Link::write`](crate::transport::Link::write).
    pub fn write(&self, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(PARTS)];
        let send =
            || sendmsg(self, bytes, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL);
        Ok(self.attempt(&self.readiness.writable, send)?.unwrap_or(0))
    }

    /// See [`Link::read`](crate::transport::Link::read).
    pub fn read(&self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let parts = bytes.len().min(PARTS);
        let bytes = &mut bytes[..parts];
        match self.attempt(&self.readiness.readable, || rustix::io::readv(self, bytes))? {
            None => Ok(0),
            Some(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
            Some(count) => {
                // A short read has emptied the socket, so the next call need not find that out.
                if self.is_tcp && count < bytes.iter().map(|part| part.len()).sum() {
                    self.readiness.readable.store(false, Relaxed);
                }
                Ok(count)
            }
        }
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        drive(|| {
            let count = self.write(&[IoSlice::new(bytes)])?;
            bytes = &bytes[count..];
            Ok(Step::new(bytes.is_empty(), count > 0))
        })
        .await
    }

    pub async fn read_exact(&self, bytes: &mut [u8]) -> io::Result<()> {
        let mut filled = 0;
        drive(|| {
            let rest = &mut bytes[filled..];
            let count = if rest.is_empty() { 0 } else { self.read(&mut [IoSliceMut::new(rest)])? };
            filled += count;
            Ok(Step::new(filled == bytes.len(), count > 0))
        })
        .await
    }

    /// Makes `call` if the flag `ready` is set. Returns `None` if the flag is not set, or if the
    /// call would block, which clears the flag.
    fn attempt<T>(
        &self,
        ready: &AtomicBool,
        call: impl FnMut() -> rustix::io::Result<T>,
    ) -> io::Result<Option<T>> {
        if self.readiness.is_unreachable.load(Relaxed) {
            return Err(io::Error::new(ErrorKind::TimedOut, "the other host does not answer"));
        }
        if !ready.load(Relaxed) && !self.has_hung_up() {
            return Ok(None);
        }
        match rustix::io::retry_on_intr(call) {
            Ok(value) => Ok(Some(value)),
            Err(Errno::AGAIN) => {
                ready.store(false, Relaxed);
                Ok(None)
            }
            Err(errno) => Err(errno.into()),
        }
    }
}

impl link::Pipe for Socket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        Socket::read(self, &mut [IoSliceMut::new(bytes)])
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Socket::write(self, &[IoSlice::new(bytes)])
    }

    fn reset(self) {
        self.reset_on_close(true);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        fork::close_in_children(self.descriptor.as_raw_fd(), false);
        self.poller.deregister(&self.descriptor);
    }
}

pub(crate) struct Listener(Socket);

impl Listener {
    pub fn new(descriptor: OwnedFd, poller: &Arc<Poller>) -> io::Result<Self> {
        Socket::new(descriptor, poller).map(Self)
    }

    pub fn unix(address: &UnixAddr, poller: &Arc<Poller>) -> io::Result<Self> {
        Self::new(UnixListener::bind_addr(address)?.into(), poller)
    }

    pub fn tcp(address: SocketAddr, poller: &Arc<Poller>) -> io::Result<Self> {
        let descriptor = bind_tcp(address)?;
        // Thousands of ranks may connect at once. The kernel lowers this backlog to its own limit.
        rustix::net::listen(&descriptor, i32::MAX)?;
        Self::new(descriptor, poller)
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_address()
    }

    pub fn poller(&self) -> &Arc<Poller> {
        &self.0.poller
    }

    /// Returns the next connection, if one is waiting.
    pub fn accept(&self) -> io::Result<Option<Socket>> {
        let accept = || loop {
            match rustix::net::accept_with(&self.0, FLAGS) {
                Err(Errno::CONNABORTED) => {}
                result => return result,
            }
        };
        let descriptor = self.0.attempt(&self.0.readiness.readable, accept)?;
        descriptor.map(|descriptor| Socket::new(descriptor, &self.0.poller)).transpose()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Closing is not enough to refuse further connections, because a child process that is
        // being spawned may hold a copy of the descriptor.
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

/// Binds a TCP socket without listening. On the address `[::]`, it takes IPv4 connections too.
pub(crate) fn bind_tcp(address: SocketAddr) -> io::Result<OwnedFd> {
    let descriptor = tcp_socket(address)?;
    sockopt::set_socket_reuseaddr(&descriptor, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&descriptor, false)?;
    }
    rustix::net::bind(&descriptor, &address)?;
    Ok(descriptor)
}

fn tcp_socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(rustix::net::socket_with(family, SocketType::STREAM, FLAGS, None)?)
}
