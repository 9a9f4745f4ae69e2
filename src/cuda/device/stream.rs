//! Streams, events and device memory. Callers and the NCCL thread pass these to each other.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DriverError, result, sys};
use parking_lot::Mutex;

use crate::buffer::{Owned, Reclaimer};
use crate::error::{Error, Result, error};

/// This is a function because an `impl From<DriverError> for Error` would be public.
pub(crate) fn cuda_error(why: DriverError) -> Error {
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

    /// Whether all threads mean the same stream by this handle. CUDA's per-thread default stream is the
    /// exception.
    pub fn is_same_on_all_threads(&self) -> bool {
        const PER_THREAD: usize = 2;
        self.0.cu_stream().addr() != PER_THREAD
    }

    /// Whether what is queued on the stream becomes part of a CUDA graph, and does not run.
    pub fn is_capturing(&self) -> Result<bool> {
        let status = self.0.capture_status().map_err(cuda_error)?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Returns an event that is done once everything now queued on the stream has run.
    pub fn record_event(&self) -> Result<Event> {
        let spare = SPARE_EVENTS.lock().get_mut(&self.device()).and_then(Vec::pop);
        let event =
            spare.map_or_else(|| self.0.context().new_event(None), Ok).map_err(cuda_error)?;
        event.record(&self.0).map_err(cuda_error)?;
        Ok(Event { event: Some(event), waiter: Mutex::new(None) })
    }

    /// Makes whatever is queued on the stream later wait for `event`. The host does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        if event.waiter.lock().as_ref() != Some(self) {
            self.0.wait(event.get()).map_err(cuda_error)?;
            *event.waiter.lock() = Some(self.clone()).filter(Self::is_same_on_all_threads);
        }
        Ok(())
    }
}

/// For each device, events of its primary context that can be recorded anew. Creating and destroying an
/// event takes longer than using it.
static SPARE_EVENTS: Mutex<BTreeMap<usize, Vec<CudaEvent>>> = Mutex::new(BTreeMap::new());
const MOST_SPARE_EVENTS: usize = 1 << 16;

pub(crate) struct Event {
    /// `None` only while this is being dropped.
    event: Option<CudaEvent>,
    /// The latest stream that has been made to wait. All operations of a batch end with one event.
    waiter: Mutex<Option<Stream>>,
}

impl Event {
    pub fn is_done(&self) -> Result<bool> {
        self.get().try_is_complete().map_err(cuda_error)
    }

    fn get(&self) -> &CudaEvent {
        self.event.as_ref().expect("it has not been dropped")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let mut spares = SPARE_EVENTS.lock();
        let spares = spares.entry(self.get().context().ordinal()).or_default();
        if spares.len() < MOST_SPARE_EVENTS {
            spares.extend(self.event.take());
        }
    }
}

/// While this lives, the thread may use CUDA although another thread captures a graph. By default, even asking
/// whether an event is done would break that capture.
pub(crate) struct IgnoreCaptures(sys::CUstreamCaptureMode);

impl IgnoreCaptures {
    pub fn new() -> Self {
        let mut this = Self(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        this.exchange();
        this
    }

    fn exchange(&mut self) {
        // SAFETY: the call exchanges one value. It fails only for one that is not a mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for IgnoreCaptures {
    fn drop(&mut self) {
        self.exchange();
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
        // The driver refuses to allocate 0 bytes, and NCCL's kernels read whole words.
        // SAFETY: any bits are a valid `u8`.
        match unsafe { stream.0.alloc(bytes.max(1).next_multiple_of(16)) } {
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
