//! The stream of a call on a GPU. It belongs to the caller's array library, which the extension reaches
//! through the methods that the stub's `Stream` lists.

use std::any::Any;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::intern;
use pyo3::prelude::*;
use ringfuse::cuda::cudarc::driver::CudaContext;
use ringfuse::cuda::{Allocator, AllocatorStream};
use ringfuse::erased::Location;

use crate::error::{ErrorKind, Failure};
use crate::options::CallOptions;

/// Whether Python is exiting. A thread holds the lock for reading while it runs an allocator.
static HAS_STOPPED: RwLock<bool> = RwLock::new(false);

/// For a call on the host, every method does nothing.
#[derive(Clone, Copy)]
pub struct Stream<'a, 'py>(Option<&'a Bound<'py, PyAny>>);

impl<'a, 'py> Stream<'a, 'py> {
    pub fn of(py: Python<'py>, options: &'a CallOptions) -> Self {
        Self(options.stream.as_ref().map(|stream| stream.bind(py)))
    }

    /// The device, and the location to give to the engine.
    pub fn location(self) -> Result<Option<(usize, Location)>, Failure> {
        let Some(stream) = self.0 else { return Ok(None) };
        let device = stream.getattr(intern!(stream.py(), "index"))?.extract()?;
        let handle: usize = stream.getattr(intern!(stream.py(), "handle"))?.extract()?;
        let allocator = Box::new(PythonAllocator(stream.clone().unbind()));
        // SAFETY: the caller vouches that the stream belongs to the device's primary context, and lasts.
        let stream = unsafe { context_of(device)?.wrap_borrowed_stream(handle as _) };
        Ok(Some((device, Location::Device(Arc::new(AllocatorStream { stream, allocator })))))
    }

    /// The library makes the call's GPU the thread's current device. The guard changes that back.
    pub fn keep_device(self) -> PyResult<Option<DeviceGuard<'py>>> {
        let Some(stream) = self.0 else { return Ok(None) };
        let context = stream.call_method0(intern!(stream.py(), "keep_device"))?;
        context.call_method0(intern!(stream.py(), "__enter__"))?;
        Ok(Some(DeviceGuard(context)))
    }

    /// For a background thread, before it works on the call's arrays.
    pub fn make_current(self) -> PyResult<()> {
        self.0.map_or(Ok(()), |it| it.call_method0(intern!(it.py(), "make_current")).map(drop))
    }

    /// Makes the thread's current stream wait for the call's result too.
    pub fn order_current(self) -> PyResult<()> {
        self.0.map_or(Ok(()), |it| it.call_method0(intern!(it.py(), "order_current")).map(drop))
    }

    /// Passes the call's memory on to the thread's current stream, while the call may still be running.
    pub fn hand_over<'b>(self, owners: impl Iterator<Item = &'b Py<PyAny>>) -> PyResult<()> {
        let Some(stream) = self.0 else { return Ok(()) };
        stream.call_method1(intern!(stream.py(), "hand_over"), (Vec::from_iter(owners),)).map(drop)
    }
}

/// A context manager that has been entered.
pub struct DeviceGuard<'py>(Bound<'py, PyAny>);

impl Drop for DeviceGuard<'_> {
    fn drop(&mut self) {
        let py = self.0.py();
        let no_exception = (py.None(), py.None(), py.None());
        if let Err(error) = self.0.call_method1(intern!(py, "__exit__"), no_exception) {
            // The call has gone on, so it cannot fail any more. But Ctrl-C must not be lost.
            if error.is_instance_of::<PyKeyboardInterrupt>(py) {
                // SAFETY: this may be called at any time.
                unsafe { pyo3::ffi::PyErr_SetInterrupt() };
            } else {
                error.write_unraisable(py, Some(&self.0));
            }
        }
    }
}

fn context_of(device: usize) -> Result<Arc<CudaContext>, Failure> {
    static CONTEXTS: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());
    match CONTEXTS.lock().entry(device) {
        Entry::Occupied(known) => Ok(known.get().clone()),
        Entry::Vacant(new) => {
            // This fails with an explanation if there is no driver, where cudarc would panic.
            ringfuse::cuda::device_count()?;
            let failed =
                |why| Failure::Library(ErrorKind::Device, format!("CUDA has failed: {why}"));
            Ok(new.insert(CudaContext::new(device).map_err(failed)?).clone())
        }
    }
}

/// Has the stream's library allocate the results whose size is known only after negotiation.
struct PythonAllocator(Py<PyAny>);

// SAFETY: the stub's `Stream` demands new memory, with its address.
unsafe impl Allocator for PythonAllocator {
    fn allocate(&self, bytes: usize) -> Option<Result<(u64, Box<dyn Any + Send>), String>> {
        let call = |py: Python<'_>| {
            let allocated = self.0.bind(py).call_method1("allocate", (bytes,));
            let (address, owner): (u64, Py<PyAny>) =
                allocated.and_then(|pair| pair.extract()).map_err(|why| why.to_string())?;
            Ok((address, Box::new(owner) as _))
        };
        let has_stopped = HAS_STOPPED.read();
        if *has_stopped { None } else { Python::try_attach(call) }
    }
}

/// Waits for the allocators that are running, and lets no more start. Python must call this before it
/// finalises, because it then kills any thread that runs Python code, which would crash the process.
pub fn stop_allocators(py: Python<'_>) {
    py.detach(|| *HAS_STOPPED.write() = true);
}
