//! The traits of everything that a collective can read or write.

use super::{Element, RawTensor, Storage};

/// Contiguous elements that a collective can read.
///
/// | Buffer | Its shape |
/// |---|---|
/// | A slice, array, `Vec` or boxed slice of numbers | `[len]` |
/// | The same of arrays, such as `Vec<[f64; 2]>` | `[len, 2]` |
/// | A single number, such as `&mut loss` | `[1]` |
/// | [`Shaped`](crate::Shaped) around another buffer | The shape that you give |
/// | [`Foreign`](crate::Foreign), for memory that something else owns | `[len]` |
/// | [`Shared`](crate::Shared), which an allreduce on one host does not have to copy | `[len]` |
#[doc(alias = "tensor")]
pub trait Buffer: Readable<Self::Owned> {
    /// The type of the numbers.
    type Element: Element;
    /// The container of a result that ringfuse allocates: a `Vec` for host memory, and a `CudaSlice`
    /// for a GPU's memory.
    type Owned: Send + 'static;
}

/// A [`Buffer`] that a collective can overwrite.
pub trait BufferMut: Buffer + Writable {}

impl<B: Buffer + Writable + ?Sized> BufferMut for B {}

/// Seals [`Buffer`].
pub trait Readable<Owned> {
    /// Borrows the elements for reading.
    fn locate(&self) -> RawTensor<'_>;

    /// Gives its type to a result that the engine has allocated for this input.
    fn wrap_result(&self, storage: Storage) -> Owned;
}

/// Seals [`BufferMut`].
pub trait Writable {
    /// Borrows the elements for reading and writing.
    fn locate_mut(&mut self) -> RawTensor<'_>;
}

macro_rules! reference {
    ($($type:ty),+) => {$(
        impl<B: Buffer + ?Sized> Buffer for $type {
            type Element = B::Element;
            type Owned = B::Owned;
        }

        impl<B: Buffer + ?Sized> Readable<B::Owned> for $type {
            fn locate(&self) -> RawTensor<'_> {
                B::locate(self)
            }

            fn wrap_result(&self, storage: Storage) -> B::Owned {
                B::wrap_result(self, storage)
            }
        }
    )+};
}

reference!(&B, &mut B);

impl<B: BufferMut + ?Sized> Writable for &mut B {
    fn locate_mut(&mut self) -> RawTensor<'_> {
        B::locate_mut(self)
    }
}
