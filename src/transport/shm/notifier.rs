//! Wakes the engine of a member on this host.
//!
//! Before an engine sleeps, it sets its [`SleepFlag`] in shared memory. A peer that has written a
//! message and finds the flag set sends the engine an empty datagram.
//!
//! A futex would not do, because the engine must wait for its TCP links at the same time. An
//! eventfd would need a descriptor for each neighbour, whereas a socket is reached by its name.

use std::io;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sync::SleepFlag;

use super::Segment;
use crate::sys::{Poller, Readiness};

/// A member's datagram socket. It receives the member's wake-ups, and sends wake-ups to others.
pub(crate) struct WakeSocket {
    socket: UnixDatagram,
    readiness: Arc<Readiness>,
}

impl WakeSocket {
    pub fn bind(address: &SocketAddr, poller: &Poller) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(address)?;
        socket.set_nonblocking(true)?;
        Ok(Self { readiness: poller.register(&socket, false)?, socket })
    }

    /// Discards the wake-ups that have arrived, to make room for more.
    pub fn drain(&self) {
        if self.readiness.readable.swap(false, Relaxed) {
            while self.socket.recv(&mut [0]).is_ok() {}
        }
    }
}

/// Wakes one member of this host, which may be this member itself.
#[derive(Clone)]
pub(crate) struct Notifier {
    pub segment: Arc<Segment>,
    /// The index in `segment` of the member to wake.
    pub index: usize,
    /// The address of that member's [`WakeSocket`].
    pub address: SocketAddr,
    /// Our own socket, from which the datagram is sent.
    pub sender: Arc<WakeSocket>,
}

impl Notifier {
    pub fn sleep_flag(&self) -> SleepFlag<'_> {
        SleepFlag(&self.segment.status(self.index).sleep_flag)
    }

    /// Publishes the processor on which this member's calling thread runs.
    pub fn publish_processor(&self, cpu: usize) {
        let shown = &self.segment.status(self.index).processor;
        // The neighbours read this cache line all the time, so it is written only when it changes.
        if shown.load(Relaxed) != cpu as u32 + 1 {
            shown.store(cpu as u32 + 1, Relaxed);
        }
    }

    /// Whether another member of this host has published `cpu` as its processor.
    pub fn is_used_by_neighbour(&self, cpu: usize) -> bool {
        let mut neighbours = (0..self.segment.members()).filter(|&index| index != self.index);
        neighbours.any(|index| self.segment.status(index).processor.load(Relaxed) == cpu as u32 + 1)
    }

    /// Wakes the member if it sleeps. Call this after the message for the member has been written.
    /// A member with no pending operation is woken only if `urgent` is true.
    pub fn notify(&self, urgent: bool) {
        if self.sleep_flag().must_wake(urgent) {
            self.wake();
        }
    }

    /// Sends a wake-up whatever the sleep flag says.
    pub fn wake(&self) {
        // A failure is harmless. Either wake-ups are already queued, or the member has gone, which
        // its control link reports.
        let _ = self.sender.socket.send_to_addr(&[], &self.address);
    }
}
