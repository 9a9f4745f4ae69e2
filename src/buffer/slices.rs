//! Rust's own containers, and single numbers, as buffers.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use half::{bf16, f16};

use super::{Buffer, Element, Location, RawTensor, Readable, Sealed, Storage, Writable};

/// What a container can hold: a number, or an array of numbers.
pub trait Row: bytemuck::Pod + Send {
    type Element: Element;
    /// The length of the array, if the row is one.
    const LEN: Option<usize>;
}

impl<T: Element> Row for T {
    type Element = T;
    const LEN: Option<usize> = None;
}

impl<T: Element, const N: usize> Row for [T; N] {
    type Element = T;
    const LEN: Option<usize> = Some(if N > 0 { N } else { panic!("a row must not be empty") });
}

/// # Safety
///
/// The rows must be borrowed for `'a`, and exclusively if `is_writable`.
pub(super) unsafe fn locate<'a, R: Row>(rows: NonNull<[R]>, is_writable: bool) -> RawTensor<'a> {
    let shape = [rows.len(), R::LEN.unwrap_or(1)];
    let dtype = R::Element::DTYPE;
    let shape = &shape[..if R::LEN.is_some() { 2 } else { 1 }];
    // SAFETY: the caller's promise. The shape counts exactly the elements of the rows.
    let mut tensor =
        unsafe { RawTensor::new(dtype, shape, rows.as_ptr().cast(), Location::Host, is_writable) };
    tensor.array_len = R::LEN.unwrap_or(1);
    tensor
}

macro_rules! buffers {
    ($([$($generics:tt)*] $type:ty, $row:ty, $as_slice:expr, $as_mut_slice:expr;)+) => {$(
        impl<$($generics)*> Buffer for $type {
            type Element = <$row as Row>::Element;
            type Owned = Vec<$row>;
        }

        impl<$($generics)*> Readable<Vec<$row>> for $type {
            fn locate(&self) -> RawTensor<'_> {
                // SAFETY: the result borrows `self`.
                unsafe { locate::<$row>(NonNull::from_ref($as_slice(self)), false) }
            }

            fn wrap_result(&self, storage: Storage) -> Vec<$row> {
                storage.into_vec()
            }
        }

        impl<$($generics)*> Writable for $type {
            fn locate_mut(&mut self) -> RawTensor<'_> {
                // SAFETY: the result borrows `self` exclusively.
                unsafe { locate::<$row>(NonNull::from_mut($as_mut_slice(self)), true) }
            }
        }
    )+};
    (numbers: $($type:ty)+) => {
        buffers! { $([] $type, $type, std::slice::from_ref, std::slice::from_mut;)+ }
    };
}

buffers! {
    [R: Row] [R], R, AsRef::as_ref, AsMut::as_mut;
    [R: Row] Vec<R>, R, AsRef::as_ref, AsMut::as_mut;
    [R: Row] Box<[R]>, R, AsRef::as_ref, AsMut::as_mut;
    [R: Row, const N: usize] [R; N], R, AsRef::as_ref, AsMut::as_mut;
}

buffers! { numbers: f16 bf16 f32 f64 i8 i16 i32 i64 isize u8 u16 u32 u64 usize }
