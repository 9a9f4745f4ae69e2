//! A link leads to one peer, over any transport.

use std::io::{self, IoSlice, IoSliceMut};

use link::{Connection, Session, Stream};

use super::{ExternalLink, ShmLink, Socket, TcpLink};

/// A reliable, ordered stream of bytes in each direction.
#[allow(clippy::large_enum_variant, reason = "a box would cost every poll a dereference")]
pub(crate) enum Link {
    Shm(ShmLink),
    /// A bare socket, which stays within this host.
    Socket(Socket),
    Tcp(TcpLink),
    /// One encrypted connection that is not made again, for a user that can afford to lose messages.
    Single(Box<Stream<Socket>>),
    External(Box<dyn ExternalLink>),
}

impl Link {
    pub fn single(socket: Socket, session: Session) -> Self {
        let mut stream = Box::<Stream<_>>::default();
        stream.add(Connection::new(socket, session, true));
        Self::Single(stream)
    }

    /// Writes as many bytes as fit, and returns their number, which is 0 while the link is full.
    ///
    /// Over shared memory, a peer with no pending operation is woken only if `urgent` is true.
    pub fn write(&mut self, bytes: &[IoSlice<'_>], urgent: bool) -> io::Result<usize> {
        match self {
            Self::Shm(link) => Ok(link.write(bytes, urgent)),
            Self::Socket(socket) => socket.write(bytes),
            Self::Tcp(link) => link.write(bytes),
            Self::Single(stream) => Ok(stream.write(bytes)),
            Self::External(link) => link.write(bytes),
        }
    }

    /// Reads the bytes that have arrived, and returns their number, which is 0 while there are
    /// none. It may overwrite the rest of `bytes` too. The end of the stream is an error, and so is a
    /// link that has been down for too long, which gives `TimedOut`.
    pub fn read(&mut self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match self {
            Self::Shm(link) => link.read(bytes),
            Self::Socket(socket) => socket.read(bytes),
            Self::Tcp(link) => link.read(bytes),
            Self::Single(stream) => match stream.read(bytes) {
                0 => stream.take_loss().map_or(Ok(0), Err),
                count => Ok(count),
            },
            Self::External(link) => link.read(bytes),
        }
    }

    /// See [`TcpLink::is_interrupted`].
    pub fn is_interrupted(&self) -> bool {
        matches!(self, Self::Tcp(link) if link.is_interrupted())
    }

    /// Returns whether all that was written will arrive without further help from this process. It is for
    /// a user that has nothing more to write.
    pub fn settle(&mut self) -> bool {
        match self {
            Self::Shm(_) | Self::Socket(_) => true,
            Self::Tcp(link) => link.settle(),
            Self::Single(stream) => stream.is_flushed(),
            Self::External(link) => link.is_flushed(),
        }
    }
}
