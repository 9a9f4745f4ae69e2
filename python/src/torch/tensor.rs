//! Lends plain tensors to calls, and makes tensors of the engine's results.

use pyo3::exceptions::{PyBufferError, PyRuntimeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use ringfuse::erased::{DType, Shape, Storage};

use super::Torch;
use crate::array::{Array, Bytes};
use crate::call::{Staged, Stream, overlapping};

type Tensor<'py> = Bound<'py, PyAny>;

/// The tensor's memory, perhaps with another `shape`. `None` unless the tensor is plain, and lies on the
/// stream's device or else on the host.
#[pyfunction]
#[pyo3(signature = (tensor, stream = None, shape = None, /))]
pub fn lend_plain(
    tensor: &Tensor<'_>,
    stream: Option<&Stream>,
    shape: Option<Vec<usize>>,
) -> PyResult<Option<Array>> {
    let array = lend_with_storage(tensor, || storage_of(tensor))?;
    let reshape =
        |mut it: Array| shape.is_none_or(|to| it.reshape(to.into()).is_ok()).then_some(it);
    Ok(array.filter(|it| it.layout.gpu == stream.map(|stream| stream.index)).and_then(reshape))
}

/// The memory of a plain tensor on any device, for a caller that may have its `storage` already.
pub fn lend_with_storage<'py>(
    tensor: &Tensor<'py>,
    storage: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Option<Array>> {
    let py = tensor.py();
    let torch = Torch::get(py)?;
    let class = tensor.get_type_ptr().cast();
    if !torch.plain_classes.iter().any(|plain| plain.as_ptr() == class)
        || tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
    {
        return Ok(None);
    }
    let borrow = || {
        let mut array = Array::borrow(&torch.to_dlpack.bind(py).call1((tensor,))?)?;
        if !array.is_plain() {
            return Ok(None);
        }
        // The storage stays alive even if someone assigns to the tensor's `.data`.
        array.owner = Some(storage()?.unbind());
        Ok::<_, PyErr>(Some(array))
    };
    borrow().or_else(|error| {
        // DLPack lacks the tensor's layout, its device or its type.
        let is_unfit = error.is_instance_of::<PyBufferError>(py)
            || error.is_instance_of::<PyRuntimeError>(py)
            || error.is_instance_of::<PyValueError>(py);
        if is_unfit { Ok(None) } else { Err(error) }
    })
}

pub fn storage_of<'py>(tensor: &Tensor<'py>) -> PyResult<Bound<'py, PyAny>> {
    tensor.call_method0(intern!(tensor.py(), "untyped_storage"))
}

/// Lends the tensors of one call. `None` unless all are plain, and no two overlap.
#[pyfunction]
#[pyo3(signature = (tensors, stream, shapes, /))]
pub fn lend_all_plain<'py>(
    py: Python<'py>,
    tensors: Vec<Tensor<'py>>,
    stream: Option<&Stream>,
    shapes: Option<Vec<Vec<usize>>>,
) -> PyResult<Option<Bound<'py, PyList>>> {
    let mut shapes = shapes.into_iter().flatten();
    let arrays = PyList::empty(py);
    for tensor in &tensors {
        let Some(array) = lend_plain(tensor, stream, shapes.next())? else { return Ok(None) };
        arrays.append(array)?;
    }
    Ok(overlapping(&arrays).is_empty().then_some(arrays))
}

/// Stands for one array of the `shape` that has all elements of the tensors. Unless it `is_read`, it only
/// takes a result. `None` unless all tensors are plain, on the host and of one type.
#[pyfunction]
#[pyo3(signature = (tensors, shape, is_read, /))]
pub fn stage_plain(
    tensors: Vec<Tensor<'_>>,
    shape: Vec<usize>,
    is_read: bool,
) -> PyResult<Option<Staged>> {
    let mut parts = Vec::with_capacity(tensors.len());
    for tensor in &tensors {
        let Some(array) = lend_plain(tensor, None, None)? else { return Ok(None) };
        parts.push(Py::new(tensor.py(), array)?);
    }
    let staged = Staged::of_parts(parts, shape.into(), is_read);
    if staged.is_some() && !is_read {
        tensors.iter().try_for_each(mark_overwritten)?;
    }
    Ok(staged)
}

/// Makes a backward pass fail that needs the tensor's old values, as any operator in place does.
#[pyfunction]
#[pyo3(signature = (tensor, /))]
pub fn mark_overwritten(tensor: &Tensor<'_>) -> PyResult<()> {
    let py = tensor.py();
    let torch = Torch::get(py)?;
    let increment = torch.increment_version.bind(py);
    if torch.increments_lists {
        increment.call1(((tensor,),))?;
    } else if !tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
        increment.call1((tensor,))?;
    }
    Ok(())
}

/// Lends a tensor that has been made like a plain one, and that nobody else has yet.
pub(super) fn lend_new(tensor: &Tensor<'_>) -> PyResult<Array> {
    let mut array =
        Array::borrow(&Torch::get(tensor.py())?.to_dlpack.bind(tensor.py()).call1((tensor,))?)?;
    array.owner = array.layout.gpu.map(|_| tensor.clone().unbind());
    Ok(array)
}

/// A tensor that owns a result in host memory.
pub fn tensor_of(
    py: Python<'_>,
    storage: Storage,
    dtype: DType,
    shape: &Shape,
) -> PyResult<Py<PyAny>> {
    Torch::get(py)?.from_dlpack.call1(py, (Bytes::new(storage).typed(dtype, shape),))
}
