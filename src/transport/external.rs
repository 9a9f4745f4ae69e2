//! The interface of a transport that another library provides. The `mpi` feature implements it.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;

use proto::Rank;

pub(crate) trait ExternalTransport: Send + Sync {
    /// Returns the link between `me`, a rank of this process, and `peer`.
    fn link(self: Arc<Self>, me: Rank, peer: Rank) -> Box<dyn ExternalLink>;
}

/// `write` and `read` behave like those of [`Link`](super::Link).
pub(crate) trait ExternalLink: Send {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// `parts` must not have room for more bytes than the peer is certain to send.
    fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> io::Result<usize>;

    /// Whether every byte that was written has left this process.
    fn is_flushed(&mut self) -> bool;
}
