//! Alltoall.

use proto::Kind;

use super::call::Call;
use super::submit::{read, read_into};
use super::{Communicator, Pending};
use crate::buffer::{Buffer, BufferMut, Gathered};
use crate::error::Result;

/// # Alltoall
impl Communicator {
    /// Sends the first `splits[0]` rows to rank 0, the next `splits[1]` rows to rank 1, and so on.
    /// Returns the rows that this rank has received, in rank order. Without `splits`, the rows must
    /// divide evenly among the ranks.
    ///
    /// A rank that has joined sends nothing, and the other ranks must give it a split of 0.
    ///
    /// ```
    /// let received = ringfuse::launch(2, |comm| match comm.rank() {
    ///     0 => comm.alltoall("tokens", &[1, 2, 3], Some(&[1, 2])),
    ///     _ => comm.alltoall("tokens", &[4, 5], None),
    /// })?;
    /// assert_eq!(received[0].as_slice(), [1, 4]);
    /// assert_eq!(received[1].as_slice(), [2, 3, 5]);
    /// assert_eq!(received[1].counts(), [2, 1]);
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "all_to_all", alias = "MPI_Alltoallv")]
    pub fn alltoall<B: Buffer + ?Sized>(
        &self,
        name: &str,
        buffer: &B,
        splits: Option<&[usize]>,
    ) -> Result<Gathered<B::Owned>> {
        Ok(Gathered::of_result((
            self.run(call(name, splits), [buffer.locate()])?.remove(0),
            buffer,
        )))
    }

    /// Starts an [`alltoall`](Self::alltoall).
    pub fn alltoall_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        splits: Option<&[usize]>,
    ) -> Pending<Gathered<B::Owned>, B> {
        let call = call(name, splits);
        self.start_owning(call, buffer, read, |mut all, it| {
            Gathered::of_result((all.remove(0), &*it))
        })
    }

    /// An [`alltoall`](Self::alltoall) that writes the rows to the start of `output`. It returns how
    /// many rows came from each rank.
    ///
    /// `output` may be longer than the result, and the rest of it is then left unchanged. If the output
    /// of any rank is too short, the operation fails on all ranks.
    #[doc(alias = "all_to_all_single")]
    pub fn alltoall_into<I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized>(
        &self,
        name: &str,
        input: &I,
        output: &mut O,
        splits: Option<&[usize]>,
    ) -> Result<Vec<usize>> {
        let tensor = input.locate().with_output(output.locate_mut());
        Ok(self.run(call(name, splits), [tensor])?.remove(0).counts)
    }

    /// Starts an [`alltoall_into`](Self::alltoall_into). The handle gives back `(input, output)`, and
    /// then the number of rows from each rank.
    #[expect(clippy::type_complexity)]
    pub fn alltoall_into_async<
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    >(
        &self,
        name: &str,
        input: I,
        output: O,
        splits: Option<&[usize]>,
    ) -> Pending<((I, O), Vec<usize>), (I, O)> {
        let call = call(name, splits);
        self.start(call, (input, output), read_into, |mut all, it| (it, all.remove(0).counts))
    }
}

fn call<'a>(name: &'a str, splits: Option<&'a [usize]>) -> Call<'a> {
    Call { splits, ..Call::new(name, Kind::Alltoall) }
}
