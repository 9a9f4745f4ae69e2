//! Makes cudarc's slices and views, and raw device pointers, into buffers that a collective can use.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};

use super::device::{Allocation, ContextGuard};
use crate::buffer::{Buffer, Element, Location, Owned, RawTensor, Readable, Storage, Writable};

/// Device memory that another framework owns, used without a copy.
pub struct Foreign<T> {
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
    _owner: Box<dyn Send>,
    element: PhantomData<T>,
}

impl<T: Element> Foreign<T> {
    /// Wraps `len` elements at `address`, which the program uses on `stream`. If you have a raw
    /// `CUstream`, convert it with `CudaContext::wrap_borrowed_stream`.
    ///
    /// `owner` is dropped together with the buffer. It can therefore keep the memory alive while an
    /// operation is in flight, even if the operation's handle has been dropped. If the device has a
    /// memory pool, dropping `owner` must not wait for the whole device, as `cudaFree` does, because
    /// that can happen during a launch.
    ///
    /// # Safety
    ///
    /// `address` must point to `len` aligned elements on the stream's device. It may be 0 if `len` is 0.
    /// The elements must stay valid until `owner` has been dropped and the stream has run everything
    /// that was queued on it at that moment. While an operation on the buffer is in flight, nothing
    /// else may write to the elements. If the operation writes its result to them, as an allreduce or
    /// a broadcast does, nothing else may read them either.
    pub unsafe fn new(
        address: u64,
        len: usize,
        stream: Arc<CudaStream>,
        owner: impl Send + 'static,
    ) -> Self {
        Self { address, len, stream, _owner: Box::new(owner), element: PhantomData }
    }
}

impl<T> fmt::Debug for Foreign<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.stream.context().ordinal();
        write!(f, "Foreign({} at {:#x} on device {device})", self.len, self.address)
    }
}

/// # Safety
///
/// The contract of [`RawTensor::new`] must hold, for memory on the stream's device.
unsafe fn locate<'a, T: Element>(
    (address, len): (u64, usize),
    stream: &Arc<CudaStream>,
    is_writable: bool,
) -> RawTensor<'a> {
    let start = std::ptr::without_provenance_mut(address as usize);
    // SAFETY: the caller upholds the same contract.
    unsafe {
        RawTensor::new(T::DTYPE, &[len], start, Location::Device(stream.clone()), is_writable)
    }
}

/// Turns a result that the engine has allocated into a slice on `stream`, which must belong to the
/// result's device.
#[doc(hidden)]
pub fn wrap_result<T: Element>(storage: Storage, stream: &Arc<CudaStream>) -> CudaSlice<T> {
    let Storage::Device(memory) = storage else {
        unreachable!("the result of a GPU input is on the GPU")
    };
    let memory = memory.downcast::<Owned<Allocation>>().expect("this backend has allocated it");
    memory.into_inner().into_slice(stream)
}

impl<T: Element> Buffer for Foreign<T> {
    type Element = T;
    type Owned = CudaSlice<T>;
}

impl<T: Element> Readable<CudaSlice<T>> for Foreign<T> {
    fn locate(&self) -> RawTensor<'_> {
        // SAFETY: the constructor's contract holds for as long as `self` lives.
        unsafe { locate::<T>((self.address, self.len), &self.stream, false) }
    }

    fn wrap_result(&self, storage: Storage) -> CudaSlice<T> {
        wrap_result(storage, &self.stream)
    }
}

impl<T: Element> Writable for Foreign<T> {
    fn locate_mut(&mut self) -> RawTensor<'_> {
        // SAFETY: the constructor's contract also covers operations that write.
        unsafe { locate::<T>((self.address, self.len), &self.stream, true) }.foreign()
    }
}

// Asking cudarc for a buffer's address has two useful side effects. cudarc makes the buffer's own stream
// wait for any other stream that it knows has used the buffer. It also records a use on the buffer's own
// stream, for which other streams will wait later.
macro_rules! readable {
    ($($type:ty),+) => {$(
        impl<T: Element> Buffer for $type {
            type Element = T;
            type Owned = CudaSlice<T>;
        }

        impl<T: Element> Readable<CudaSlice<T>> for $type {
            fn locate(&self) -> RawTensor<'_> {
                let _context = ContextGuard::new();
                let stream = DeviceSlice::stream(self);
                let (address, _) = self.device_ptr(stream);
                // SAFETY: the result borrows `self`.
                unsafe { locate::<T>((address, self.len()), stream, false) }
            }

            fn wrap_result(&self, storage: Storage) -> CudaSlice<T> {
                wrap_result(storage, DeviceSlice::stream(self))
            }
        }
    )+};
}

macro_rules! writable {
    ($($type:ty),+) => {$(
        impl<T: Element> Writable for $type {
            fn locate_mut(&mut self) -> RawTensor<'_> {
                let _context = ContextGuard::new();
                let stream = DeviceSlice::stream(self).clone();
                let (address, _) = self.device_ptr_mut(&stream);
                // SAFETY: the result borrows `self` exclusively.
                unsafe { locate::<T>((address, self.len()), &stream, true) }
            }
        }
    )+};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
