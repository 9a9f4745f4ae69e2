//! PyTorch's streams. Each has one [`Stream`], which `ringfuse/torch/_streams.py` makes at its first use.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::call::Stream;

/// By their devices and handles. The lock is taken only under the GIL.
static KNOWN: Mutex<BTreeMap<(usize, usize), Py<Stream>>> = Mutex::new(BTreeMap::new());

/// The thread's current stream on a device.
#[pyfunction]
#[pyo3(signature = (device, /))]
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
