//! Reducescatter.

use proto::{Kind, ReduceOptions};

use super::call::Call;
use super::submit::{read, read_all, read_into};
use super::{Communicator, Pending};
use crate::buffer::{Buffer, BufferMut, Shaped};
use crate::error::Result;

/// # Reducescatter
///
/// The reduction is that of an [`allreduce`](Self::allreduce), but each rank gets only its share of
/// the rows. Of `d` rows over `n` ranks, the first `d % n` ranks get one row more than the others. For
/// example, 3 rows over 2 ranks give shares of 2 and 1. The share of a rank that has joined is dropped.
impl Communicator {
    /// Reduces all ranks' buffers, and returns this rank's share of the result.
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
    #[doc(alias = "reduce_scatter", alias = "MPI_Reduce_scatter")]
    pub fn reducescatter<B: Buffer + ?Sized>(
        &self,
        name: &str,
        buffer: &B,
        op: impl Into<ReduceOptions>,
    ) -> Result<Shaped<B::Owned>> {
        Ok(Shaped::of_result((self.run(call(name, op), [buffer.locate()])?.remove(0), buffer)))
    }

    /// Starts a [`reducescatter`](Self::reducescatter).
    pub fn reducescatter_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        op: impl Into<ReduceOptions>,
    ) -> Pending<Shaped<B::Owned>, B> {
        self.start_owning(call(name, op), buffer, read, |mut all, input| {
            Shaped::of_result((all.remove(0), &*input))
        })
    }

    /// A [`reducescatter`](Self::reducescatter) that writes this rank's share to `output`, which must
    /// have exactly as many elements as the share.
    #[doc(alias = "reduce_scatter_tensor")]
    pub fn reducescatter_into<I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized>(
        &self,
        name: &str,
        input: &I,
        output: &mut O,
        op: impl Into<ReduceOptions>,
    ) -> Result<()> {
        self.run(call(name, op), [input.locate().with_output(output.locate_mut())]).map(drop)
    }

    /// Starts a [`reducescatter_into`](Self::reducescatter_into). The handle gives back `(input, output)`.
    pub fn reducescatter_into_async<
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

    /// A [`reducescatter`](Self::reducescatter) of several tensors, which are negotiated once and
    /// complete together.
    pub fn grouped_reducescatter<B: Buffer>(
        &self,
        name: &str,
        buffers: &[B],
        op: impl Into<ReduceOptions>,
    ) -> Result<Vec<Shaped<B::Owned>>> {
        let outputs = self.run(call(name, op), buffers.iter().map(B::locate))?;
        Ok(outputs.into_iter().zip(buffers).map(Shaped::of_result).collect())
    }

    /// Starts a [`grouped_reducescatter`](Self::grouped_reducescatter).
    pub fn grouped_reducescatter_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffers: Vec<B>,
        op: impl Into<ReduceOptions>,
    ) -> Pending<Vec<Shaped<B::Owned>>, Vec<B>> {
        self.start_owning(call(name, op), buffers, read_all, |outputs, inputs| {
            outputs.into_iter().zip(&*inputs).map(Shaped::of_result).collect()
        })
    }
}

fn call(name: &str, op: impl Into<ReduceOptions>) -> Call<'_> {
    Call::new(name, Kind::Reducescatter(op.into()))
}
