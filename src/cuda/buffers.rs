//! Device memory as buffers.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};

use crate::buffer::{Buffer, Location, Readable, Storage, Writable};
use crate::device::{KeepContext, Span, Stream};
use crate::element::Element;

/// Device memory that another framework owns, used without a copy.
pub struct Foreign<T> {
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
    _owner: Box<dyn Send>,
    element: PhantomData<T>,
}

impl<T: Element> Foreign<T> {
    /// Wraps `len` elements at `address`, which are used on `stream`. A raw stream becomes one with
    /// `CudaContext::wrap_borrowed_stream`. `owner` is dropped with the buffer, and so keeps the
    /// memory alive while an operation is in flight, even one whose handle was dropped.
    ///
    /// # Safety
    ///
    /// `address` must point to `len` aligned elements on the stream's device; it may be 0 if `len`
    /// is. They must stay valid until `owner` has been dropped and the stream has done what it held
    /// at that moment. While an operation on the buffer is in flight, nothing else may write to
    /// them, nor read them if it is an allreduce or a broadcast.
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
        write!(
            f,
            "Foreign({} at {:#x} on device {})",
            self.len,
            self.address,
            self.stream.context().ordinal()
        )
    }
}

fn span<T>(address: u64, len: usize, stream: &Arc<CudaStream>) -> Location<T> {
    Location::Device(Span { address, len, stream: Stream(stream.clone()) })
}

fn adopt<T>(storage: Storage, stream: &Arc<CudaStream>) -> CudaSlice<T> {
    match storage {
        Storage::Device(memory) => memory.into_slice(stream),
        _ => unreachable!("a result lies where its input does"),
    }
}

impl<T: Element> Buffer for Foreign<T> {
    type Element = T;
    type Owned = CudaSlice<T>;
}

impl<T: Element> Readable<T, CudaSlice<T>> for Foreign<T> {
    fn locate(&self) -> Location<T> {
        span(self.address, self.len, &self.stream)
    }

    fn adopt(&self, storage: Storage) -> CudaSlice<T> {
        adopt(storage, &self.stream)
    }
}

impl<T: Element> Writable<T> for Foreign<T> {
    fn locate_mut(&mut self) -> Location<T> {
        self.locate()
    }
}

// Asking cudarc for the address also orders the buffer's own stream after the others that it knows
// to have used the buffer, and records a use on that stream.
macro_rules! readable {
    ($($type:ty),+) => {$(
        impl<T: Element> Buffer for $type {
            type Element = T;
            type Owned = CudaSlice<T>;
        }

        impl<T: Element> Readable<T, CudaSlice<T>> for $type {
            fn locate(&self) -> Location<T> {
                let (_context, stream) = (KeepContext::new(), DeviceSlice::stream(self));
                let (address, _) = self.device_ptr(stream);
                span(address, self.len(), stream)
            }

            fn adopt(&self, storage: Storage) -> CudaSlice<T> {
                adopt(storage, DeviceSlice::stream(self))
            }
        }
    )+};
}

macro_rules! writable {
    ($($type:ty),+) => {$(
        impl<T: Element> Writable<T> for $type {
            fn locate_mut(&mut self) -> Location<T> {
                let (_context, stream) = (KeepContext::new(), DeviceSlice::stream(self).clone());
                let (address, _) = self.device_ptr_mut(&stream);
                span(address, self.len(), &stream)
            }
        }
    )+};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);
