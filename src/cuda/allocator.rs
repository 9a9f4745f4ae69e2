//! Lets a front, such as the Python package, allocate the results whose size is known only after
//! negotiation. Like [`crate::erased`], this is not stable.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread::JoinHandle;

use cudarc::driver::CudaStream;

use super::device::{Event, IgnoreCaptures, ResultMemory, Stream, cuda_error};
use crate::error::{Result, error};

/// A framework's allocator of device memory.
///
/// # Safety
///
/// The memory must be on the stream's device, and nothing else may use it while its owner lives.
pub unsafe trait Allocator: Send + Sync {
    /// Returns the address of `bytes` bytes, aligned for any element, and their owner. The memory may be
    /// used after everything that is now queued on the call's stream. The owner becomes the result's
    /// [`Storage::Device`](crate::erased::Storage::Device).
    ///
    /// This runs on a thread of its own, so it may block. `None` says that the framework is shutting
    /// down. ringfuse then allocates by itself, since the other ranks still need the operation.
    fn allocate(&self, bytes: usize) -> Option<Result<ResultMemory, String>>;
}

/// Takes the place of the stream in a tensor's [`Location::Device`](crate::erased::Location::Device).
pub struct AllocatorStream {
    /// It must not be CUDA's per-thread default stream, because another thread records events on it.
    pub stream: Arc<CudaStream>,
    /// Allocates on the stream's device.
    pub allocator: Box<dyn Allocator>,
}

/// The memory for the results of one operation.
pub(super) struct Allocated {
    pub results: Vec<ResultMemory>,
    /// The memory may be written after this event. An allocator hands out memory as soon as the program
    /// has freed it, when kernels that use it may still be queued.
    pub is_unused: Event,
}

impl AllocatorStream {
    /// Starts a thread that allocates results of these sizes. The NCCL thread does not call the
    /// allocator itself, because it must always be able to abort.
    pub(super) fn start(
        self: Arc<Self>,
        sizes: Vec<usize>,
    ) -> Result<JoinHandle<Result<Option<Allocated>>>> {
        let allocate = move || {
            // A new thread would otherwise begin on device 0, and make a context there.
            self.stream.context().bind_to_thread().map_err(cuda_error)?;
            let _mode = IgnoreCaptures::new();
            let mut results = Vec::new();
            for bytes in sizes {
                let Some(result) = self.allocator.allocate(bytes) else { return Ok(None) };
                results.push(result.map_err(|why| {
                    error!(Device, "cannot allocate a result of {bytes} bytes: {why}")
                })?);
            }
            Ok(Some(Allocated { results, is_unused: Stream(self.stream.clone()).record_event()? }))
        };
        let thread = std::thread::Builder::new().name("ringfuse-alloc".into()).spawn(allocate);
        thread.map_err(|why| error!(System, "cannot start a thread for the allocator: {why}"))
    }
}
