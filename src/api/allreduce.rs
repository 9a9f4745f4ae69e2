//! Allreduce.

use proto::{Kind, ReduceOptions};

use super::call::Call;
use super::submit::{read_into, write, write_all};
use super::{Communicator, Pending};
use crate::buffer::{Buffer, BufferMut};
use crate::error::Result;

/// # Allreduce
///
/// `op` is a [`ReduceOp`](crate::ReduceOp) or a [`ReduceOptions`]. A rank that has
/// [joined](Self::join) counts as zeros in a sum or an average, and is left out of the other reductions.
///
/// In host memory, all ranks get results with the same bits. The bits are also the same in every run
/// that has the same ranks on the same hosts, whatever the timing and the fusion threshold.
impl Communicator {
    /// Replaces `buffer` with the element-wise reduction of all ranks' buffers.
    ///
    /// ```
    /// use ringfuse::ReduceOp;
    ///
    /// ringfuse::launch(4, |comm| {
    ///     let mut loss = comm.rank() as f32;
    ///     comm.allreduce("loss", &mut loss, ReduceOp::Average)?;
    ///     assert_eq!(loss, 1.5);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "all_reduce", alias = "MPI_Allreduce")]
    pub fn allreduce<B: BufferMut + ?Sized>(
        &self,
        name: &str,
        buffer: &mut B,
        op: impl Into<ReduceOptions>,
    ) -> Result<()> {
        self.run(call(name, op), [buffer.locate_mut()]).map(drop)
    }

    /// Starts an [`allreduce`](Self::allreduce). The handle gives the buffer back with the result in it.
    pub fn allreduce_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        op: impl Into<ReduceOptions>,
    ) -> Pending<B> {
        self.start(call(name, op), buffer, write, |_, buffer| buffer)
    }

    /// An [`allreduce`](Self::allreduce) that leaves `input` unchanged and writes the result to `output`,
    /// which must have as many elements. Other ranks may use the form that works in place.
    ///
    /// ```
    /// use ringfuse::ReduceOp;
    ///
    /// ringfuse::launch(2, |comm| {
    ///     let (counts, mut totals) = ([1_usize, 5], [0; 2]);
    ///     comm.allreduce_into("counts", &counts, &mut totals, ReduceOp::Sum)?;
    ///     assert_eq!(totals, [2, 10]);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn allreduce_into<I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized>(
        &self,
        name: &str,
        input: &I,
        output: &mut O,
        op: impl Into<ReduceOptions>,
    ) -> Result<()> {
        self.run(call(name, op), [input.locate().with_output(output.locate_mut())]).map(drop)
    }

    /// Starts an [`allreduce_into`](Self::allreduce_into). The handle gives back `(input, output)`.
    pub fn allreduce_into_async<
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    >(
        &self,
        name: &str,
        input: I,
        output: O,
        op: impl Into<ReduceOptions>,
    ) -> Pending<(I, O)> {
        self.start(call(name, op), (input, output), read_into, |_, buffers| buffers)
    }

    /// An [`allreduce`](Self::allreduce) of up to 65,536 tensors, which are negotiated once and
    /// complete together.
    ///
    /// ```
    /// use ringfuse::ReduceOp;
    ///
    /// ringfuse::launch(2, |comm| {
    ///     let mut layer = [vec![1_i32; 6], vec![2; 3]];
    ///     comm.grouped_allreduce("layer", &mut layer, ReduceOp::Sum)?;
    ///     assert_eq!(layer, [vec![2; 6], vec![4; 3]]);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "all_reduce_coalesced")]
    pub fn grouped_allreduce<B: BufferMut>(
        &self,
        name: &str,
        buffers: &mut [B],
        op: impl Into<ReduceOptions>,
    ) -> Result<()> {
        self.run(call(name, op), buffers.iter_mut().map(B::locate_mut)).map(drop)
    }

    /// Starts a [`grouped_allreduce`](Self::grouped_allreduce).
    pub fn grouped_allreduce_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffers: Vec<B>,
        op: impl Into<ReduceOptions>,
    ) -> Pending<Vec<B>> {
        self.start(call(name, op), buffers, write_all, |_, buffers| buffers)
    }
}

fn call(name: &str, op: impl Into<ReduceOptions>) -> Call<'_> {
    Call::new(name, Kind::Allreduce(op.into()))
}
