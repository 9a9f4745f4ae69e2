//! A link is a connection to one peer, over any transport.

use std::io::{self, IoSlice, IoSliceMut};

use super::{ExternalLink, ShmLink, Socket};

/// A reliable, ordered stream of bytes in each direction.
#[allow(clippy::large_enum_variant, reason = "a box would cost every poll a dereference")]
pub(crate) enum Link {
    Shm(ShmLink),
    Socket(Socket),
    External(Box<dyn ExternalLink>),
}

impl Link {
    /// Writes as many bytes as fit, and returns their number, which is 0 while the link is full.
    ///
    /// Over shared memory, a peer with no pending operation is woken only if `urgent` is true.
    pub fn write(&mut self, bytes: &[IoSlice<'_>], urgent: bool) -> io::Result<usize> {
        match self {
            Self::Shm(link) => Ok(link.write(bytes, urgent)),
            Self::Socket(socket) => socket.write(bytes),
            Self::External(link) => link.write(bytes),
        }
    }

    /// Reads the bytes that have arrived, and returns their number, which is 0 while there are
    /// none. The end of the stream is an error.
    pub fn read(&mut self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match self {
            Self::Shm(link) => link.read(bytes),
            Self::Socket(socket) => socket.read(bytes),
            Self::External(link) => link.read(bytes),
        }
    }
}
