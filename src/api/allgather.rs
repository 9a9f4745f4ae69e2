//! Allgather.

use proto::Kind;

use super::call::Call;
use super::submit::{read, read_all, read_into};
use super::{Communicator, Pending};
use crate::buffer::{Buffer, BufferMut, Gathered};
use crate::error::Result;

/// # Allgather
impl Communicator {
    /// Concatenates all ranks' buffers on dimension 0, in rank order. Ranks may differ in their
    /// number of rows. A rank that has joined contributes no rows.
    ///
    /// ```
    /// ringfuse::launch(3, |comm| {
    ///     let ids = comm.allgather("ids", &vec![comm.rank(); comm.rank()])?;
    ///     assert_eq!(ids.as_slice(), [1, 2, 2]);
    ///     assert_eq!(ids.counts(), [0, 1, 2]);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "all_gather", alias = "MPI_Allgatherv")]
    pub fn allgather<B: Buffer + ?Sized>(
        &self,
        name: &str,
        buffer: &B,
    ) -> Result<Gathered<B::Owned>> {
        Ok(Gathered::of_result((self.run(call(name), [buffer.locate()])?.remove(0), buffer)))
    }

    /// Starts an [`allgather`](Self::allgather).
    pub fn allgather_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
    ) -> Pending<Gathered<B::Owned>, B> {
        self.start_owning(call(name), buffer, read, |mut all, it| {
            Gathered::of_result((all.remove(0), &*it))
        })
    }

    /// An [`allgather`](Self::allgather) that writes the rows to the start of `output`. It returns how
    /// many rows came from each rank.
    ///
    /// `output` may be longer than the result, and the rest of it is then left unchanged. If the output
    /// of any rank is too short, the operation fails on all ranks.
    ///
    /// ```
    /// ringfuse::launch(2, |comm| {
    ///     let mut ids = [0; 4];
    ///     let counts = comm.allgather_into("ids", &vec![7; comm.rank() + 1], &mut ids)?;
    ///     assert_eq!((ids, counts), ([7, 7, 7, 0], vec![1, 2]));
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "all_gather_into_tensor")]
    pub fn allgather_into<I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized>(
        &self,
        name: &str,
        input: &I,
        output: &mut O,
    ) -> Result<Vec<usize>> {
        Ok(self
            .run(call(name), [input.locate().with_output(output.locate_mut())])?
            .remove(0)
            .counts)
    }

    /// Starts an [`allgather_into`](Self::allgather_into). The handle gives back `(input, output)`, and
    /// then the number of rows from each rank.
    #[expect(clippy::type_complexity)]
    pub fn allgather_into_async<
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    >(
        &self,
        name: &str,
        input: I,
        output: O,
    ) -> Pending<((I, O), Vec<usize>), (I, O)> {
        self.start(call(name), (input, output), read_into, |mut all, it| (it, all.remove(0).counts))
    }

    /// An [`allgather`](Self::allgather) of several tensors, which are negotiated once and complete
    /// together.
    pub fn grouped_allgather<B: Buffer>(
        &self,
        name: &str,
        buffers: &[B],
    ) -> Result<Vec<Gathered<B::Owned>>> {
        let outputs = self.run(call(name), buffers.iter().map(B::locate))?;
        Ok(outputs.into_iter().zip(buffers).map(Gathered::of_result).collect())
    }

    /// Starts a [`grouped_allgather`](Self::grouped_allgather).
    pub fn grouped_allgather_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffers: Vec<B>,
    ) -> Pending<Vec<Gathered<B::Owned>>, Vec<B>> {
        self.start_owning(call(name), buffers, read_all, |outputs, inputs| {
            outputs.into_iter().zip(&*inputs).map(Gathered::of_result).collect()
        })
    }
}

fn call(name: &str) -> Call<'_> {
    Call::new(name, Kind::Allgather)
}
