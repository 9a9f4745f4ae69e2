//! Has PyTorch allocate those results on a GPU whose size is known only after negotiation.

use std::any::Any;

use parking_lot::RwLock;
use pyo3::prelude::*;
use ringfuse::cuda::Allocator;

/// Whether Python is exiting. A thread holds the lock for reading while it runs an allocator.
static HAS_STOPPED: RwLock<bool> = RwLock::new(false);

/// A Python function that takes a number of bytes, and returns an address and the memory's owner.
pub struct PythonAllocator(pub Py<PyAny>);

// SAFETY: the package's Python code passes a function that returns a new tensor and its address.
unsafe impl Allocator for PythonAllocator {
    fn allocate(&self, bytes: usize) -> Option<Result<(u64, Box<dyn Any + Send>), String>> {
        let call = |py: Python<'_>| {
            let allocated = self.0.bind(py).call1((bytes,)).and_then(|pair| pair.extract());
            let (address, owner): (u64, Py<PyAny>) = allocated.map_err(|why| why.to_string())?;
            Ok((address, Box::new(owner) as _))
        };
        let has_stopped = HAS_STOPPED.read();
        if *has_stopped { None } else { Python::try_attach(call) }
    }
}

/// Waits for the allocators that are running, and lets no more start. Python must call this before it
/// finalises, because it then kills any thread that runs Python code, which would crash the process.
#[pyfunction]
pub fn stop_allocators(py: Python<'_>) {
    py.detach(|| *HAS_STOPPED.write() = true);
}
