//! The arrays of one call, and the copies that stand in for those which the engine cannot use as they are.

use pyo3::prelude::*;
use pyo3::types::PyList;
use ringfuse::erased::{self, DType, Location, RawTensor, Shape};
use smallvec::SmallVec;

use crate::array::{Array, Footprint};

/// Stands for the arrays that it `covers`, such as a strided one or the parts of a list.
///
/// `load()` returns a contiguous `Array`. It runs when the call is submitted, and so after the earlier
/// calls on those arrays. If the call has written to that array, `store` then gets its `owner`.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct Staged {
    covers: Vec<Py<Array>>,
    copier: Copier,
}

enum Copier {
    Python {
        load: Py<PyAny>,
        store: Option<Py<PyAny>>,
    },
    /// The arrays are plain and of one type, and make up one of this shape.
    Plain {
        shape: Shape,
        is_read: bool,
    },
}

#[pymethods]
impl Staged {
    #[new]
    #[pyo3(signature = (covers, load, store = None))]
    fn new(covers: Vec<Py<Array>>, load: Py<PyAny>, store: Option<Py<PyAny>>) -> Self {
        Self { covers, copier: Copier::Python { load, store } }
    }
}

impl Staged {
    /// `None` unless there are `parts`, which must be plain, and they have one type.
    pub fn of_parts(parts: Vec<Py<Array>>, shape: Shape, is_read: bool) -> Option<Self> {
        let dtype = parts.first()?.get().layout.element.dtype;
        let is_of_one_type = parts.iter().all(|part| part.get().layout.element.dtype == dtype);
        is_of_one_type.then_some(Self { covers: parts, copier: Copier::Plain { shape, is_read } })
    }

    fn load(&self, py: Python<'_>) -> PyResult<Py<Array>> {
        match &self.copier {
            Copier::Python { load, .. } => Ok(load.bind(py).call0()?.cast_into()?.unbind()),
            Copier::Plain { shape, is_read } => {
                Py::new(py, Array::joined(&self.covers, shape.clone(), *is_read)?)
            }
        }
    }

    fn store(&self, py: Python<'_>, loaded: &Array) -> PyResult<()> {
        match &self.copier {
            Copier::Python { store: Some(store), .. } => {
                store.call1(py, (&loaded.owner,)).map(drop)
            }
            Copier::Python { store: None, .. } => Ok(()),
            Copier::Plain { .. } => loaded.split_into(&self.covers),
        }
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

    pub fn push(&mut self, array: Py<Array>, role: Role) {
        self.0.push(Operand { memory: Memory::Lent(array), role });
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

    pub fn has_staged(&self) -> bool {
        self.iter().any(|operand| matches!(operand.memory, Memory::Staged(_)))
    }

    pub fn load(&self, py: Python<'_>) -> PyResult<Loaded> {
        let load = |operand: &Operand| match &operand.memory {
            Memory::Lent(array) => Ok(array.clone_ref(py)),
            Memory::Staged(staged) => staged.get().load(py),
        };
        self.iter().filter(|operand| operand.role != Role::WrittenByFinish).map(load).collect()
    }

    /// Copies the results from the staged arrays to the caller's own. Returns whether there are any.
    pub fn store(&self, py: Python<'_>, loaded: &Loaded) -> PyResult<bool> {
        let mut has_copied = false;
        // The operands that are not loaded come last, so the others line up with their arrays.
        for (operand, array) in self.iter().zip(loaded) {
            if let Memory::Staged(staged) = &operand.memory
                && matches!(operand.role, Role::InPlace | Role::Output)
            {
                staged.get().store(py, array.get())?;
                has_copied = true;
            }
        }
        Ok(has_copied)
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
