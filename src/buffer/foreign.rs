#![allow(unsafe_code)]

use std::fmt;
use std::ptr::NonNull;

use super::{Buffer, Location, Readable, Storage, Writable};
use crate::element::Element;

/// Host memory that another framework owns, used without a copy.
pub struct Foreign<T> {
    elements: NonNull<[T]>,
    _owner: Box<dyn Send>,
}

impl<T: Element> Foreign<T> {
    /// Wraps `len` elements at `data`. `owner` is dropped with the buffer, and so keeps the memory
    /// alive while an operation is in flight, even one whose handle was dropped. In that case it
    /// is dropped by the thread that runs the engine, so its `Drop` must not block.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, `data` must point to `len` initialised and aligned elements that
    /// any thread may read; it may be null if `len` is 0. While an operation on the buffer is in
    /// flight, nothing else may write to them. For allreduce and broadcast, which work in place,
    /// they must be writable and nothing else may read them either.
    pub unsafe fn new(data: *mut T, len: usize, owner: impl Send + 'static) -> Self {
        let data = NonNull::new(data).unwrap_or(NonNull::dangling());
        Self { elements: NonNull::slice_from_raw_parts(data, len), _owner: Box::new(owner) }
    }
}

// SAFETY: the constructor's contract lets any thread use the memory, and the owner is `Send`.
unsafe impl<T: Element> Send for Foreign<T> {}

impl<T> fmt::Debug for Foreign<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Foreign").field(&self.elements).finish()
    }
}

impl<T: Element> Buffer for Foreign<T> {
    type Element = T;
    type Owned = Vec<T>;
}

impl<T: Element> Readable<T, Vec<T>> for Foreign<T> {
    fn locate(&self) -> Location<T> {
        Location::Host(self.elements)
    }

    fn adopt(&self, storage: Storage) -> Vec<T> {
        storage.into_vec()
    }
}

impl<T: Element> Writable<T> for Foreign<T> {
    fn locate_mut(&mut self) -> Location<T> {
        self.locate()
    }
}
