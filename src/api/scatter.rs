//! Scatter.

use proto::Kind;

use super::call::Call;
use super::{Communicator, Pending};
use crate::buffer::{Buffer, BufferMut, RawTensors};
use crate::error::Result;

/// # Scatter
///
/// The part of a rank that has [joined](Self::join) is dropped. It is an error if the root has joined.
impl Communicator {
    /// Cuts the `input` of the rank `root` into equal parts, one for each rank in rank order, and writes
    /// this rank's part to `output`. The outputs of all ranks must have the same shape. The other ranks'
    /// inputs are not used, and may be empty. For parts of different sizes, use an
    /// [`alltoall`](Self::alltoall).
    ///
    /// ```
    /// let parts = ringfuse::launch(3, |comm| {
    ///     let seeds = if comm.rank() == 0 { vec![1, 2, 3, 4, 5, 6] } else { Vec::new() };
    ///     let mut own = [0; 2];
    ///     comm.scatter("seeds", &seeds, &mut own, 0)?;
    ///     Ok::<_, ringfuse::Error>(own)
    /// })?;
    /// assert_eq!(parts, [[1, 2], [3, 4], [5, 6]]);
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "MPI_Scatter")]
    pub fn scatter<I: Buffer + ?Sized, O: BufferMut<Element = I::Element> + ?Sized>(
        &self,
        name: &str,
        input: &I,
        output: &mut O,
        root: usize,
    ) -> Result<()> {
        let mut tensor = output.locate_mut();
        if self.rank() == root {
            tensor = tensor.with_input(input.locate());
        }
        self.run(Call::new(name, Kind::Scatter { root }), [tensor]).map(drop)
    }

    /// Starts a [`scatter`](Self::scatter). The handle gives back `(input, output)`.
    pub fn scatter_async<
        I: Buffer + Send + 'static,
        O: BufferMut<Element = I::Element> + Send + 'static,
    >(
        &self,
        name: &str,
        input: I,
        output: O,
        root: usize,
    ) -> Pending<(I, O)> {
        let locate = if self.rank() == root { on_root } else { elsewhere };
        self.start(Call::new(name, Kind::Scatter { root }), (input, output), locate, |_, both| both)
    }
}

fn on_root<I: Buffer, O: BufferMut>((input, output): &mut (I, O)) -> RawTensors<'_> {
    [output.locate_mut().with_input(I::locate(input))].into()
}

fn elsewhere<I, O: BufferMut>((_, output): &mut (I, O)) -> RawTensors<'_> {
    [output.locate_mut()].into()
}
