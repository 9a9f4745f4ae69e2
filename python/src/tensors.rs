//! Turns the addresses and shapes that Python gives into tensors for the engine.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ringfuse::cuda::AllocatorStream;
use ringfuse::cuda::cudarc::driver::CudaContext;
use ringfuse::erased::{self, DType, Kind, Location, RawTensor, RawTensors};

use crate::allocator::PythonAllocator;
use crate::error::{HorovodInternalError, exception};
use crate::shared;

/// The name of a tensor's element type, its address and its shape. A type that the engine lacks is
/// written as in `complex f32` or `bool as u8`.
///
/// The package's Python code vouches that the tensor is contiguous and aligned, and keeps it alive.
/// Users are told to leave a tensor alone while it is in flight.
pub type Tensor = (PyBackedStr, usize, Vec<usize>);

/// The tensors of one call on the communicator's `rank`. A call whose result has the shape of its input
/// overwrites each input that has no output.
pub fn raw_tensors(
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    location: &Location,
    kind: Kind,
    rank: usize,
) -> PyResult<RawTensors<'static>> {
    let keeps_shape = kind.keeps_shape();
    let raw = |(dtype, address, mut shape): Tensor, is_writable| {
        // A complex number travels as its two parts. A scalar stays one where the collective needs
        // rows, so that the engine refuses it.
        let part = dtype.strip_prefix("complex ");
        let (alias, carrier) = dtype.split_once(" as ").unzip();
        shape.extend(part.filter(|_| keeps_shape || !shape.is_empty()).map(|_| 2));
        let dtype = element_type(part.or(carrier).unwrap_or(&dtype))?;
        let start = std::ptr::with_exposed_provenance_mut(address);
        let location = match location {
            Location::Host => shared::location_of(address),
            device => device.clone(),
        };
        // SAFETY: see `Tensor`.
        let tensor = unsafe { RawTensor::new(dtype, &shape, start, location, is_writable) };
        PyResult::Ok(match alias {
            Some(alias) => tensor.with_alias(alias),
            None => tensor,
        })
    };
    let mut outputs = outputs.into_iter();
    let with_output = |input| match outputs.next() {
        Some(output) if matches!(kind, Kind::Scatter { .. }) => {
            Ok(raw(output, true)?.with_input(raw(input, false)?))
        }
        Some(output) => Ok(raw(input, false)?.with_output(raw(output, true)?)),
        None => raw(input, keeps_shape && kind.has_result_on(rank)),
    };
    inputs.into_iter().map(with_output).collect()
}

/// The indices of the tensors to replace by copies, so that an in-place call writes no byte twice.
#[pyfunction]
pub fn overlapping(tensors: Vec<Tensor>) -> PyResult<Vec<usize>> {
    // Only the addresses are compared, so the location and the kind of in-place call do not matter.
    Ok(erased::overlapping(&raw_tensors(
        tensors,
        Vec::new(),
        &Location::Host,
        Kind::Broadcast { root: 0 },
        0,
    )?))
}

fn element_type(name: &str) -> PyResult<DType> {
    use DType::*;
    let all = [F32, F16, Bf16, F64, I8, I16, I32, I64, U8, U16, U32, U64];
    let names = ["f32", "f16", "bf16", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"];
    let found = names.iter().position(|&known| known == name).map(|index| all[index]);
    found.ok_or_else(|| PyValueError::new_err(format!("there is no element type {name}")))
}

/// The location of tensors on `device`, from the handle of their PyTorch stream.
pub fn on_gpu((device, stream, allocate): (usize, usize, Py<PyAny>)) -> PyResult<Location> {
    static CONTEXTS: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());
    let failed = |why| HorovodInternalError::new_err(format!("CUDA has failed: {why}"));
    let context = match CONTEXTS.lock().entry(device) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(new) => {
            // This fails with an explanation if there is no driver, where cudarc would panic.
            ringfuse::cuda::device_count().map_err(exception)?;
            new.insert(CudaContext::new(device).map_err(failed)?).clone()
        }
    };
    // SAFETY: the stream belongs to the device's primary context, and PyTorch never destroys a stream.
    let stream = unsafe { context.wrap_borrowed_stream(stream as _) };
    let allocator = Box::new(PythonAllocator(allocate));
    Ok(Location::Device(Arc::new(AllocatorStream { stream, allocator })))
}
