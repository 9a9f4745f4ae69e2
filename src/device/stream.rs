//! Streams, events and device memory, as callers and the launch thread hand them to each other.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, result, sys};

use super::Fault;
use crate::error::Result;

/// Restores the thread's current context when it is dropped. Every call of cudarc changes that,
/// and a caller's own code may rely on it.
pub(crate) struct KeepContext(Option<sys::CUcontext>);

impl KeepContext {
    pub fn new() -> Self {
        Self(result::ctx::get_current().ok().flatten())
    }
}

impl Drop for KeepContext {
    fn drop(&mut self) {
        if let Some(context) = self.0 {
            // SAFETY: this context was current on this thread a moment ago.
            let _ = unsafe { result::ctx::set_current(context) };
        }
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct Stream(pub Arc<CudaStream>);

impl Stream {
    pub fn device(&self) -> usize {
        self.0.context().ordinal()
    }

    /// An event that is done when all that the stream holds now is.
    pub fn mark(&self) -> Result<Event> {
        Ok(Event(self.0.record_event(None).map_err(Fault)?))
    }

    pub fn wait(&self, event: &Event) -> Result<()> {
        Ok(self.0.wait(&event.0).map_err(Fault)?)
    }
}

pub(crate) struct Event(CudaEvent);

impl Event {
    pub fn is_done(&self) -> Result<bool> {
        Ok(self.0.try_is_complete().map_err(Fault)?)
    }
}

/// A caller's elements on a device, and the stream on which it uses them.
pub struct Span {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) stream: Stream,
}

impl Span {
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

/// Device memory that the library has allocated.
#[derive(Debug)]
pub struct Allocation {
    memory: CudaSlice<u8>,
    bytes: usize,
}

impl Allocation {
    /// Its contents are undefined until work on `stream` writes them.
    pub(crate) fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        // SAFETY: any bits are a `u8`. The driver refuses to allocate none.
        let memory = unsafe { stream.0.alloc(bytes.max(1)) }.map_err(Fault)?;
        Ok(Self { memory, bytes })
    }

    pub(crate) fn address(&self) -> u64 {
        cudarc::driver::DevicePtr::device_ptr(&self.memory, self.memory.stream()).0
    }

    /// Hands the memory to a stream of the same device, which must be ordered after its writes.
    pub(crate) fn into_slice<T>(self, stream: &Arc<CudaStream>) -> CudaSlice<T> {
        let _context = KeepContext::new();
        // SAFETY: this is the only owner of that many bytes, aligned for any element. They came
        // from cudarc, for the same device, so the slice will free them in the matching way.
        let mut slice =
            unsafe { stream.upgrade_device_ptr(self.memory.leak(), self.bytes / size_of::<T>()) };
        // Records the write, for the other streams that cudarc orders by its own events.
        drop(cudarc::driver::DevicePtrMut::device_ptr_mut(&mut slice, stream));
        slice
    }
}
