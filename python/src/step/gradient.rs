//! Lets the machine reach the tensors of gradients. What every step does runs here. The rarer arithmetic is
//! in the subclass of [`Gradient`] in `ringfuse/torch/_optim/gradient.py`.

use std::collections::VecDeque;

use foldhash::HashMap;
use parking_lot::Mutex;
use pyo3::call::PyCallArgs;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyWeakrefReference};
use ringfuse::training::step::{GradientId, Layout, Receipt, Tensors, View};

use crate::array::Array;
use crate::call::Stream;
use crate::error::Raised;
use crate::torch::{Torch, is_shared, lend_with_storage, mark_overwritten, storage_of, stream_of};

type Tensor<'py> = Bound<'py, PyAny>;
type Weak = Py<PyWeakrefReference>;

/// The tensors of one parameter's gradient. It does not keep the parameter alive.
#[pyclass(frozen, subclass, module = "ringfuse._native")]
pub struct Gradient {
    parameter: Weak,
    /// No Python code runs under this lock, so no tensor is dropped under it.
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    /// The tensor that is in flight, which nothing but the engine may touch.
    sent: Option<Py<PyAny>>,
    /// Whether autograd has last found no gradient to add to.
    was_absent: bool,
    /// Whether the gradient has ever had to be sent by Python. It then mostly has to again.
    needs_python: bool,
    /// On a GPU, the stream on which autograd has last added to the gradient, until that is sent.
    stream: Option<Py<Stream>>,
    latest: Option<Seen>,
    /// The reduced tensor, and its version. PyTorch raises a version at each change in place.
    reduced: Option<(Weak, i64)>,
}

/// The tensor that the parameter has last been seen to have. Each question to PyTorch takes time.
struct Seen {
    tensor: Weak,
    layout: Layout,
    /// Whether autograd has made the tensor, and nothing has yet checked that its memory is its own.
    is_new: bool,
}

#[pymethods]
impl Gradient {
    #[new]
    fn new(parameter: &Tensor<'_>) -> PyResult<Self> {
        Ok(Self { parameter: weak(parameter)?, notes: Mutex::default() })
    }

    /// `None` once the program has dropped the parameter.
    fn parameter<'py>(&self, py: Python<'py>) -> PyResult<Option<Tensor<'py>>> {
        let parameter = self.parameter.bind(py).upgrade();
        if let Some(parameter) = &parameter {
            // Only C++ may have held the tensor, and PyTorch must know that Python now keeps it too.
            parameter.call_method0(intern!(py, "_fix_weakref"))?;
        }
        Ok(parameter)
    }

    fn grad<'py>(&self, py: Python<'py>) -> PyResult<Option<Tensor<'py>>> {
        self.parameter.bind(py).upgrade().map_or(Ok(None), |parameter| grad_of(&parameter))
    }

    #[getter]
    fn sent(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.notes.lock().sent.as_ref().map(|sent| sent.clone_ref(py))
    }

    /// Notes that the gradient, which must exist, is about to be sent. Returns it, and the tensor to send.
    ///
    /// A reduction overwrites what it sends, so a gradient whose memory the script may have given to others
    /// is sent as a copy.
    fn take<'py>(&self, py: Python<'py>) -> PyResult<(Tensor<'py>, Tensor<'py>)> {
        let grad = self.grad(py)?.into_pyobject(py)?;
        let (grad, is_own) = self.unshare(grad)?;
        self.note_sent(&grad);
        let needs_copy = !is_own && self.is_shared(&grad)?;
        let sent = if needs_copy { grad.call_method0(intern!(py, "clone"))? } else { grad.clone() };
        Ok((grad, sent))
    }
}

