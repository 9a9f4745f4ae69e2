//! Broadcast.

use proto::Kind;

use super::call::Call;
use super::submit::{write, write_all};
use super::{Communicator, Pending};
use crate::buffer::BufferMut;
use crate::error::Result;

/// # Broadcast
impl Communicator {
    /// Replaces `buffer` with the buffer of the rank `root`. It is an error if the root has joined.
    ///
    /// ```
    /// ringfuse::launch(3, |comm| {
    ///     let mut weights = vec![comm.rank() as f32; 4];
    ///     comm.broadcast("weights", &mut weights, 2)?;
    ///     assert_eq!(weights, [2.0; 4]);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "bcast", alias = "MPI_Bcast")]
    pub fn broadcast<B: BufferMut + ?Sized>(
        &self,
        name: &str,
        buffer: &mut B,
        root: usize,
    ) -> Result<()> {
        self.run(Call::new(name, Kind::Broadcast { root }), [buffer.locate_mut()]).map(drop)
    }

    /// Starts a [`broadcast`](Self::broadcast). The handle gives the buffer back with the root's values.
    pub fn broadcast_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        root: usize,
    ) -> Pending<B> {
        self.start(Call::new(name, Kind::Broadcast { root }), buffer, write, |_, buffer| buffer)
    }

    /// A [`broadcast`](Self::broadcast) of several tensors, which are negotiated once and complete
    /// together.
    pub fn grouped_broadcast<B: BufferMut>(
        &self,
        name: &str,
        buffers: &mut [B],
        root: usize,
    ) -> Result<()> {
        let tensors = buffers.iter_mut().map(B::locate_mut);
        self.run(Call::new(name, Kind::Broadcast { root }), tensors).map(drop)
    }

    /// Starts a [`grouped_broadcast`](Self::grouped_broadcast).
    pub fn grouped_broadcast_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffers: Vec<B>,
        root: usize,
    ) -> Pending<Vec<B>> {
        self.start(Call::new(name, Kind::Broadcast { root }), buffers, write_all, |_, all| all)
    }
}
