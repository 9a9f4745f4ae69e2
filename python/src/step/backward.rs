//! What autograd's hooks call: one hook for each parameter, and one object for each backward pass.

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfuse::training::step::{DueSets, GradientId, Pass};

use super::driver::{start_all, synchronize};
use super::members::Members;
use super::state::{Dropped, with_machine, with_state};

/// Stands for one parameter in the machine. It must live exactly as long as the parameter.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct GradientHook(pub GradientId);

#[pymethods]
impl GradientHook {
    /// `arrays` must keep neither the parameter nor this hook alive.
    #[new]
    fn new(py: Python<'_>, arrays: Py<PyAny>) -> PyResult<Self> {
        with_state(py, |state| {
            let id = state.machine.add_gradient();
            state.gradients.insert(id, arrays);
            Ok(Self(id))
        })
    }

    /// `task` is autograd's number for the backward pass.
    fn before_accumulation(&self, py: Python<'_>, task: i64) -> PyResult<()> {
        with_state(py, |state| {
            let is_new_pass = state.latest_task.replace(task) != Some(task);
            let (machine, mut gradients) = state.split(py);
            if is_new_pass {
                machine.look_for_changes(&mut gradients)?;
            }
            machine.before_accumulation(self.0, &mut gradients)
        })
    }

    /// Sends the gradients that are ready.
    fn after_accumulation(&self, py: Python<'_>, running: &BackwardPass) -> PyResult<()> {
        let ready = with_machine(py, |machine, gradients| {
            running.pass.lock().add(machine, self.0, gradients)
        })?;
        start_all(py, ready)
    }
}

impl Drop for GradientHook {
    fn drop(&mut self) {
        Dropped::Gradient(self.0).report();
    }
}

/// Its locks are taken only within `with_state`, or while no Python code can run, so none ever waits.
#[pyclass(frozen, weakref, module = "ringfuse._native")]
pub struct BackwardPass {
    pass: Mutex<Pass>,
    due: Mutex<DueSets>,
    sets: Vec<Py<Members>>,
}

#[pymethods]
impl BackwardPass {
    /// `sets` are all process sets that this rank is in.
    #[new]
    fn new(py: Python<'_>, sets: Vec<Py<Members>>) -> PyResult<Self> {
        with_state(py, |state| state.follow_all(py, &sets))?;
        Ok(Self { pass: Mutex::default(), due: Mutex::default(), sets })
    }

    /// Makes a pass that this one has called a part of it.
    fn absorb(&self, py: Python<'_>, inner: &Self) -> PyResult<()> {
        with_state(py, |_| {
            let inner = std::mem::take(&mut *inner.pass.lock());
            self.pass.lock().absorb(inner);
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

    /// Counts the pass. Returns whether it has gradients to `reduce` with other ranks.
    fn end(&self, py: Python<'_>) -> PyResult<bool> {
        with_machine(py, |machine, gradients| {
            let pass = std::mem::take(&mut *self.pass.lock());
            let due = pass.end(machine, gradients)?;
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
