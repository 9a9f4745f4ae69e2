//! Reduce.

use proto::{Kind, ReduceOptions};

use super::call::Call;
use super::submit::{write, write_all};
use super::{Communicator, Pending};
use crate::buffer::BufferMut;
use crate::error::Result;

/// # Reduce
///
/// The reduction is that of an [`allreduce`](Self::allreduce), except that it cannot be Adasum, and a
/// rank that has [joined](Self::join) counts in the same way. It is an error if the root has joined.
impl Communicator {
    /// Replaces the `buffer` of the rank `root` with the element-wise reduction of all ranks' buffers.
    /// The buffers of the other ranks stay unchanged.
    ///
    /// ```
    /// use ringfuse::ReduceOp;
    ///
    /// let counts = ringfuse::launch(3, |comm| {
    ///     let mut count = 10_u64;
    ///     comm.reduce("count", &mut count, ReduceOp::Sum, 0)?;
    ///     Ok::<_, ringfuse::Error>(count)
    /// })?;
    /// assert_eq!(counts, [30, 10, 10]);
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "MPI_Reduce")]
    pub fn reduce<B: BufferMut + ?Sized>(
        &self,
        name: &str,
        buffer: &mut B,
        op: impl Into<ReduceOptions>,
        root: usize,
    ) -> Result<()> {
        self.run(call(name, op, root), [buffer.locate_mut()]).map(drop)
    }

    /// Starts a [`reduce`](Self::reduce). The handle gives the buffer back.
    pub fn reduce_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        op: impl Into<ReduceOptions>,
        root: usize,
    ) -> Pending<B> {
        self.start(call(name, op, root), buffer, write, |_, buffer| buffer)
    }

    /// A [`reduce`](Self::reduce) of several tensors, which are negotiated once and complete together.
    pub fn grouped_reduce<B: BufferMut>(
        &self,
        name: &str,
        buffers: &mut [B],
        op: impl Into<ReduceOptions>,
        root: usize,
    ) -> Result<()> {
        self.run(call(name, op, root), buffers.iter_mut().map(B::locate_mut)).map(drop)
    }

    /// Starts a [`grouped_reduce`](Self::grouped_reduce).
    pub fn grouped_reduce_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffers: Vec<B>,
        op: impl Into<ReduceOptions>,
        root: usize,
    ) -> Pending<Vec<B>> {
        self.start(call(name, op, root), buffers, write_all, |_, buffers| buffers)
    }
}

fn call(name: &str, op: impl Into<ReduceOptions>, root: usize) -> Call<'_> {
    Call::new(name, Kind::Reduce { options: op.into(), root })
}
