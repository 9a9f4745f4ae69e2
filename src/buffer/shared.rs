//! A buffer that the other ranks of its host can map.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Buffer, Element, Location, RawTensor, Readable, Storage, Writable};
use crate::sys::SharedBlock;

/// A slice that the other ranks of its host can map, made by
/// [`Communicator::shared_buffer`](crate::Communicator::shared_buffer).
///
/// The other ranks touch the buffer only during an operation that was given the whole buffer, and write
/// to it only in an allreduce. If the job fails during such an allreduce, another rank might still write
/// to the memory. So the buffer comes back as a private copy, in which any part may have been reduced.
///
/// A forked child shares the buffer with its parent, and must not touch it.
pub struct Shared<T> {
    block: Arc<SharedBlock>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Shared<T> {
    /// `block` has room for `len` elements.
    pub(crate) fn new(block: SharedBlock, len: usize) -> Self {
        Self { block: Arc::new(block), len, element: PhantomData }
    }

    pub(crate) fn into_block(self) -> Arc<SharedBlock> {
        self.block
    }

    fn elements(&self) -> NonNull<[T]> {
        NonNull::slice_from_raw_parts(self.block.start().cast(), self.len)
    }
}

impl<T: Element> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the pages are aligned, any bytes are elements, and peers write only while the
        // buffer is borrowed exclusively or owned by an operation.
        unsafe { self.elements().as_ref() }
    }
}

impl<T: Element> DerefMut for Shared<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and nothing else hands out references to the block.
        unsafe { self.elements().as_mut() }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

impl<T: Element> Buffer for Shared<T> {
    type Element = T;
    type Owned = Vec<T>;
}

impl<T: Element> Readable<Vec<T>> for Shared<T> {
    fn locate(&self) -> RawTensor<'_> {
        let start = self.block.start().as_ptr();
        let location = Location::Shared(self.block.clone());
        // SAFETY: the block has room for the elements, and the result borrows `self`.
        unsafe { RawTensor::new(T::DTYPE, &[self.len], start, location, false) }
    }

    fn wrap_result(&self, storage: Storage) -> Vec<T> {
        storage.into_vec()
    }
}

impl<T: Element> Writable for Shared<T> {
    fn locate_mut(&mut self) -> RawTensor<'_> {
        let start = self.block.start().as_ptr();
        let location = Location::Shared(self.block.clone());
        // SAFETY: the block has room for the elements, and the result borrows `self` exclusively.
        unsafe { RawTensor::new(T::DTYPE, &[self.len], start, location, true) }
    }
}
