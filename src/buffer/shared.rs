#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Buffer, Location, Readable, Storage, Writable};
use crate::element::Element;
use crate::linux::Block;

/// A slice that the other ranks of its host can map, made by
/// [`Communicator::shared_buffer`](crate::Communicator::shared_buffer).
///
/// Peers touch it only during an allreduce to which it has been lent whole. If the job fails
/// meanwhile, its pages are left to them for good, and it comes back as private zeros.
///
/// A forked child shares it with its parent, and must leave it alone.
pub struct Shared<T> {
    block: Arc<Block>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Shared<T> {
    /// `block` has room for `len` elements.
    pub(crate) fn new(block: Block, len: usize) -> Self {
        Self { block: Arc::new(block), len, element: PhantomData }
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

impl<T: Element> Readable<T, Vec<T>> for Shared<T> {
    fn locate(&self) -> Location<T> {
        Location::Host(self.elements())
    }

    fn adopt(&self, storage: Storage) -> Vec<T> {
        storage.into_vec()
    }
}

impl<T: Element> Writable<T> for Shared<T> {
    fn locate_mut(&mut self) -> Location<T> {
        Location::Shared(self.elements(), self.block.clone())
    }
}
