//! Lets the machine reach the arrays of gradients, which are Python's.

use std::collections::{HashMap, VecDeque};

use pyo3::call::PyCallArgs;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use ringfuse::training::step::{GradientId, Layout, Receipt, Tensors, View};

use crate::error::Raised;

/// What Python sees of a gradient that exists.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct GradientView(View);

#[pymethods]
impl GradientView {
    /// `sparse_dimensions` is `None` for a dense gradient.
    #[new]
    fn new(sparse_dimensions: Option<u8>, is_changed: bool) -> Self {
        let layout = match sparse_dimensions {
            Some(dimensions) => Layout::Sparse { dimensions: dimensions.max(1) },
            None => Layout::Dense,
        };
        Self(View { layout, is_changed })
    }
}

/// The stub's `GradientArrays` of each gradient.
pub struct Gradients<'a, 'py> {
    pub py: Python<'py>,
    pub objects: &'a HashMap<GradientId, Py<PyAny>>,
    /// The results of the reduction that is ending, one for each of its gradients. Empty after a failure.
    pub results: VecDeque<Py<PyAny>>,
}

impl<'py> Gradients<'_, 'py> {
    fn call(
        &self,
        id: GradientId,
        method: &Bound<'py, PyString>,
        arguments: impl PyCallArgs<'py>,
    ) -> Result<Bound<'py, PyAny>, Raised> {
        Ok(self.objects[&id].bind(self.py).call_method1(method, arguments)?)
    }
}

impl Tensors for Gradients<'_, '_> {
    type Error = Raised;

    fn look(&mut self, id: GradientId) -> Result<Option<View>, Raised> {
        let view = self.call(id, intern!(self.py, "look"), ())?;
        if view.is_none() {
            return Ok(None);
        }
        Ok(Some(view.cast::<GradientView>().map_err(PyErr::from)?.get().0))
    }

    fn is_frozen(&mut self, id: GradientId) -> Result<bool, Raised> {
        // A group may still list a parameter that the machine has long forgotten.
        if !self.objects.contains_key(&id) {
            return Ok(true);
        }
        Ok(self.call(id, intern!(self.py, "is_frozen"), ())?.is_truthy()?)
    }

    fn is_zero(&mut self, id: GradientId) -> Result<bool, Raised> {
        Ok(self.call(id, intern!(self.py, "is_zero"), ())?.is_truthy()?)
    }

    fn note_version(&mut self, id: GradientId) -> Result<(), Raised> {
        self.call(id, intern!(self.py, "note_version"), ()).map(drop)
    }

    fn scale(&mut self, id: GradientId, share: f64) -> Result<(), Raised> {
        self.call(id, intern!(self.py, "scale"), (share,)).map(drop)
    }

    fn note_excess(&mut self, id: GradientId, factor: Option<f64>) -> Result<(), Raised> {
        self.call(id, intern!(self.py, "note_excess"), (factor,)).map(drop)
    }

    fn subtract_excess(&mut self, id: GradientId) -> Result<(), Raised> {
        self.call(id, intern!(self.py, "subtract_excess"), ()).map(drop)
    }

    fn take_off(&mut self, id: GradientId, leaves_zeros: bool) -> Result<(), Raised> {
        self.call(id, intern!(self.py, "take_off"), (leaves_zeros,)).map(drop)
    }

    fn receive(&mut self, id: GradientId, receipt: Receipt) -> Result<(), Raised> {
        let result = self.results.pop_front();
        let share = match receipt {
            Receipt::Keep { share } => Some(share),
            Receipt::Discard => None,
        };
        self.call(id, intern!(self.py, "receive"), (result, share)).map(drop)
    }

    fn checksum(&mut self, ids: &[GradientId]) -> Result<u64, Raised> {
        let Some(&first) = ids.first() else { return Ok(0) };
        let all: Vec<_> = ids.iter().map(|id| &self.objects[id]).collect();
        let checksum: i64 = self.call(first, intern!(self.py, "checksum"), (all,))?.extract()?;
        Ok(checksum.cast_unsigned())
    }
}
