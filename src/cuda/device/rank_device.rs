//! What one rank keeps on one device: a stream, a fusion buffer and the loaded kernels.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::CString;

use cudarc::driver::{CudaContext, result, sys};

use super::kernel_args::{KERNELS, KernelLaunch, PTX, Pass, THREADS};
use super::stream::{Allocation, Stream, cuda_error};
use crate::error::{Result, error};

pub(crate) struct RankDevice {
    /// Every batch of this rank on this device runs on this stream, whatever its process set.
    pub stream: Stream,
    /// Takes the place of `stream` for a batch that is captured. It belongs to the capture until that ends.
    capture_stream: Stream,
    pub fusion_buffer: Allocation,
    module: sys::CUmodule,
    kernels: BTreeMap<&'static str, sys::CUfunction>,
}

// SAFETY: any thread may use a module and its kernels, and none changes them.
unsafe impl Send for RankDevice {}
// SAFETY: as above.
unsafe impl Sync for RankDevice {}

impl RankDevice {
    /// This allocates memory and loads a module. The driver may make either wait for all kernels on
    /// this device and on its peers.
    pub fn new(device: usize, fusion_bytes: usize) -> Result<Self> {
        let context = CudaContext::new(device).map_err(cuda_error)?;
        // SAFETY: no other code has this `CudaContext`, and ringfuse orders every use of the memory
        // that it allocates with events of its own.
        unsafe { context.disable_event_tracking() };
        // Other ranks wait for this stream's kernels, so they take priority over the program's own.
        let (_, highest) = result::stream::get_priority_range().map_err(cuda_error)?;
        let new_stream =
            || context.new_stream_with_priority(highest).map(Stream).map_err(cuda_error);
        let (stream, capture_stream) = (new_stream()?, new_stream()?);
        let fusion_buffer = Allocation::new(&stream, fusion_bytes).map_err(|why| {
            error!(Device, "cannot allocate the fusion buffer: {why}. Its size follows RINGFUSE_FUSION_THRESHOLD")
        })?;
        // The buffer is zeroed because NCCL also reads the gaps between the tensors in it.
        // SAFETY: the zeroed range is exactly the allocation, and `PTX` ends in a zero byte.
        let module = unsafe {
            result::memset_d8_async(fusion_buffer.address(), 0, fusion_bytes, stream.0.cu_stream())
                .and_then(|()| result::module::load_data(PTX.as_ptr().cast()))
        };
        let module = module.map_err(cuda_error)?;
        let mut this =
            Self { stream, capture_stream, fusion_buffer, module, kernels: BTreeMap::new() };
        // Looking a kernel up makes the driver load it. Otherwise the driver would load the kernel at
        // its first launch, when waiting for the whole device could deadlock.
        for name in KERNELS {
            let symbol = CString::new(name).expect("a kernel's name has no zero byte");
            // SAFETY: the module is loaded.
            let kernel = unsafe { result::module::get_function(module, symbol) };
            this.kernels.insert(name, kernel.map_err(cuda_error)?);
        }
        Ok(this)
    }

    pub fn stream_for(&self, is_captured: bool) -> &Stream {
        if is_captured { &self.capture_stream } else { &self.stream }
    }

    /// Makes this device the calling thread's current device, which NCCL needs.
    pub fn make_current(&self) -> Result<()> {
        self.stream.0.context().bind_to_thread().map_err(cuda_error)
    }

    /// Queues the kernels of `pass` on one of the two streams, and returns their number.
    ///
    /// # Safety
    ///
    /// The memory that the pass uses must be on this device, and must stay allocated until the stream
    /// has run the kernels.
    pub unsafe fn launch(&self, pass: &Pass, stream: &Stream) -> Result<usize> {
        let mut count = 0;
        for KernelLaunch { kernel, blocks, mut args } in pass.launches() {
            self.make_current()?;
            let kernel = self.kernels[kernel];
            let stream = stream.0.cu_stream();
            let (grid, block) = ((blocks, 1, 1), (THREADS, 1, 1));
            let args = &mut [(&raw mut args).cast()];
            // SAFETY: every kernel takes one `KernelArgs`, which the driver copies before it returns.
            unsafe { result::launch_kernel(kernel, grid, block, 0, stream, args) }
                .map_err(cuda_error)?;
            count += 1;
        }
        Ok(count)
    }
}

impl Drop for RankDevice {
    fn drop(&mut self) {
        if self.make_current().is_ok() {
            // SAFETY: the kernels' handles are dropped too, and the NCCL thread drops a `RankDevice`
            // only when its stream is idle.
            let _ = unsafe { result::module::unload(self.module) };
        }
    }
}
