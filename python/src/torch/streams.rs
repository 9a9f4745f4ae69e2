//! PyTorch's streams. Each has one [`Stream`], which `ringfuse/torch/_streams.py` makes at its first use.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::call::Stream;

/// By their devices and handles. The lock is taken only under the GIL.
static KNOWN: Mutex<BTreeMap<(usize, usize), Py<Stream>>> = Mutex::new(BTreeMap::new());

/// The current stream for a call on these tensors. The engine takes one device in each call, which is the
/// first GPU, or else the host.
#[pyfunction]
#[pyo3(signature = (tensors, /))]
pub fn stream_for(tensors: &Bound<'_, PyAny>) -> PyResult<Option<Py<Stream>>> {
    tensors
        .try_iter()?
        .find_map(|tensor| tensor.and_then(|it| stream_of(&it)).transpose())
        .transpose()
}

/// The current stream on a tensor's GPU. `None` for any other tensor, and for what is no tensor.
pub fn stream_of(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Py<Stream>>> {
    let py = tensor.py();
    let Some(is_cuda) = tensor.getattr_opt(intern!(py, "is_cuda"))? else { return Ok(None) };
    if !is_cuda.is_truthy()? {
        return Ok(None);
    }
    current_stream(py, tensor.call_method0(intern!(py, "get_device"))?.extract()?).map(Some)
}

/// The thread's current stream on a device.
pub fn current_stream(py: Python<'_>, device: usize) -> PyResult<Py<Stream>> {
    static CURRENT_HANDLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let current_handle = CURRENT_HANDLE.import(py, "torch._C", "_cuda_getCurrentRawStream")?;
    let key = (device, current_handle.call1((device,))?.extract()?);
    if let Some(known) = KNOWN.lock().get(&key) {
        return Ok(known.clone_ref(py));
    }
    let new = py.import("ringfuse.torch._streams")?.call_method1("wrap_current", (device,))?;
    let new = new.cast_into::<Stream>()?.unbind();
    Ok(KNOWN.lock().entry(key).or_insert_with(|| new.clone_ref(py)).clone_ref(py))
}