impl Gradient {
    /// [`take`](Self::take) for a plain gradient that has its memory to itself. `None` for any other.
    pub fn take_plain(&self, py: Python<'_>) -> PyResult<Option<Array>> {
        self.order_current_stream(py)?;
        let needs_python = self.notes.lock().needs_python;
        let Some(grad) = self.grad(py)?.filter(|_| !needs_python) else { return Ok(None) };
        if self.layout_of(&grad)? != Layout::Dense {
            return Ok(None);
        }
        let storage = storage_of(&grad)?;
        if is_shared(&grad, &storage)? {
            return Ok(None);
        }
        let Some(array) = lend_with_storage(&grad, || Ok(storage))? else {
            self.notes.lock().needs_python = true;
            return Ok(None);
        };
        // No graph can have saved a tensor that autograd has only just made, and that nothing else holds.
        if !self.take_if_new() {
            mark_overwritten(&grad)?;
        }
        self.note_sent(&grad);
        Ok(Some(array))
    }

    /// A gradient is mostly sent from the hook of a later one, which autograd may run on another stream.
    pub fn order_current_stream(&self, py: Python<'_>) -> PyResult<()> {
        let stream = self.notes.lock().stream.take();
        stream.map_or(Ok(()), |it| it.get().order_current(py).map_err(|why| why.exception(py)))
    }

    pub fn before_accumulation(&self, py: Python<'_>) -> PyResult<Option<View>> {
        let view = self.look(py)?;
        self.notes.lock().was_absent = view.is_none();
        Ok(view)
    }

    pub fn after_accumulation(&self, parameter: &Tensor<'_>) -> PyResult<()> {
        let stream = stream_of(parameter)?;
        let was_absent = {
            let mut notes = self.notes.lock();
            notes.stream = stream;
            notes.was_absent
        };
        if was_absent && let Some(grad) = grad_of(parameter)? {
            self.see(&grad, true)?;
        }
        Ok(())
    }

    fn see(&self, grad: &Tensor<'_>, is_new: bool) -> PyResult<Layout> {
        let mut layout = Layout::Dense;
        if grad.getattr(intern!(grad.py(), "is_sparse"))?.is_truthy()? {
            let dimensions: u8 = grad.call_method0(intern!(grad.py(), "sparse_dim"))?.extract()?;
            layout = Layout::Sparse { dimensions: dimensions.max(1) };
        }
        let seen = Seen { tensor: weak(grad)?, layout, is_new };
        self.notes.lock().latest = Some(seen);
        Ok(layout)
    }

    /// Afterwards, `grad` is the latest tensor.
    fn layout_of(&self, grad: &Tensor<'_>) -> PyResult<Layout> {
        let is_known = |seen: &&Seen| refers_to(&seen.tensor, grad);
        let known = self.notes.lock().latest.as_ref().filter(is_known).map(|seen| seen.layout);
        known.map_or_else(|| self.see(grad, false), Ok)
    }

    fn take_if_new(&self) -> bool {
        self.notes.lock().latest.as_mut().is_some_and(|seen| std::mem::take(&mut seen.is_new))
    }

    fn note_sent(&self, grad: &Tensor<'_>) {
        let earlier = self.notes.lock().sent.replace(grad.clone().unbind());
        drop(earlier);
    }

    fn is_shared(&self, grad: &Tensor<'_>) -> PyResult<bool> {
        Ok(self.layout_of(grad)? == Layout::Dense && is_shared(grad, &storage_of(grad)?)?)
    }

    /// Gives a gradient that autograd has made its own memory. Returns the gradient, and whether it is such.
    fn unshare<'py>(&self, grad: Tensor<'py>) -> PyResult<(Tensor<'py>, bool)> {
        let py = grad.py();
        self.layout_of(&grad)?;
        let is_new = self.take_if_new();
        if !(is_new && self.is_shared(&grad)?) {
            return Ok((grad, is_new));
        }
        let own = grad.call_method0(intern!(py, "clone"))?;
        self.parameter(py)?.into_pyobject(py)?.setattr(intern!(py, "grad"), &own)?;
        Ok((own, true))
    }

    fn look(&self, py: Python<'_>) -> PyResult<Option<View>> {
        let Some(grad) = self.grad(py)? else { return Ok(None) };
        let noted = match &self.notes.lock().reduced {
            Some((reduced, version)) if refers_to(reduced, &grad) => Some(*version),
            _ => None,
        };
        let is_changed = noted.is_none() || noted != Some(version_of(&grad)?);
        Ok(Some(View { layout: self.layout_of(&grad)?, is_changed }))
    }

    fn note_version(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(grad) = self.grad(py)? {
            let (grad, _) = self.unshare(grad)?;
            let reduced = (weak(&grad)?, version_of(&grad)?);
            self.notes.lock().reduced = Some(reduced);
        }
        Ok(())
    }
}

