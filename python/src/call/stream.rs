//! A stream on a GPU. It belongs to the caller's array library, which the extension reaches through the methods
//! of a subclass. The stub's `Stream` lists them.

use std::any::Any;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use pyo3::intern;
use pyo3::prelude::*;
use ringfuse::Pending;
use ringfuse::cuda::cudarc::driver::{CudaContext, CudaStream};
use ringfuse::cuda::{self, Allocator, AllocatorStream, LocalEnd};
use ringfuse::erased::{self, Location};

use crate::error::{ErrorKind, Failure};

/// Whether Python is exiting. A thread holds the lock for reading while it runs an allocator.
static HAS_STOPPED: RwLock<bool> = RwLock::new(false);

/// It is never freed once a call has used it, so a front keeps one for each stream.
#[pyclass(frozen, subclass, module = "ringfuse._native")]
pub struct Stream {
    #[pyo3(get)]
    pub index: usize,
    pub(super) raw: Arc<CudaStream>,
    /// Takes a device's index, and gives the handle of the thread's current stream there.
    current_handle: Py<PyAny>,
    location: OnceLock<Location>,
    /// The latest call for which only another stream has waited, as that of a future does.
    unordered: Mutex<Option<LocalEnd>>,
}

#[pymethods]
impl Stream {
    #[new]
    fn new(
        py: Python<'_>,
        index: usize,
        handle: usize,
        current_handle: Py<PyAny>,
    ) -> PyResult<Self> {
        let context = context_of(index).map_err(|failure| failure.exception(py))?;
        // SAFETY: the caller vouches that the stream belongs to the device's primary context, and lasts.
        let raw = unsafe { context.wrap_borrowed_stream(handle as _) };
        Ok(Self {
            index,
            raw,
            current_handle,
            location: OnceLock::new(),
            unordered: Mutex::new(None),
        })
    }
}

impl Stream {
    /// The device, and the location to give to the engine.
    pub fn location(this: &Bound<'_, Self>) -> (usize, Location) {
        let stream = this.get();
        let location = stream.location.get_or_init(|| {
            let allocator = Box::new(PythonAllocator(this.clone().into_any().unbind()));
            Location::Device(Arc::new(AllocatorStream { stream: stream.raw.clone(), allocator }))
        });
        (stream.index, location.clone())
    }

    /// The thread's current stream on the same device.
    pub fn current(&self, py: Python<'_>) -> PyResult<Arc<CudaStream>> {
        let handle: usize = self.current_handle.call1(py, (self.index,))?.extract(py)?;
        if handle == self.raw.cu_stream().addr() {
            return Ok(self.raw.clone());
        }
        // SAFETY: as in `new`.
        Ok(unsafe { self.raw.context().wrap_borrowed_stream(handle as _) })
    }

    /// Makes the thread's current stream wait for what is on this one now.
    pub fn order_current(&self, py: Python<'_>) -> Result<(), Failure> {
        let current = self.current(py)?;
        if current != self.raw {
            cuda::order_streams(&self.raw, &current)?;
        }
        Ok(())
    }

    /// Must come before this stream copies a call's array, which an earlier call may still be writing.
    pub(super) fn order_after_calls(&self) -> Result<(), Failure> {
        let latest = self.unordered.lock().take();
        Ok(latest.map_or(Ok(()), |end| end.order(&self.raw))?)
    }

    /// Takes the result of a call that has been launched on this stream, and makes the current stream wait for
    /// it.
    pub(super) fn take_at_launch<T: Send, B: Send + 'static>(
        this: &Bound<'_, Self>,
        pending: Pending<T, B>,
    ) -> Result<(T, LocalEnd), Failure> {
        let py = this.py();
        let local_end = LocalEnd::of(&pending).expect("a call with a stream is on a GPU");
        let current = this.get().current(py)?;
        // SAFETY: the current stream is ordered below, and the caller sees to others with `hand_over`.
        let result = py.detach(|| unsafe { erased::wait_for_launch(pending) })?;
        local_end.order(&current)?;
        if current != this.get().raw && !local_end.is_captured() {
            *this.get().unordered.lock() = Some(local_end.clone());
        }
        Ok((result, local_end))
    }

    /// If the current stream is another one, keeps the library from reusing the memory of these owners before
    /// that stream is done with it. This stream has then not waited for the call.
    pub(super) fn hand_over<'a>(
        this: &Bound<'_, Self>,
        owners: impl Iterator<Item = &'a Py<PyAny>>,
    ) -> PyResult<()> {
        if this.get().current(this.py())? != this.get().raw {
            this.call_method1(intern!(this.py(), "hand_over"), (Vec::from_iter(owners),))?;
        }
        Ok(())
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
