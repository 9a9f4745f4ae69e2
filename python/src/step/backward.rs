//! What autograd's hooks call: one hook for each parameter, and one object for each backward pass.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use ringfuse::training::step::{DueSets, GradientId, Machine, Pass, Reduction};

use super::driver::{may_send_plain, start_all, synchronize};
use super::gradient::{Gradient, Gradients};
use super::members::Members;
use super::state::{Dropped, with_machine, with_state};
use crate::error::Raised;
use crate::torch::Torch;

/// The `BackwardPass` that has last had a gradient, with autograd's number for it. The lock is taken only
/// under the GIL.
static LATEST_PASS: Mutex<Option<(i64, Py<PyWeakrefReference>)>> = Mutex::new(None);

/// Stands for one parameter in the machine. It must live exactly as long as the parameter.
///
/// Autograd calls it after it has added to the parameter's gradient.
#[pyclass(frozen, weakref, module = "ringfuse._native")]
pub struct GradientHook {
    pub id: GradientId,
    gradient: Py<Gradient>,
    /// About the size of the gradient.
    bytes: usize,
    find_pass: Py<PyAny>,
}

#[pymethods]
impl GradientHook {
    /// Keeps PyTorch from warning that a parameter is saved without its hooks.
    #[classattr]
    #[pyo3(name = "__torch_unserializable__")]
    const IS_UNSERIALIZABLE: bool = true;

    /// `find_pass` gets the hook and its parameter for the first gradient of a backward pass, and returns that
    /// pass. It may instead call `add_to` itself and return `None`, and is then asked for the next gradient too.
    #[new]
    fn new(
        py: Python<'_>,
        gradient: Py<Gradient>,
        bytes: usize,
        find_pass: Py<PyAny>,
    ) -> PyResult<Self> {
        with_state(py, |state| {
            let id = state.machine.add_gradient();
            state.gradients.insert(id, gradient.clone_ref(py));
            Ok(Self { id, gradient, bytes, find_pass })
        })
    }

    fn __call__(this: &Bound<'_, Self>, parameter: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, hook) = (this.py(), this.get());
        let torch = Torch::get(py)?;
        hook.gradient.get().after_accumulation(parameter)?;
        let task = torch.graph_task(py)?;
        let latest =
            LATEST_PASS.lock().as_ref().filter(|it| it.0 == task).map(|it| it.1.clone_ref(py));
        let running = match latest.and_then(|running| running.bind(py).upgrade()) {
            Some(running) => running,
            None => {
                let find = || hook.find_pass.bind(py).call1((this, parameter));
                let running = torch.outside_graphs(py, find)?;
                if running.is_none() {
                    return Ok(());
                }
                let weak = PyWeakrefReference::new(&running)?.unbind();
                *LATEST_PASS.lock() = Some((task, weak));
                running
            }
        };
        hook.add_to(py, running.cast::<BackwardPass>()?.get())
    }

    /// Adds the gradient to the pass, and sends the earlier ones if they are large enough together.
    fn add_to(&self, py: Python<'_>, running: &BackwardPass) -> PyResult<()> {
        let sends = running.unsent_bytes.load(Relaxed) >= running.bytes_per_send;
        if sends {
            running.unsent_bytes.store(0, Relaxed);
        }
        running.note_unsent(self.bytes);
        running.start(py, |machine, gradients, ready| {
            let mut pass = running.pass.lock();
            pass.add(machine, self.id, gradients)?;
            if sends { pass.send(machine, gradients, ready) } else { Ok(()) }
        })
    }
}

/// What autograd calls before it adds to a parameter's gradient.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct IncomingGradientHook(Py<GradientHook>);

#[pymethods]
impl IncomingGradientHook {
    #[classattr]
    #[pyo3(name = "__torch_unserializable__")]
    const IS_UNSERIALIZABLE: bool = true;

    #[new]
    fn new(hook: Py<GradientHook>) -> Self {
        Self(hook)
    }

