//! The arrays of one call, and the copies that stand in for those which the engine cannot use as they are.

use pyo3::prelude::*;
use pyo3::types::PyList;
use ringfuse::erased::{self, DType, Location, RawTensor};
use smallvec::SmallVec;

use crate::array::{Array, Footprint};

/// Stands for the arrays that it `covers`, such as a strided one or the parts of a list.
///
/// `load()` returns a contiguous `Array`. It runs when the call is submitted, and so after the earlier
/// calls on those arrays. If the call has written to that array, `store` then gets its `owner`.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct Staged {
    covers: Vec<Py<Array>>,
    load: Py<PyAny>,
    store: Option<Py<PyAny>>,
}

#[pymethods]
impl Staged {
    #[new]
    #[pyo3(signature = (covers, load, store = None))]
    fn new(covers: Vec<Py<Array>>, load: Py<PyAny>, store: Option<Py<PyAny>>) -> Self {
        Self { covers, load, store }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    /// An input that the result replaces.
    InPlace,
    /// The root's array in a broadcast. The engine takes it as one in place, but never changes it.
    Broadcast,
    Output,
    /// The engine never sees it, but the function that makes the call's result writes to it.
    WrittenByFinish,
}

enum Memory {
    Lent(Py<Array>),
    Staged(Py<Staged>),
}

pub struct Operand {
    memory: Memory,
    pub role: Role,
}

impl Operand {
    fn new(object: Bound<'_, PyAny>, role: Role) -> PyResult<Self> {
        let memory = if let Ok(array) = object.cast_exact::<Array>() {
            Memory::Lent(array.clone().unbind())
        } else if let Ok(staged) = object.cast_exact::<Staged>() {
            Memory::Staged(staged.clone().unbind())
        } else {
            Memory::Lent(Py::new(object.py(), Array::borrow(&object)?)?)
        };
        Ok(Self { memory, role })
    }

    pub fn is_written(&self) -> bool {
        self.role != Role::Input
    }

    fn covers(&self) -> &[Py<Array>] {
        match &self.memory {
            Memory::Lent(array) => std::slice::from_ref(array),
            Memory::Staged(staged) => &staged.get().covers,
        }
    }
}

/// For each operand that the engine sees, the array that it works on.
pub type Loaded = SmallVec<[Py<Array>; 2]>;

/// The inputs come first, then the outputs, and then what the engine does not see.
#[derive(Default)]
pub struct Operands(SmallVec<[Operand; 2]>);

impl Operands {
    pub fn add(&mut self, objects: &Bound<'_, PyList>, role: Role) -> PyResult<()> {
        for object in objects {
            self.0.push(Operand::new(object, role)?);
        }
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Operand> {
        self.0.iter()
    }

    /// The caller's memory that the call uses, and whether it writes there.
    pub fn uses(&self) -> impl Iterator<Item = (Footprint, bool)> {
        self.iter().flat_map(|operand| {
            let footprints = operand.covers().iter().filter_map(|array| array.get().footprint());
            footprints.map(|footprint| (footprint, operand.is_written()))
        })
    }

    pub fn load(&self, py: Python<'_>) -> PyResult<Loaded> {
        let load = |operand: &Operand| match &operand.memory {
            Memory::Lent(array) => Ok(array.clone_ref(py)),
            Memory::Staged(staged) => Ok(staged.get().load.bind(py).call0()?.cast_into()?.unbind()),
        };
        self.iter().filter(|operand| operand.role != Role::WrittenByFinish).map(load).collect()
    }

    /// Copies the results from the staged arrays to the caller's own.
    pub fn store(&self, py: Python<'_>, loaded: &Loaded) -> PyResult<()> {
        // The operands that are not loaded come last, so the others line up with their arrays.
        for (operand, array) in self.iter().zip(loaded) {
            if let Memory::Staged(staged) = &operand.memory
                && let Some(store) = &staged.get().store
                && matches!(operand.role, Role::InPlace | Role::Output)
            {
                store.call1(py, (&array.get().owner,))?;
            }
        }
        Ok(())
    }
}

/// The indices of the operands to stage, so that a call can write to each of them.
#[pyfunction]
pub fn overlapping(operands: &Bound<'_, PyList>) -> Vec<usize> {
    let as_bytes = |operand: Bound<'_, PyAny>| {
        let footprint = operand.cast_exact::<Array>().ok().and_then(|it| it.get().footprint());
        let bounds = footprint.map_or(0..0, |footprint| footprint.bounds());
        let start = std::ptr::without_provenance_mut(bounds.start);
        // SAFETY: the tensor goes into no call. Only its address and its length are compared.
        unsafe { RawTensor::new(DType::U8, &[bounds.len()], start, Location::Host, true) }
    };
    erased::overlapping(&Vec::from_iter(operands.iter().map(as_bytes)))
}
