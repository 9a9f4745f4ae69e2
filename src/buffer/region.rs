//! Memory without its element type, as the engine sees it.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use bytemuck::allocation::{cast_vec, try_zeroed_vec};
use bytemuck::cast_slice_mut;

use super::{Buffer, BufferMut};
use crate::element::{DType, Element};

/// A caller's buffer, lent to the engine for one operation.
pub(crate) struct Region {
    bytes: NonNull<[u8]>,
    writable: bool,
}

// SAFETY: a region is a borrow of plain numbers whose lifetime its maker vouches for.
unsafe impl Send for Region {}

impl Region {
    /// # Safety
    ///
    /// Until the region is dropped, `buffer` must stay where it is and must not change.
    pub unsafe fn read<B: Buffer + ?Sized>(buffer: &B) -> Self {
        Self { bytes: as_bytes(buffer.elements()), writable: false }
    }

    /// # Safety
    ///
    /// Until the region is dropped, `buffer` must stay where it is and must not be used.
    pub unsafe fn write<B: BufferMut + ?Sized>(buffer: &mut B) -> Self {
        Self { bytes: as_bytes(buffer.elements_mut()), writable: true }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the constructors' contract keeps the memory valid and free of other writers.
        unsafe { self.bytes.as_ref() }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.writable, "an operation writes only to a buffer that was lent for writing");
        // SAFETY: the contract of `write` makes this the only access, and any bytes are a valid
        // value of any element type.
        unsafe { self.bytes.as_mut() }
    }
}

fn as_bytes<T>(elements: NonNull<[T]>) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(elements.cast(), elements.len() * size_of::<T>())
}

/// A result that the engine allocates. It has its elements' alignment, so that it can become their
/// `Vec` without a copy.
#[derive(Debug)]
pub enum Storage {
    Width1(Vec<u8>),
    Width2(Vec<u16>),
    Width4(Vec<u32>),
    Width8(Vec<u64>),
}

impl Storage {
    /// `None` if there is not enough memory.
    pub(crate) fn zeroed(dtype: DType, len: usize) -> Option<Self> {
        match dtype.size() {
            1 => try_zeroed_vec(len).map(Self::Width1),
            2 => try_zeroed_vec(len).map(Self::Width2),
            4 => try_zeroed_vec(len).map(Self::Width4),
            _ => try_zeroed_vec(len).map(Self::Width8),
        }
        .ok()
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Width1(words) => words,
            Self::Width2(words) => cast_slice_mut(words),
            Self::Width4(words) => cast_slice_mut(words),
            Self::Width8(words) => cast_slice_mut(words),
        }
    }

    pub(super) fn into_vec<T: Element>(self) -> Vec<T> {
        match self {
            Self::Width1(words) => cast_vec(words),
            Self::Width2(words) => cast_vec(words),
            Self::Width4(words) => cast_vec(words),
            Self::Width8(words) => cast_vec(words),
        }
    }
}
