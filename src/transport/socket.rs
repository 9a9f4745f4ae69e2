//! Stream sockets, TCP or Unix, that make a system call only when the poller says it may succeed.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType, sockopt,
};

use super::{Step, drive};
use crate::linux::{Poller, Readiness, fork};

/// The most buffers that one vectored call takes (`IOV_MAX`).
const PARTS: usize = 1024;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) struct Socket {
    descriptor: OwnedFd,
    readiness: Arc<Readiness>,
    poller: Arc<Poller>,
}

impl Socket {
    pub fn new(descriptor: OwnedFd, poller: &Arc<Poller>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        let family = rustix::net::getsockname(&descriptor)?.address_family();
        let is_tcp = matches!(family, AddressFamily::INET | AddressFamily::INET6);
        if is_tcp {
            sockopt::set_tcp_nodelay(&descriptor, true)?;
            // Heartbeats watch the control links. Probes show an idle data link that is cut by itself.
            sockopt::set_socket_keepalive(&descriptor, true)?;
            sockopt::set_tcp_keepidle(&descriptor, Duration::from_secs(1))?;
            // The kernel gives up after 127 probes, which must come later than we do.
            let interval = (poller.patience.as_secs() / 100 + 1).min(i16::MAX as u64);
            sockopt::set_tcp_keepintvl(&descriptor, Duration::from_secs(interval))?;
            sockopt::set_tcp_keepcnt(&descriptor, 127)?;
        }
        let readiness = poller.register(&descriptor, true)?;
        if is_tcp && !sockopt::socket_acceptconn(&descriptor)? {
            poller.watch_for_cut(&descriptor);
        }
        fork::close_in_children(descriptor.as_raw_fd(), true);
        Ok(Self { readiness, descriptor, poller: poller.clone() })
    }

    /// Starts to connect. If that fails, so does the first read.
    pub fn connect(address: SocketAddr, poller: &Arc<Poller>) -> io::Result<Self> {
        let descriptor = tcp_socket(address)?;
        match rustix::net::connect(&descriptor, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Self::new(descriptor, poller),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(rustix::net::getsockname(self)?.try_into()?)
    }

    pub fn has_hung_up(&self) -> bool {
        self.readiness.hung_up.load(Relaxed)
    }

    /// See [`Link::write`](super::Link::write).
    pub fn write(&self, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(PARTS)];
        let send = || {
            rustix::net::sendmsg(
                self,
                bytes,
                &mut SendAncillaryBuffer::default(),
                SendFlags::NOSIGNAL,
            )
        };
        Ok(self.attempt(&self.readiness.writable, send)?.unwrap_or(0))
    }

    /// See [`Link::read`](super::Link::read).
    pub fn read(&self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let parts = bytes.len().min(PARTS);
        let bytes = &mut bytes[..parts];
        match self.attempt(&self.readiness.readable, || rustix::io::readv(self, bytes))? {
            None => Ok(0),
            Some(0) => {
                Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"))
            }
            Some(count) => Ok(count),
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
            let count = if bytes.is_empty() {
                0
            } else {
                self.read(&mut [IoSliceMut::new(&mut bytes[filled..])])?
            };
            filled += count;
            Ok(Step::new(filled == bytes.len(), count > 0))
        })
        .await
    }

    /// Makes `call` if `ready` is set, and clears that if the call would block.
    fn attempt<T>(
        &self,
        ready: &AtomicBool,
        call: impl FnMut() -> rustix::io::Result<T>,
    ) -> io::Result<Option<T>> {
        if self.readiness.is_cut.load(Relaxed) {
            let why = "the network between them has been down for RINGFUSE_PEER_TIMEOUT";
            return Err(io::Error::new(io::ErrorKind::TimedOut, why));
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

    pub fn tcp(address: SocketAddr, poller: &Arc<Poller>) -> io::Result<Self> {
        let descriptor = bind_tcp(address)?;
        // The kernel lowers this to its own limit. Thousands of ranks may connect at once.
        rustix::net::listen(&descriptor, i32::MAX)?;
        Self::new(descriptor, poller)
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_address()
    }

    /// The next connection, if one is waiting.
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
        // Refuses connections from now on, even if a child that is being spawned holds a copy.
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

/// The unspecified IPv6 address takes IPv4 connections too.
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
