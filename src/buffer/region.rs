//! Memory without its element type, as the engine sees it.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use bytemuck::allocation::{cast_vec, try_zeroed_vec};
use bytemuck::cast_slice_mut;

use crate::device::Allocation;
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
    /// Until the region is dropped, the elements must stay where they are and must not change. If
    /// it is `writable`, they must be so, and nothing else may use them.
    pub unsafe fn new<T: Element>(elements: NonNull<[T]>, writable: bool) -> Self {
        let bytes = NonNull::slice_from_raw_parts(elements.cast(), elements.len() * size_of::<T>());
        Self { bytes, writable }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// For memory that peers write to as well, so that no reference may cover all of it.
    pub fn start(&self) -> NonNull<u8> {
        self.bytes.cast()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the constructor's contract keeps the memory valid and free of other writers.
        unsafe { self.bytes.as_ref() }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.writable, "an operation writes only to a buffer that was lent for writing");
        // SAFETY: the constructor's contract makes this the only access, and any bytes are a valid
        // value of any element type.
        unsafe { self.bytes.as_mut() }
    }
}

/// A result that the engine allocates. It has its elements' alignment, so that it can become their
/// `Vec` without a copy.
#[derive(Debug)]
pub enum Storage {
    Width1(Vec<u8>),
    Width2(Vec<u16>),
    Width4(Vec<u32>),
    Width8(Vec<u64>),
    Device(Allocation),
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
            Self::Device(_) => unreachable!("the host writes only to its own memory"),
        }
    }

    pub(super) fn into_vec<T: Element>(self) -> Vec<T> {
        match self {
            Self::Width1(words) => cast_vec(words),
            Self::Width2(words) => cast_vec(words),
            Self::Width4(words) => cast_vec(words),
            Self::Width8(words) => cast_vec(words),
            Self::Device(_) => unreachable!("a result lies where its input does"),
        }
    }
}
