//! Host memory that another framework owns.
#![allow(unsafe_code)]

use std::fmt;
use std::ptr::NonNull;

use super::{Buffer, Element, RawTensor, Readable, Storage, Writable, slices};

/// Host memory that another framework owns, used without a copy.
#[doc(alias = "from_raw_parts", alias = "from_blob")]
pub struct Foreign<T> {
    elements: NonNull<[T]>,
    _owner: Box<dyn Send>,
}

impl<T: Element> Foreign<T> {
    /// Wraps `len` elements at `data`. `owner` is dropped with the buffer, and so keeps the memory
    /// alive while an operation is in flight, even one whose handle was dropped. If the handle was
    /// dropped, the thread that runs the engine drops `owner`, so its `Drop` must not block.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, `data` must point to `len` initialised and aligned elements that
    /// any thread may read; it may be null if `len` is 0. While an operation on the buffer is in
    /// flight, nothing else may write to the elements. If the operation writes to the buffer, as an
    /// allreduce or a broadcast does, the elements must be writable and nothing else may read them either.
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

impl<T: Element> Readable<Vec<T>> for Foreign<T> {
    fn locate(&self) -> RawTensor<'_> {
        // SAFETY: the constructor's contract holds for as long as `self` lives.
        unsafe { slices::locate(self.elements, false) }
    }

    fn wrap_result(&self, storage: Storage) -> Vec<T> {
        storage.into_vec()
    }
}

impl<T: Element> Writable for Foreign<T> {
    fn locate_mut(&mut self) -> RawTensor<'_> {
        // SAFETY: as above, and the contract covers calls that write.
        unsafe { slices::locate(self.elements, true) }.foreign()
    }
}
