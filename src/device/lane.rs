//! What one rank has on one device: a stream, the kernels and a fusion buffer.
#![allow(unsafe_code)]

use std::ffi::CString;

use cudarc::driver::{CudaContext, DriverError, result, sys};

use super::work::{KERNELS, Launch, PTX, Pass, THREADS};
use super::{Allocation, Fault, Stream};
use crate::error::Result;

pub(crate) struct Lane {
    /// All of the rank's batches on this device run here, whatever their process set.
    pub stream: Stream,
    pub fusion_buffer: Allocation,
    module: sys::CUmodule,
    functions: Vec<(&'static str, sys::CUfunction)>,
}

impl Lane {
    /// It allocates and loads, which may wait for all kernels on this device and its peers.
    pub fn new(device: usize, fusion_bytes: usize) -> Result<Self> {
        let stream = Self::new_stream(device).map_err(Fault)?;
        let fusion_buffer = Allocation::new(&stream, fusion_bytes)?;
        // SAFETY: the range is the allocation, and the image ends in a zero byte. NCCL also reduces
        // the gaps between tensors, which this defines.
        let module = unsafe {
            result::memset_d8_async(fusion_buffer.address(), 0, fusion_bytes, stream.0.cu_stream())
                .and_then(|()| result::module::load_data(PTX.as_ptr().cast()))
        };
        let mut lane =
            Self { stream, fusion_buffer, module: module.map_err(Fault)?, functions: Vec::new() };
        // Asking for a kernel loads it. Left to its first launch, that could deadlock.
        for name in KERNELS {
            let symbol = CString::new(name).expect("a kernel's name has no zero byte");
            // SAFETY: the module is loaded.
            let function = unsafe { result::module::get_function(lane.module, symbol) };
            lane.functions.push((name, function.map_err(Fault)?));
        }
        Ok(lane)
    }

    fn new_stream(device: usize) -> Result<Stream, DriverError> {
        let context = CudaContext::new(device)?;
        // SAFETY: this object is ours alone, and its memory is ordered by explicit events.
        unsafe { context.disable_event_tracking() };
        // Other ranks wait for these kernels, so they go ahead of the program's own.
        let (_, highest) = result::stream::get_priority_range()?;
        context.new_stream_with_priority(highest).map(Stream)
    }

    /// Makes the device current, which NCCL needs.
    pub fn enter(&self) -> Result<()> {
        Ok(self.stream.0.context().bind_to_thread().map_err(Fault)?)
    }

    /// # Safety
    ///
    /// The pass's runs must lie on this device, and stay there until the stream has done them.
    pub unsafe fn launch(&self, pass: &Pass) -> Result<()> {
        for Launch { kernel, blocks, mut work } in pass.launches() {
            self.enter()?;
            let function = self.functions.iter().find(|(name, _)| *name == kernel);
            let (_, function) = function.expect("all kernels are loaded");
            // SAFETY: every kernel takes one `Work`, which the driver copies before it returns.
            let launched = unsafe {
                result::launch_kernel(
                    *function,
                    (blocks, 1, 1),
                    (THREADS, 1, 1),
                    0,
                    self.stream.0.cu_stream(),
                    &mut [(&raw mut work).cast()],
                )
            };
            launched.map_err(Fault)?;
        }
        Ok(())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.enter().is_ok() {
            // SAFETY: the functions go with it, and a lane is dropped only once it is drained.
            let _ = unsafe { result::module::unload(self.module) };
        }
    }
}
