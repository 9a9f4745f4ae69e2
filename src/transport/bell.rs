//! A [`Doorbell`] in shared memory, with the means to wake its engine: an empty datagram.
//!
//! Unlike a futex, a socket can be waited for together with the TCP links. Unlike an eventfd, it is
//! reached by name, so a member needs no descriptor for each of its neighbours.

use std::io;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Segment;
use super::doorbell::Doorbell;
use crate::linux::{Poller, Readiness};

/// A member's datagram socket: it receives its own wake-ups, and sends those of others.
pub(crate) struct Chime {
    socket: UnixDatagram,
    readiness: Arc<Readiness>,
}

impl Chime {
    pub fn bind(address: &SocketAddr, poller: &Poller) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(address)?;
        socket.set_nonblocking(true)?;
        Ok(Self { readiness: poller.register(&socket, false)?, socket })
    }

    /// Discards the wake-ups that have come, to make room for more.
    pub fn drain(&self) {
        if self.readiness.readable.swap(false, Relaxed) {
            while self.socket.recv(&mut [0]).is_ok() {}
        }
    }
}

/// The way to wake one member of this host.
#[derive(Clone)]
pub(crate) struct Bell {
    segment: Arc<Segment>,
    index: usize,
    address: SocketAddr,
    chime: Arc<Chime>,
}

impl Bell {
    /// For the member that has `index` in `segment` and its chime at `address`. `chime` is our own.
    pub fn new(
        segment: Arc<Segment>,
        index: usize,
        address: SocketAddr,
        chime: Arc<Chime>,
    ) -> Self {
        Self { segment, index, address, chime }
    }

    pub fn doorbell(&self) -> Doorbell<'_> {
        Doorbell(&self.segment.status(self.index).doorbell)
    }

    /// Tells the neighbours on which processor this member's caller runs.
    pub fn show_processor(&self, cpu: usize) {
        let shown = &self.segment.status(self.index).processor;
        // They read this cache line all the time, so it is written only for a change.
        if shown.load(Relaxed) != cpu as u32 + 1 {
            shown.store(cpu as u32 + 1, Relaxed);
        }
    }

    pub fn has_neighbour_on(&self, cpu: usize) -> bool {
        let mut neighbours = (0..self.segment.members()).filter(|&index| index != self.index);
        neighbours.any(|index| self.segment.status(index).processor.load(Relaxed) == cpu as u32 + 1)
    }

    /// Wakes the member if it sleeps, after news for it has been published.
    pub fn ring(&self, urgent: bool) {
        if self.doorbell().ring(urgent) {
            self.wake();
        }
    }

    pub fn wake(&self) {
        // This fails if wake-ups are already queued, or if the member has gone, which its control
        // link reports.
        let _ = self.chime.socket.send_to_addr(&[], &self.address);
    }
}
