//! Streams, events and device memory. Callers and the NCCL thread pass these to each other.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DriverError, result, sys};

use crate::buffer::{Owned, Reclaimer};
use crate::error::{Error, Result, error};

/// This is a function because an `impl From<DriverError> for Error` would be public.
pub(super) fn cuda_error(why: DriverError) -> Error {
    error!(Device, "CUDA has failed: {why}")
}

/// Restores the thread's current CUDA context when it is dropped. Every call of cudarc changes the
/// current context, and the caller's own code may rely on the one that it had set.
pub(crate) struct ContextGuard(Option<sys::CUcontext>);

impl ContextGuard {
    pub fn new() -> Self {
        Self(result::ctx::get_current().ok().flatten())
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        if let Some(context) = self.0 {
            // SAFETY: this context was current on this thread when the guard was made.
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

    /// Returns an event that is done once everything now queued on the stream has run.
    pub fn record_event(&self) -> Result<Event> {
        self.0.record_event(None).map(Event).map_err(cuda_error)
    }

    /// Makes whatever is queued on the stream later wait for `event`. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.0.wait(&event.0).map_err(cuda_error)
    }
}

pub(crate) struct Event(CudaEvent);

impl Event {
    pub fn is_done(&self) -> Result<bool> {
        self.0.try_is_complete().map_err(cuda_error)
    }
}

/// The address of a result, and the owner of its memory in the form that `Storage::Device` takes.
pub(crate) type ResultMemory = (u64, Box<dyn Any + Send>);

/// Device memory that ringfuse has allocated, for a fusion buffer or a result.
pub(crate) struct Allocation {
    memory: CudaSlice<u8>,
    pub bytes: usize,
}

impl Allocation {
    /// The contents are undefined until something on `stream` writes them.
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        // The driver refuses to allocate 0 bytes.
        // SAFETY: any bits are a valid `u8`.
        match unsafe { stream.0.alloc(bytes.max(1)) } {
            Ok(memory) => Ok(Self { memory, bytes }),
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(error!(Device, "device {} is out of memory for {bytes} bytes", stream.device()))
            }
            Err(why) => Err(cuda_error(why)),
        }
    }

    /// The owner is an `Owned<Allocation>`.
    pub fn for_result(
        stream: &Stream,
        bytes: usize,
        reclaimer: Option<Arc<dyn Reclaimer>>,
    ) -> Result<ResultMemory> {
        let memory = Self::new(stream, bytes)
            .map_err(|why| error!(Device, "cannot allocate a result: {why}"))?;
        let mut memory = Owned::new(memory);
        if let Some(reclaimer) = reclaimer {
            memory.set_reclaimer(reclaimer);
        }
        Ok((memory.address(), Box::new(memory)))
    }

    pub fn address(&self) -> u64 {
        cudarc::driver::DevicePtr::device_ptr(&self.memory, self.memory.stream()).0
    }

    /// Gives the memory to another stream of the same device. Either the writes to the memory must
    /// have ended, or `stream` must already be waiting for them.
    pub fn into_slice<T>(self, stream: &Arc<CudaStream>) -> CudaSlice<T> {
        let _context = ContextGuard::new();
        // SAFETY: `self` is the only owner of these bytes, and they are aligned for any element. cudarc
        // allocated them on the same device, so the slice will free them in the matching way.
        let mut slice =
            unsafe { stream.upgrade_device_ptr(self.memory.leak(), self.bytes / size_of::<T>()) };
        // This tells cudarc that `stream` has written the slice, so that cudarc makes any other stream
        // wait before it uses the slice.
        drop(cudarc::driver::DevicePtrMut::device_ptr_mut(&mut slice, stream));
        slice
    }
}
