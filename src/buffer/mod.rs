//! What a collective can read and write, and what it hands back.

mod foreign;
mod gathered;
mod region;
mod shaped;
mod shared;

use std::ptr::NonNull;
use std::sync::Arc;

pub use foreign::Foreign;
pub use gathered::Gathered;
pub(crate) use region::{Region, Storage};
pub use shaped::Shaped;
pub use shared::Shared;

use crate::device::Span;
use crate::element::Element;
use crate::linux::Block;

/// The dimensions of a tensor, outermost first.
pub(crate) type Shape = smallvec::SmallVec<[usize; 4]>;

/// Contiguous elements that a collective can read.
///
/// Slices, arrays, vectors and boxed slices are one-dimensional buffers. [`Shaped`] gives one a
/// shape, [`Foreign`] wraps memory that something else owns, and [`Shared`] is the fastest.
pub trait Buffer: Readable<Self::Element, Self::Owned> {
    /// The type of the elements.
    type Element: Element;
    /// The container of a result whose size differs from the input's: a `Vec` for host memory, and a
    /// `CudaSlice` for a GPU's.
    type Owned: Send + 'static;
}

/// A [`Buffer`] that a collective can overwrite.
pub trait BufferMut: Buffer + Writable<Self::Element> {}

impl<B: Buffer + Writable<B::Element> + ?Sized> BufferMut for B {}

pub enum Location<T> {
    Host(NonNull<[T]>),
    Shared(NonNull<[T]>, Arc<Block>),
    Device(Span),
}

/// Seals [`Buffer`]. The elements stay valid while the buffer is neither moved nor changed.
pub trait Readable<T, Owned> {
    fn locate(&self) -> Location<T>;

    /// `None` for a one-dimensional buffer.
    fn dimensions(&self) -> Option<&[usize]> {
        None
    }

    fn adopt(&self, storage: Storage) -> Owned;
}

/// Seals [`BufferMut`].
pub trait Writable<T> {
    fn locate_mut(&mut self) -> Location<T>;
}

macro_rules! slice_like {
    ($($type:ty $(, const $length:ident)?);+) => {$(
        impl<T: Element $(, const $length: usize)?> Buffer for $type {
            type Element = T;
            type Owned = Vec<T>;
        }

        impl<T: Element $(, const $length: usize)?> Readable<T, Vec<T>> for $type {
            fn locate(&self) -> Location<T> {
                Location::Host(NonNull::from(&self[..]))
            }

            fn adopt(&self, storage: Storage) -> Vec<T> {
                storage.into_vec()
            }
        }

        impl<T: Element $(, const $length: usize)?> Writable<T> for $type {
            fn locate_mut(&mut self) -> Location<T> {
                Location::Host(NonNull::from(&mut self[..]))
            }
        }
    )+};
}

slice_like!([T]; Vec<T>; Box<[T]>; [T; N], const N);

macro_rules! reference {
    ($($type:ty),+) => {$(
        impl<B: Buffer + ?Sized> Buffer for $type {
            type Element = B::Element;
            type Owned = B::Owned;
        }

        impl<B: Buffer + ?Sized> Readable<B::Element, B::Owned> for $type {
            fn locate(&self) -> Location<B::Element> {
                B::locate(self)
            }

            fn dimensions(&self) -> Option<&[usize]> {
                B::dimensions(self)
            }

            fn adopt(&self, storage: Storage) -> B::Owned {
                B::adopt(self, storage)
            }
        }
    )+};
}

reference!(&B, &mut B);

impl<B: BufferMut + ?Sized> Writable<B::Element> for &mut B {
    fn locate_mut(&mut self) -> Location<B::Element> {
        B::locate_mut(self)
    }
}
