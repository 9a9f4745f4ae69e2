//! Carries out what the machine decides: status rounds, and the starts and ends of reductions.

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use ringfuse::training::step::{Action, FlightId, Layout, Reduction, SetId, Synchronization};

use super::members::Members;
use super::state::{with_machine, with_state};
use crate::error::{ErrorKind, Failure};
use crate::waiting::SIGNAL_INTERVAL;

/// Returns when the ranks of the set agree. One thread at a time makes the rounds of a set.
pub fn synchronize(py: Python<'_>, rounds: &mut Synchronization, set: &Members) -> PyResult<()> {
    let id = rounds.set();
    let lock = with_state(py, |state| Ok(state.round_locks.entry(id).or_default().clone()))?;
    let _turn = loop {
        if let Some(turn) = lock.try_lock() {
            break turn;
        }
        py.detach(|| drop(lock.try_lock_for(SIGNAL_INTERVAL)));
        py.check_signals()?;
    };
    let set_in_rounds = |it| with_state(py, |state| Ok(state.machine.set_in_rounds(id, it)));
    let was_in_rounds = set_in_rounds(true)?;
    let result = make_rounds(py, rounds, set);
    set_in_rounds(was_in_rounds).and(result)
}

fn make_rounds(py: Python<'_>, rounds: &mut Synchronization, set: &Members) -> PyResult<()> {
    let mut action = with_machine(py, |machine, gradients| rounds.start(machine, gradients))?;
    loop {
        action = match action {
            Action::Say(statement) => {
                let heard = set.say(py, &statement)?;
                with_machine(py, |machine, gradients| {
                    rounds.handle_heard(machine, &heard, gradients)
                })?
            }
            Action::Reduce { to_start, to_wait } => {
                start_all(py, to_start)?;
                wait_for_all(py, rounds.set(), to_wait)?;
                with_machine(py, |machine, gradients| rounds.handle_reduced(machine, gradients))?
            }
            Action::Done => return Ok(()),
        };
    }
}

/// The other ranks start all their reductions, so this rank must too, even after an error. Such an error
/// comes from the wait for its reduction. Only an interrupt is raised here, after the last start.
pub fn start_all(py: Python<'_>, reductions: impl IntoIterator<Item = Reduction>) -> PyResult<()> {
    let mut interrupt = None;
    for reduction in reductions {
        let wait = start(py, &reduction).map_err(|error| {
            if !is_interrupt(py, &error) {
                return error;
            }
            interrupt = Some(error);
            let why = format!("a signal has interrupted the sending of {:?}", reduction.name);
            Failure::Library(ErrorKind::Mismatch, why).exception(py)
        });
        with_state(py, |state| Ok(state.waits.insert(reduction.flight, wait)))?;
    }
    interrupt.map_or(Ok(()), Err)
}

fn start(py: Python<'_>, reduction: &Reduction) -> PyResult<Py<PyAny>> {
    let (reducer, gradients, process_set) = with_state(py, |state| {
        let gradients = reduction.gradients.iter().map(|id| state.gradients[id].clone_ref(py));
        Ok((
            state.reducers[&reduction.optimizer].clone_ref(py),
            gradients.collect::<Vec<_>>(),
            state.process_sets[&reduction.set].clone_ref(py),
        ))
    })?;
    let sparse_dimensions = match reduction.layout {
        Layout::Sparse { dimensions } => Some(dimensions),
        Layout::Dense => None,
    };
    let name = format!("gradient of {}", reduction.name);
    reducer.call_method1(
        py,
        intern!(py, "start"),
        (gradients, sparse_dimensions, name, process_set),
    )
}

/// Waits for all, even after an error. An interrupt leaves the rest in flight, to be waited for next time.
fn wait_for_all(py: Python<'_>, set: SetId, flights: Vec<FlightId>) -> PyResult<()> {
    let mut failure = None;
    // The last gradient to be sent is the last to arrive, so this order blocks only once.
    for flight in flights.into_iter().rev() {
        let wait = with_state(py, |state| Ok(state.waits.remove(&flight)))?;
        let has_started = matches!(wait, Some(Ok(_)));
        let results: PyResult<Vec<Py<PyAny>>> = match wait {
            Some(Ok(wait)) => match wait.call0(py) {
                Err(error) if is_interrupt(py, &error) => {
                    with_state(py, |state| Ok(state.waits.insert(flight, Ok(wait))))?;
                    with_machine(py, |machine, gradients| machine.stop_waiting(set, gradients))?;
                    return Err(error);
                }
                results => results.and_then(|results| results.extract(py)),
            },
            Some(Err(error)) => Err(error),
            // A signal's handler has made a step of its own meanwhile, which has ended the flight. Or
            // another thread is still starting it, and will wait for it.
            None => continue,
        };
        with_machine(py, |machine, gradients| {
            let has_succeeded = results.is_ok();
            match results {
                Ok(results) => gradients.results = results.into(),
                // The program has given up the backward pass in which this start has failed.
                Err(_) if !has_started && machine.is_discarded(set, flight) => {}
                Err(error) => failure = Some(error),
            }
            machine.end_flight(set, flight, has_succeeded, gradients)
        })?;
    }
    failure.map_or(Ok(()), Err)
}

fn is_interrupt(py: Python<'_>, error: &PyErr) -> bool {
    !error.is_instance_of::<PyException>(py)
}
