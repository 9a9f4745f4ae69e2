//! Moves bytes between members, and knows nothing of tensors. No call here blocks.

mod bell;
mod doorbell;
mod handshake;
mod mesh;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;
pub(crate) mod proof;
mod queue;
mod segment;
mod shm;
mod socket;
mod step;

use std::io::{self, IoSlice, IoSliceMut};
/// The loom test builds `queue` and `doorbell` on its own atomics instead.
use std::sync::atomic;

pub(crate) use self::mpi::{Courier, MpiWorld};
pub(crate) use bell::{Bell, Chime};
pub(crate) use doorbell::Rest;
pub(crate) use handshake::{Acceptor, dial};
pub(crate) use mesh::{Carrier, Mesh, TcpPeers};
pub(crate) use proof::{Credential, Identity, Purpose};
pub(crate) use segment::Segment;
pub(crate) use shm::ShmLink;
pub(crate) use socket::{Listener, Socket, bind_tcp};
pub(crate) use step::{Progress, Step, drive};

/// A reliable, ordered stream of bytes in each direction.
#[allow(clippy::large_enum_variant, reason = "a box would cost every poll a dereference")]
pub(crate) enum Link {
    Shm(ShmLink),
    Socket(Socket),
    Mpi(mpi::MpiLink),
}

impl Link {
    /// Returns how many bytes were taken, which is 0 while the link is full. `urgent` bytes also
    /// wake a peer that has nothing pending.
    pub fn write(&mut self, bytes: &[IoSlice<'_>], urgent: bool) -> io::Result<usize> {
        match self {
            Self::Shm(link) => Ok(link.write(bytes, urgent)),
            Self::Socket(socket) => socket.write(bytes),
            Self::Mpi(link) => link.write(bytes),
        }
    }

    /// Returns how many bytes came, which is 0 while there are none. The end of the stream is an
    /// error.
    pub fn read(&mut self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match self {
            Self::Shm(link) => link.read(bytes),
            Self::Socket(socket) => socket.read(bytes),
            Self::Mpi(link) => link.read(bytes),
        }
    }
}
