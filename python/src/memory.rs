//! Python's tensors as buffers, and results as what Python can take over.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfuse::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use ringfuse::{BufferMut, Element, Foreign, Shaped, cuda};

use crate::dlpack::Bytes;
use crate::error::{HorovodInternalError, raise};

/// What keeps a tensor's memory alive, its address and its shape. The package's own code vouches
/// that it is contiguous and aligned, and that users leave it alone while it is in flight.
pub type Lent = (Py<PyAny>, usize, Vec<usize>);

/// Where tensors lie.
pub trait Memory {
    type Buffer<T: Element>: BufferMut<Element = T, Owned: Into<Bytes>> + Send + 'static;

    fn wrap<T: Element>(&self, owner: Py<PyAny>, address: usize, len: usize) -> Self::Buffer<T>;

    fn borrow<T: Element>(&self, (owner, address, shape): Lent) -> Shaped<Self::Buffer<T>> {
        Shaped::new(self.wrap(owner, address, shape.iter().product()), shape)
    }
}

pub struct Host;

impl Memory for Host {
    type Buffer<T: Element> = Foreign<T>;

    fn wrap<T: Element>(&self, owner: Py<PyAny>, address: usize, len: usize) -> Foreign<T> {
        // SAFETY: see `Lent`. Without the GIL, dropping the owner only puts it on a list.
        unsafe { Foreign::new(std::ptr::with_exposed_provenance_mut(address), len, owner) }
    }
}

pub struct Gpu(Arc<CudaStream>);

impl Gpu {
    /// `stream` is a handle of PyTorch's, which never destroys its streams.
    pub fn new(py: Python<'_>, device: usize, stream: usize) -> PyResult<Self> {
        static CONTEXTS: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());
        let context = match CONTEXTS.lock().entry(device) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                cuda::device_count().map_err(|why| raise(py, why))?;
                let failed = |why| HorovodInternalError::new_err(format!("CUDA has failed: {why}"));
                new.insert(CudaContext::new(device).map_err(failed)?).clone()
            }
        };
        // SAFETY: the stream belongs to the device's primary context, and outlives this.
        Ok(Self(unsafe { context.wrap_borrowed_stream(stream as _) }))
    }
}

impl Memory for Gpu {
    type Buffer<T: Element> = cuda::Foreign<T>;

    fn wrap<T: Element>(&self, owner: Py<PyAny>, address: usize, len: usize) -> cuda::Foreign<T> {
        // SAFETY: see `Lent`. The owner is dropped only after the operation has ended on the device.
        unsafe { cuda::Foreign::new(address as u64, len, self.0.clone(), owner) }
    }
}

impl<T: Element> From<Vec<T>> for Bytes {
    fn from(mut elements: Vec<T>) -> Self {
        let (address, len) = (elements.as_mut_ptr().cast(), size_of_val(&elements[..]));
        Self { address, len, device: None, _owner: Box::new(elements) }
    }
}

impl<T: Element> From<CudaSlice<T>> for Bytes {
    fn from(elements: CudaSlice<T>) -> Self {
        let address = elements.device_ptr(elements.stream()).0 as _;
        let (len, device) = (elements.num_bytes(), Some(elements.ordinal()));
        Self { address, len, device, _owner: Box::new(elements) }
    }
}