fn grad_of<'py>(parameter: &Tensor<'py>) -> PyResult<Option<Tensor<'py>>> {
    Ok(Some(parameter.getattr(intern!(parameter.py(), "grad"))?).filter(|grad| !grad.is_none()))
}

fn version_of(tensor: &Tensor<'_>) -> PyResult<i64> {
    tensor.getattr(intern!(tensor.py(), "_version"))?.extract()
}

fn weak(tensor: &Tensor<'_>) -> PyResult<Weak> {
    PyWeakrefReference::new(tensor).map(Bound::unbind)
}

fn refers_to(weak: &Weak, tensor: &Tensor<'_>) -> bool {
    weak.bind(tensor.py()).upgrade().is_some_and(|it| it.is(tensor))
}

pub struct Gradients<'a, 'py> {
    pub py: Python<'py>,
    pub objects: &'a HashMap<GradientId, Py<Gradient>>,
    /// The results of the reduction that is ending, one for each of its gradients. It is empty after a
    /// failure, and if the results are in the tensors that were sent.
    pub results: VecDeque<Py<PyAny>>,
}

impl<'py> Gradients<'_, 'py> {
    fn call(
        &self,
        id: GradientId,
        method: &Bound<'py, PyString>,
        arguments: impl PyCallArgs<'py>,
    ) -> Result<Bound<'py, PyAny>, Raised> {
        let call = || self.objects[&id].bind(self.py).call_method1(method, arguments);
        Ok(Torch::get(self.py)?.outside_graphs(self.py, call)?)
    }
}

impl Tensors for Gradients<'_, '_> {
    type Error = Raised;

    fn look(&mut self, id: GradientId) -> Result<Option<View>, Raised> {
        Ok(self.objects[&id].get().look(self.py)?)
    }

    fn is_frozen(&mut self, id: GradientId) -> Result<bool, Raised> {
        // A group may still list a parameter that the machine has long forgotten.
        let Some(gradient) = self.objects.get(&id) else { return Ok(true) };
        let Some(parameter) = gradient.get().parameter(self.py)? else { return Ok(true) };
        Ok(!parameter.getattr(intern!(self.py, "requires_grad"))?.is_truthy()?)
    }

    fn is_zero(&mut self, id: GradientId) -> Result<bool, Raised> {
        Ok(self.call(id, intern!(self.py, "is_zero"), ())?.is_truthy()?)
    }

    fn note_version(&mut self, id: GradientId) -> Result<(), Raised> {
        Ok(self.objects[&id].get().note_version(self.py)?)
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
        let gradient = self.objects[&id].get();
        let sent = gradient.notes.lock().sent.take();
        let (Receipt::Keep { share }, Some(sent)) = (receipt, sent) else { return Ok(()) };
        let result = result.as_ref().unwrap_or(&sent);
        if !(result.is(&sent) && gradient.grad(self.py)?.is_some_and(|grad| grad.is(&sent))) {
            self.call(id, intern!(self.py, "receive"), (&sent, result, share))?;
        }
        Ok(())
    }

    fn checksum(&mut self, ids: &[GradientId]) -> Result<u64, Raised> {
        let Some(&first) = ids.first() else { return Ok(0) };
        let all: Vec<_> = ids.iter().map(|id| &self.objects[id]).collect();
        let checksum: i64 = self.call(first, intern!(self.py, "checksum"), (all,))?.extract()?;
        Ok(checksum.cast_unsigned())
    }
}
