//! What one of Python's optimizers tells the machine.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringfuse::training::step::{OptimizerId, Settings, Step, Synchronization, Weighting};

use super::backward::GradientHook;
use super::driver::synchronize;
use super::members::Members;
use super::state::{Dropped, with_machine, with_state};
use super::verification::{Replica, Verification};
use crate::options::{ReduceOp, ReduceOptions};

type Hooks<'py> = Vec<Bound<'py, GradientHook>>;

/// Stands for one optimizer in the machine. It must live exactly as long as the optimizer.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct OptimizerState(OptimizerId);

#[pymethods]
impl OptimizerState {
    /// `reducer` must not keep this alive. `op` is `None` if the optimizer steps on this rank's own
    /// gradients. One that `makes_dense` gets dense gradients in place of sparse ones. With
    /// `plain_options`, a plain gradient is sent without the reducer.
    #[new]
    fn new(
        py: Python<'_>,
        reducer: Py<PyAny>,
        process_set: Py<PyAny>,
        op: Option<ReduceOp>,
        makes_dense: bool,
        plain_options: Option<&ReduceOptions>,
    ) -> PyResult<Self> {
        let weighting = op.map(|op| match op {
            ReduceOp::Sum => Weighting::Sum,
            ReduceOp::Average => Weighting::Average,
            _ => Weighting::Neutral,
        });
        with_state(py, |state| {
            state.collect_garbage();
            let set = state.add_process_set(py, &process_set);
            let settings = Settings { set, weighting, passes_per_step: 1, makes_dense };
            let id = state.machine.add_optimizer(settings);
            state.reducers.insert(id, reducer);
            state.plain_options.extend(plain_options.map(|options| (id, options.0)));
            Ok(Self(id))
        })
    }

    #[getter]
    fn passes_per_step(&self, py: Python<'_>) -> PyResult<u64> {
        with_state(py, |state| Ok(state.machine.settings(self.0).passes_per_step))
    }

    #[setter]
    fn set_passes_per_step(&self, given: Bound<'_, PyAny>) -> PyResult<()> {
        let Ok(passes @ 1..) = given.extract::<u64>() else {
            let why = format!("backward_passes_per_step must be at least 1, not {given:?}");
            return Err(PyValueError::new_err(why));
        };
        with_state(given.py(), |state| {
            state.machine.settings(self.0).passes_per_step = passes;
            Ok(())
        })
    }

    /// Gives the optimizer these parameters, which the ranks will match by their names.
    fn set_parameters(&self, py: Python<'_>, hooks: Hooks<'_>, names: Vec<String>) -> PyResult<()> {
        let named: Vec<_> = hooks.iter().map(|hook| hook.get().id).zip(names).collect();
        with_state(py, |state| {
            state.machine.set_gradients(self.0, &named);
            Ok(())
        })
    }

    /// Makes the gradients of these parameters travel together.
    fn add_group(&self, py: Python<'_>, hooks: Hooks<'_>) -> PyResult<()> {
        let group: Vec<_> = hooks.iter().map(|hook| hook.get().id).collect();
        with_state(py, |state| {
            state.machine.add_group(self.0, &group);
            Ok(())
        })
    }

    /// Says that the program uses the optimizer, which makes it the owner of its gradients.
    fn claim(&self, py: Python<'_>) -> PyResult<()> {
        with_state(py, |state| {
            state.machine.claim(self.0);
            Ok(())
        })
    }

    /// Returns when all ranks have the same gradients for the optimizer's parameters, and have verified
    /// their replicas. With `can_check_later` it may instead return true, and the next verification must then
    /// cover the gradients.
    fn synchronize(
        &self,
        set: &Members,
        verification: &Verification,
        replica: Replica<'_>,
        can_check_later: bool,
    ) -> PyResult<bool> {
        let py = replica.py();
        let fingerprint = verification.fingerprint(set, &replica)?;
        let looks_for_hidden_changes = verification.is_first_step();
        let step =
            Step { fingerprint, looks_for_hidden_changes, can_check_later, ..Step::default() };
        let mut rounds = with_state(py, |state| {
            state.follow(py, set)?;
            Ok(Synchronization::of_step(&state.machine, self.0, step))
        })?;
        synchronize(py, &mut rounds, set)?;
        verification.conclude(set, &replica, rounds.totals().do_fingerprints_differ)?;
        Ok(rounds.totals().is_unchecked)
    }

    fn after_step(&self, py: Python<'_>) -> PyResult<()> {
        with_machine(py, |machine, gradients| machine.end_step(self.0, gradients))
    }

    /// Says that the optimizer is about to zero its gradients.
    fn before_clearing(&self, py: Python<'_>) -> PyResult<()> {
        with_machine(py, |machine, gradients| machine.clear(self.0, gradients))
    }

    fn after_clearing(&self, py: Python<'_>) -> PyResult<()> {
        with_machine(py, |machine, gradients| machine.note_local_versions(gradients))
    }
}

impl Drop for OptimizerState {
    fn drop(&mut self) {
        Dropped::Optimizer(self.0).report();
    }
}

/// The reducers of the optimizers that own these parameters now, each once, in the parameters' order.
/// `sets` are all process sets that this rank is in.
#[pyfunction]
pub fn active_reducers(
    py: Python<'_>,
    hooks: Hooks<'_>,
    sets: Vec<Py<Members>>,
) -> PyResult<Vec<Py<PyAny>>> {
    with_state(py, |state| {
        state.follow_all(py, &sets)?;
        let mut owners = Vec::new();
        for owner in hooks.iter().filter_map(|hook| state.machine.active_owner(hook.get().id)) {
            if !owners.contains(&owner) {
                owners.push(owner);
            }
        }
        Ok(owners.iter().map(|owner| state.reducers[owner].clone_ref(py)).collect())
    })
}
