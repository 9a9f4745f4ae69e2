//! A buffer with a shape.

use std::ops::{Deref, DerefMut};

use proto::Shape;

use super::{Buffer, BufferMut, Output, RawTensor, Readable, Storage, Writable};

/// A buffer with a row-major shape.
///
/// Ranks must agree on shapes. Allgather, reducescatter and alltoall move whole *rows*, which are the
/// indices of dimension 0. A `Shaped` dereferences to its buffer, so `points[4]` is the fifth number.
///
/// ```
/// use ringfuse::Shaped;
///
/// ringfuse::launch(2, |comm| {
///     let rows = comm.rank() + 1;
///     let points = Shaped::new(vec![0.5_f32; rows * 3], [rows, 3]);
///     assert_eq!(comm.allgather("points", &points)?.shape(), [3, 3]);
///     Ok::<_, ringfuse::Error>(())
/// })?;
/// # Ok::<_, ringfuse::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Shaped<B> {
    buffer: B,
    shape: Shape,
}

impl<B> Shaped<B> {
    /// Gives `buffer` a shape, which counts numbers. An empty shape is a scalar. A collective refuses a
    /// shape that does not match the buffer's length.
    pub fn new(buffer: B, shape: impl AsRef<[usize]>) -> Self {
        Self { buffer, shape: shape.as_ref().into() }
    }

    /// The dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The buffer inside.
    pub fn get_ref(&self) -> &B {
        &self.buffer
    }

    /// The buffer inside.
    pub fn get_mut(&mut self) -> &mut B {
        &mut self.buffer
    }

    /// The buffer inside, without the shape.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    /// The result that the engine has allocated for `input`.
    pub(crate) fn of_result<I: Buffer<Owned = B> + ?Sized>((output, input): (Output, &I)) -> Self {
        let storage = output.storage.expect("the call supplied no output");
        Self { buffer: input.wrap_result(storage), shape: output.shape }
    }
}

impl<T> Shaped<Vec<T>> {
    /// The elements in row-major order.
    pub fn as_slice(&self) -> &[T] {
        &self.buffer
    }
}

impl<B: Buffer> Buffer for Shaped<B> {
    type Element = B::Element;
    type Owned = B::Owned;
}

impl<B: Buffer> Readable<B::Owned> for Shaped<B> {
    fn locate(&self) -> RawTensor<'_> {
        reshape(self.buffer.locate(), &self.shape)
    }

    fn wrap_result(&self, storage: Storage) -> B::Owned {
        self.buffer.wrap_result(storage)
    }
}

impl<B: BufferMut> Writable for Shaped<B> {
    fn locate_mut(&mut self) -> RawTensor<'_> {
        reshape(self.buffer.locate_mut(), &self.shape)
    }
}

/// A call checks that the new shape fits the memory.
fn reshape<'a>(mut tensor: RawTensor<'a>, shape: &[usize]) -> RawTensor<'a> {
    tensor.meta.shape = shape.into();
    tensor
}

impl<B> Deref for Shaped<B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.buffer
    }
}

impl<B> DerefMut for Shaped<B> {
    fn deref_mut(&mut self) -> &mut B {
        &mut self.buffer
    }
}
