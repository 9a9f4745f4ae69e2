//! Finds out whether anything but its parameter holds a gradient's memory.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::IntoPyDict;

use super::{Torch, storage_of};

/// `grad` is the dense `.grad` of a parameter. Python's references to it and to its `storage` do not count.
pub fn is_shared(grad: &Bound<'_, PyAny>, storage: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(holders(grad, storage)? != holders_if_alone(grad.py())?)
}

/// Autograd may make a gradient of a buffer that it still reads, or that others have too.
#[pyfunction]
#[pyo3(signature = (parameter, /))]
pub fn unshare_gradient(parameter: &Bound<'_, PyAny>) -> PyResult<()> {
    let grad = parameter.getattr("grad")?;
    let is_dense = !grad.is_none() && !grad.getattr("is_sparse")?.is_truthy()?;
    if is_dense && is_shared(&grad, &storage_of(&grad)?)? {
        parameter.setattr("grad", grad.call_method0("clone")?)?;
    }
    Ok(())
}

/// How many references the tensor and its storage have in C++.
fn holders(tensor: &Bound<'_, PyAny>, storage: &Bound<'_, PyAny>) -> PyResult<[u32; 2]> {
    let py = tensor.py();
    let address =
        |object: &Bound<'_, PyAny>| object.getattr(intern!(py, "_cdata")).map(Bound::unbind);
    if let Some(storage_use_count) = &Torch::get(py)?.storage_use_count {
        let of_tensor = tensor.call_method0(intern!(py, "_use_count"))?.extract()?;
        return Ok([of_tensor, storage_use_count.call1(py, (address(storage)?,))?.extract(py)?]);
    }
    let count = |object| {
        let start: usize = address(object)?.extract(py)?;
        let count = std::ptr::with_exposed_provenance::<u32>(start + size_of::<usize>());
        // SAFETY: the object is alive, and in all releases that lack those calls, its count of references
        // follows the address of its vtable.
        Ok::<_, PyErr>(unsafe { count.read_volatile() })
    };
    Ok([count(tensor)?, count(storage)?])
}

fn holders_if_alone(py: Python<'_>) -> PyResult<[u32; 2]> {
    static HOLDERS: PyOnceLock<[u32; 2]> = PyOnceLock::new();
    let measure = || {
        let on_host = [("device", "cpu")].into_py_dict(py)?;
        let new = || py.import("torch")?.call_method("empty", (1,), Some(&on_host));
        let (parameter, grad) = (new()?, new()?);
        parameter.setattr("grad", &grad)?;
        holders(&grad, &storage_of(&grad)?)
    };
    HOLDERS.get_or_try_init(py, measure).copied()
}
