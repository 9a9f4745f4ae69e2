//! The process's one machine, with the Python objects that its ids stand for.
//!
//! Autograd has a thread for each device, so the state has a lock. The lock is held while Python does a
//! little arithmetic for the machine, but never while a collective starts or is waited for.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use parking_lot::{Mutex, ReentrantMutex};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use ringfuse::training::step::{FlightId, GradientId, Machine, OptimizerId, SetId};

use super::gradient::{Gradient, Gradients};
use super::members::{Members, set_id};
use crate::call::InPlace;
use crate::error::Raised;

/// The lock is reentrant only so that a thread that comes back gets an error, and does not hang.
static STATE: LazyLock<ReentrantMutex<RefCell<State>>> = LazyLock::new(Default::default);
/// Python may free an object while this very thread has the state, so the machine hears of it later.
static DROPPED: Mutex<Vec<Dropped>> = Mutex::new(Vec::new());
/// Spares the lock. Like that, it is used only under the GIL.
static HAS_DROPPED: AtomicBool = AtomicBool::new(false);

pub enum Dropped {
    Gradient(GradientId),
    Optimizer(OptimizerId),
}

impl Dropped {
    pub fn report(self) {
        DROPPED.lock().push(self);
        HAS_DROPPED.store(true, Relaxed);
    }
}

fn take_dropped() -> Vec<Dropped> {
    HAS_DROPPED.store(false, Relaxed);
    std::mem::take(&mut *DROPPED.lock())
}

/// How to wait for a reduction.
pub enum Wait {
    /// The result replaces the gradient that was sent.
    InPlace(InPlace),
    /// This function waits, and returns a tensor for each gradient.
    Python(Py<PyAny>),
}

impl Wait {
    pub fn finish(&mut self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        match self {
            Self::InPlace(call) => call.wait(py).map(|()| Vec::new()),
            Self::Python(wait) => wait.call0(py)?.extract(py),
        }
    }
}

#[derive(Default)]
pub struct State {
    pub machine: Machine,
    pub gradients: HashMap<GradientId, Py<Gradient>>,
    /// The stub's `Reducer` of each optimizer.
    pub reducers: HashMap<OptimizerId, Py<PyAny>>,
    /// The options of the optimizers whose plain gradients need no work of Python's.
    pub plain_options: HashMap<OptimizerId, ringfuse::ReduceOptions>,
    pub process_sets: HashMap<SetId, Py<PyAny>>,
    /// For each reduction in flight, how to wait for it, or why it could not be started.
    pub waits: HashMap<FlightId, PyResult<Wait>>,
    /// For each set, the lock of the thread that makes its status rounds.
    pub round_locks: HashMap<SetId, Arc<ReentrantMutex<()>>>,
    /// Autograd's number for the backward pass that has last come to a parameter.
    pub latest_task: Option<i64>,
    /// Whether anything has been dropped since the machine last collected its garbage.
    has_garbage: bool,
}

/// Runs `body` with the state.
pub fn with_state<R>(
    py: Python<'_>,
    body: impl FnOnce(&mut State) -> Result<R, Raised>,
) -> PyResult<R> {
    let guard = loop {
        match STATE.try_lock() {
            Some(guard) => break guard,
            // The thread that has the lock may need the GIL before it can give the lock up.
            None => py.detach(|| drop(STATE.lock())),
        }
    };
    let mut state = guard.try_borrow_mut().map_err(|_| {
        PyRuntimeError::new_err(
            "a signal's handler or a finalizer cannot use an optimizer while it has interrupted one",
        )
    })?;
    let dropped = if HAS_DROPPED.load(Relaxed) { take_dropped() } else { Vec::new() };
    for each in dropped {
        state.has_garbage = true;
        match each {
            Dropped::Gradient(id) => state.machine.drop_gradient(id),
            Dropped::Optimizer(id) => state.machine.drop_optimizer(id),
        }
    }
    body(&mut state).map_err(PyErr::from)
}

/// Runs `body` with the machine and the gradients.
pub fn with_machine<'py, R>(
    py: Python<'py>,
    body: impl FnOnce(&mut Machine, &mut Gradients<'_, 'py>) -> Result<R, Raised>,
) -> PyResult<R> {
    with_state(py, |state| {
        let (machine, mut gradients) = state.split(py);
        body(machine, &mut gradients)
    })
}

impl State {
    pub fn split<'py>(&mut self, py: Python<'py>) -> (&mut Machine, Gradients<'_, 'py>) {
        (&mut self.machine, Gradients { py, objects: &self.gradients, results: VecDeque::new() })
    }

    pub fn add_process_set(&mut self, py: Python<'_>, process_set: &Py<PyAny>) -> SetId {
        let id = set_id(process_set);
        self.process_sets.entry(id).or_insert_with(|| process_set.clone_ref(py));
        id
    }

    /// Tells the machine which ranks a process set has now.
    pub fn follow(&mut self, py: Python<'_>, set: &Members) -> Result<(), Raised> {
        let id = self.add_process_set(py, &set.process_set);
        let (machine, mut gradients) = self.split(py);
        for flight in machine.set_members(id, set.members, &mut gradients)? {
            self.waits.remove(&flight);
        }
        Ok(())
    }

    /// Tells the machine that this rank is in these process sets, and in no others.
    pub fn follow_all(&mut self, py: Python<'_>, sets: &[Py<Members>]) -> Result<(), Raised> {
        self.machine.leave_all_sets();
        sets.iter().try_for_each(|set| self.follow(py, set.get()))
    }

    pub fn collect_garbage(&mut self) {
        if !std::mem::take(&mut self.has_garbage) {
            return;
        }
        let (gradients, optimizers) = self.machine.collect_garbage();
        for id in gradients {
            self.gradients.remove(&id);
        }
        for id in optimizers {
            self.reducers.remove(&id);
            self.plain_options.remove(&id);
        }
    }
}