    fn __call__(&self, incoming: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, hook) = (incoming.py(), self.0.get());
        let task = Torch::get(py)?.graph_task(py)?;
        with_state(py, |state| {
            let is_new_pass = state.latest_task.replace(task) != Some(task);
            let (machine, mut gradients) = state.split(py);
            if is_new_pass {
                machine.look_for_changes(&mut gradients)?;
            }
            let view = hook.gradient.get().before_accumulation(py)?;
            machine.before_accumulation(hook.id, view, &mut gradients)
        })
    }
}

impl Drop for GradientHook {
    fn drop(&mut self) {
        Dropped::Gradient(self.id).report();
    }
}

/// Its locks are taken only within `with_state`, or while no Python code can run, so none ever waits.
#[pyclass(frozen, weakref, module = "ringfuse._native")]
pub struct BackwardPass {
    pass: Mutex<Pass>,
    due: Mutex<DueSets>,
    sets: Vec<Py<Members>>,
    may_send_plain: bool,
    bytes_per_send: usize,
    /// The size of the gradients that have come since the pass has last sent any.
    unsent_bytes: AtomicUsize,
}

impl BackwardPass {
    fn note_unsent(&self, bytes: usize) {
        self.unsent_bytes.store(self.unsent_bytes.load(Relaxed).saturating_add(bytes), Relaxed);
    }

    /// Starts the reductions that `decide` adds to its list, even if it then fails.
    fn start<R>(
        &self,
        py: Python<'_>,
        decide: impl FnOnce(
            &mut Machine,
            &mut Gradients<'_, '_>,
            &mut Vec<Reduction>,
        ) -> Result<R, Raised>,
    ) -> PyResult<R> {
        let mut ready = Vec::new();
        let decided = with_machine(py, |machine, gradients| decide(machine, gradients, &mut ready));
        let sets = self.sets.iter().map(Py::get).filter(|_| self.may_send_plain);
        start_all(py, ready, sets).and(decided)
    }
}

#[pymethods]
impl BackwardPass {
    /// `sets` are all process sets that this rank is in. Gradients wait until they have `bytes_per_send` together.
    #[new]
    fn new(py: Python<'_>, sets: Vec<Py<Members>>, bytes_per_send: usize) -> PyResult<Self> {
        with_state(py, |state| state.follow_all(py, &sets))?;
        let may_send_plain = may_send_plain(py)?;
        Ok(Self {
            pass: Mutex::default(),
            due: Mutex::default(),
            sets,
            may_send_plain,
            bytes_per_send,
            unsent_bytes: 0.into(),
        })
    }

    /// Makes a pass that this one has called a part of it.
    fn absorb(&self, py: Python<'_>, inner: &Self) -> PyResult<()> {
        with_state(py, |state| {
            self.note_unsent(inner.unsent_bytes.swap(0, Relaxed));
            let inner = std::mem::take(&mut *inner.pass.lock());
            self.pass.lock().absorb(&mut state.machine, inner);
            Ok(())
        })
    }

    /// The reducers of the optimizers that the pass has reached.
    fn reducers(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        with_state(py, |state| {
            let pass = self.pass.lock();
            let reducers = pass.optimizers().filter_map(|id| state.reducers.get(&id));
            Ok(reducers.map(|reducer| reducer.clone_ref(py)).collect())
        })
    }

    /// Sends the last gradients, and counts the pass. Returns whether it has gradients to `reduce` with other
    /// ranks.
    fn end(&self, py: Python<'_>) -> PyResult<bool> {
        self.start(py, |machine, gradients, ready| {
            let pass = std::mem::take(&mut *self.pass.lock());
            let due = pass.end(machine, gradients, ready)?;
            let is_due = !due.is_empty();
            *self.due.lock() = due;
            Ok(is_due)
        })
    }

    /// Returns when the gradients of the pass are reduced, on all process sets.
    fn reduce(&self, py: Python<'_>) -> PyResult<()> {
        let mut due = std::mem::take(&mut *self.due.lock());
        let mut previous = None;
        while let Some(mut rounds) =
            with_state(py, |state| Ok(due.next(&state.machine, previous.as_ref())))?
        {
            // A set that a hook has added during the pass is left to the step.
            if let Some(set) = self.sets.iter().map(Py::get).find(|set| set.id() == rounds.set()) {
                synchronize(py, &mut rounds, set)?;
            }
            previous = Some(rounds);
        }
        Ok(())
    }
}
