use super::{Buffer, BufferMut, Location, Readable, Shape, Storage, Writable};

/// A buffer with a row-major shape.
///
/// Ranks must agree on shapes, and allgather, reducescatter and alltoall work in rows of
/// dimension 0.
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
    /// A collective refuses a shape that does not match the buffer's length. An empty shape is a
    /// scalar.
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

    /// Drops the shape.
    pub fn into_inner(self) -> B {
        self.buffer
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

impl<B: Buffer> Readable<B::Element, B::Owned> for Shaped<B> {
    fn locate(&self) -> Location<B::Element> {
        self.buffer.locate()
    }

    fn dimensions(&self) -> Option<&[usize]> {
        Some(&self.shape)
    }

    fn adopt(&self, storage: Storage) -> B::Owned {
        self.buffer.adopt(storage)
    }
}

impl<B: BufferMut> Writable<B::Element> for Shaped<B> {
    fn locate_mut(&mut self) -> Location<B::Element> {
        self.buffer.locate_mut()
    }
}
