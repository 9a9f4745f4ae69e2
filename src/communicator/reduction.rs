//! Allreduce and reducescatter.

use super::Communicator;
use super::call::Call;
use super::loan::Loan;
use crate::backend::Output;
use crate::buffer::{Buffer, BufferMut, Shaped};
use crate::error::Result;
use crate::op::ReduceOptions;
use crate::pending::Pending;
use crate::protocol::Kind;

/// # Reductions
///
/// `op` is a [`ReduceOp`](crate::ReduceOp) or a [`ReduceOptions`]. A rank that has joined counts as
/// zeros in a sum or an average, and is left out of the other reductions.
///
/// On the host, results have the same bits on all ranks. They also have the same bits in every run with the same
/// ranks on the same hosts, whatever the timing and the fusion threshold.
impl Communicator {
    /// Replaces `buffer` with the element-wise reduction of all ranks' buffers.
    ///
    /// ```
    /// use ringfuse::ReduceOp;
    ///
    /// ringfuse::launch(4, |comm| {
    ///     let mut loss = [comm.rank() as f32];
    ///     comm.allreduce("loss", &mut loss, ReduceOp::Average)?;
    ///     assert_eq!(loss, [1.5]);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn allreduce<B: BufferMut + ?Sized>(
        &self,
        name: &str,
        buffer: &mut B,
        op: impl Into<ReduceOptions>,
    ) -> Result<()> {
        self.run(Call::new(name, Kind::Allreduce(op.into())), Loan::write([buffer])).map(drop)
    }

    /// Starts an [`allreduce`](Self::allreduce), which ends in the same buffer, reduced.
    pub fn allreduce_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        op: impl Into<ReduceOptions>,
    ) -> Pending<B> {
        self.start(
            Call::new(name, Kind::Allreduce(op.into())),
            buffer,
            |buffer| Loan::write([buffer]),
            |_, buffer| buffer,
        )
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
    pub fn grouped_allreduce<B: BufferMut>(
        &self,
        name: &str,
        buffers: &mut [B],
        op: impl Into<ReduceOptions>,
    ) -> Result<()> {
        self.run(Call::new(name, Kind::Allreduce(op.into())), Loan::write(buffers)).map(drop)
    }

    /// Starts a [`grouped_allreduce`](Self::grouped_allreduce).
    pub fn grouped_allreduce_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffers: Vec<B>,
        op: impl Into<ReduceOptions>,
    ) -> Pending<Vec<B>> {
        self.start(
            Call::new(name, Kind::Allreduce(op.into())),
            buffers,
            |buffers| Loan::write(buffers),
            |_, buffers| buffers,
        )
    }

    /// Reduces all ranks' buffers, and gives each rank its share of the rows. Of `d` rows over `n`
    /// ranks, the first `d % n` ranks get one more than the rest. A joined rank's share is dropped.
    ///
    /// ```
    /// use ringfuse::ReduceOp;
    ///
    /// let shares = ringfuse::launch(2, |comm| {
    ///     comm.reducescatter("x", &[1, 2, 3], ReduceOp::Sum).map(|share| share.into_inner())
    /// })?;
    /// assert_eq!(shares, [vec![2, 4], vec![6]]);
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn reducescatter<B: Buffer + ?Sized>(
        &self,
        name: &str,
        buffer: &B,
        op: impl Into<ReduceOptions>,
    ) -> Result<Shaped<B::Owned>> {
        let mut outputs =
            self.run(Call::new(name, Kind::Reducescatter(op.into())), Loan::read([buffer]))?;
        Ok(share((outputs.remove(0), buffer)))
    }

    /// Starts a [`reducescatter`](Self::reducescatter).
    pub fn reducescatter_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        op: impl Into<ReduceOptions>,
    ) -> Pending<Shaped<B::Owned>, B> {
        let call = Call::new(name, Kind::Reducescatter(op.into()));
        self.start(
            call,
            buffer,
            |buffer| Loan::read([&*buffer]),
            |mut outputs, buffer| share((outputs.remove(0), &buffer)),
        )
    }

    /// A [`reducescatter`](Self::reducescatter) of several tensors, which are negotiated once and
    /// complete together.
    pub fn grouped_reducescatter<B: Buffer>(
        &self,
        name: &str,
        buffers: &[B],
        op: impl Into<ReduceOptions>,
    ) -> Result<Vec<Shaped<B::Owned>>> {
        let outputs =
            self.run(Call::new(name, Kind::Reducescatter(op.into())), Loan::read(buffers))?;
        Ok(outputs.into_iter().zip(buffers).map(share).collect())
    }

    /// Starts a [`grouped_reducescatter`](Self::grouped_reducescatter).
    pub fn grouped_reducescatter_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffers: Vec<B>,
        op: impl Into<ReduceOptions>,
    ) -> Pending<Vec<Shaped<B::Owned>>, Vec<B>> {
        let call = Call::new(name, Kind::Reducescatter(op.into()));
        self.start(
            call,
            buffers,
            |buffers| Loan::read(&*buffers),
            |outputs, buffers| outputs.into_iter().zip(&buffers).map(share).collect(),
        )
    }
}

fn share<B: Buffer + ?Sized>((output, input): (Output, &B)) -> Shaped<B::Owned> {
    Shaped::new(input.adopt(output.storage), output.shape)
}
