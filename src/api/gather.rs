//! Gather.

use proto::Kind;

use super::call::Call;
use super::submit::{read, read_into};
use super::{Communicator, Pending};
use crate::buffer::{Buffer, BufferMut, Gathered, RawTensors};
use crate::error::Result;

/// # Gather
///
/// A rank that has [joined](Self::join) contributes no rows. It is an error if the root has joined.
impl Communicator {
    /// Concatenates all ranks' buffers on dimension 0, in rank order, and returns the result on the rank
    /// `root`. The other ranks get `None`. Ranks may differ in their number of rows.
    ///
    /// ```
    /// ringfuse::launch(3, |comm| {
    ///     if let Some(ids) = comm.gather("ids", &vec![comm.rank(); comm.rank()], 0)? {
    ///         assert_eq!(ids.as_slice(), [1, 2, 2]);
    ///         assert_eq!(ids.counts(), [0, 1, 2]);
    ///     }
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "MPI_Gatherv")]
    pub fn gather<B: Buffer + ?Sized>(
        &self,
        name: &str,
        buffer: &B,
        root: usize,
    ) -> Result<Option<Gathered<B::Owned>>> {
        let output = self.run(call(name, root), [buffer.locate()])?.pop();
        Ok(output.map(|output| Gathered::of_result((output, buffer))))
    }

    /// Starts a [`gather`](Self::gather).
    pub fn gather_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        root: usize,
    ) -> Pending<Option<Gathered<B::Owned>>, B> {
        self.start_owning(call(name, root), buffer, read, |mut all, input| {
            all.pop().map(|output| Gathered::of_result((output, &*input)))
        })
    }

    /// A [`gather`](Self::gather) that writes the rows to the start of the root's `output`. On the root,
    /// it returns how many rows came from each rank. The other ranks' outputs are not used, and may be
    /// empty.
    ///
    /// `output` may be longer than the result, and the rest of it is then left unchanged. If it is too
    /// short, the operation fails on all ranks.
    pub fn gather_into<I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized>(
        &self,
        name: &str,
        input: &I,
        output: &mut O,
        root: usize,
    ) -> Result<Option<Vec<usize>>> {
        let mut tensor = input.locate();
        if self.rank() == root {
            tensor = tensor.with_output(output.locate_mut());
        }
        Ok(self.run(call(name, root), [tensor])?.pop().map(|output| output.counts))
    }

    /// Starts a [`gather_into`](Self::gather_into). The handle gives back `(input, output)`, and then on
    /// the root the number of rows from each rank.
    #[expect(clippy::type_complexity)]
    pub fn gather_into_async<
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    >(
        &self,
        name: &str,
        input: I,
        output: O,
        root: usize,
    ) -> Pending<((I, O), Option<Vec<usize>>), (I, O)> {
        let locate = if self.rank() == root { read_into } else { read_input };
        self.start(call(name, root), (input, output), locate, |mut all, buffers| {
            (buffers, all.pop().map(|output| output.counts))
        })
    }
}

fn call(name: &str, root: usize) -> Call<'_> {
    Call::new(name, Kind::Gather { root })
}

fn read_input<I: Buffer, O>((input, _): &mut (I, O)) -> RawTensors<'_> {
    read(input)
}
