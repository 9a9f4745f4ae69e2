//! Carries out what the machine decides: status rounds, and the starts and ends of reductions.

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use ringfuse::erased::{Call, Kind};
use ringfuse::training::step::{Action, FlightId, Layout, Reduction, SetId, Synchronization};

use super::members::Members;
use super::state::{State, Wait, with_machine, with_state};
use crate::call::InPlace;
use crate::error::{ErrorKind, Failure};
use crate::torch::{Torch, current_stream};
use crate::waiting::SIGNAL_INTERVAL;

const NAME_PREFIX: &str = "gradient of ";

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
                start_all(py, to_start, may_send_plain(py)?.then_some(set).into_iter())?;
                wait_for_all(py, rounds.set(), to_wait)?;
                with_machine(py, |machine, gradients| rounds.handle_reduced(machine, gradients))?
            }
            Action::Done => return Ok(()),
        };
    }
}

/// The other ranks start all their reductions, so this rank must too, even after an error. Such an error
/// comes from the wait for its reduction. Only an interrupt is raised here, after the last start.
///
/// `plain_on` has the process sets on which this thread [`may_send_plain`] gradients.
pub fn start_all<'a>(
    py: Python<'_>,
    reductions: Vec<Reduction>,
    plain_on: impl Iterator<Item = &'a Members> + Clone,
) -> PyResult<()> {
    let mut interrupt = None;
    for reduction in reductions {
        let set = plain_on.clone().find(|set| set.id() == reduction.set);
        let wait = start(py, &reduction, set).map_err(|error| {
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

/// Whether a reducer's `start` would do nothing for a plain gradient but send it.
pub fn may_send_plain(py: Python<'_>) -> PyResult<bool> {
    let torch = Torch::get(py)?;
    Ok(torch.is_eager(py)? && !torch.is_profiling(py)?)
}

fn start(py: Python<'_>, reduction: &Reduction, plain_on: Option<&Members>) -> PyResult<Wait> {
    if let Some(set) = plain_on
        && let Some(call) = start_plain(py, reduction, set)?
    {
        return Ok(Wait::InPlace(call));
    }
    let (reducer, gradients, process_set) = with_state(py, |state| {
        let gradients = reduction.gradients.iter().map(|id| state.gradients[id].clone_ref(py));
        Ok((
            state.reducers[&reduction.optimizer].clone_ref(py),
            gradients.collect::<Vec<_>>(),
            state.process_sets[&reduction.set].clone_ref(py),
        ))
    })?;
    gradients.iter().try_for_each(|gradient| gradient.get().order_current_stream(py))?;
    let sparse_dimensions = match reduction.layout {
        Layout::Sparse { dimensions } => Some(dimensions),
        Layout::Dense => None,
    };
    let name = [NAME_PREFIX, &reduction.name].concat();
    let arguments = (gradients, sparse_dimensions, name, process_set);
    reducer.call_method1(py, intern!(py, "start"), arguments).map(Wait::Python)
}

/// Makes the request that the reducer would make for one plain gradient. `None` leaves that to the reducer.
fn start_plain(py: Python<'_>, reduction: &Reduction, set: &Members) -> PyResult<Option<InPlace>> {
    let (&[id], Layout::Dense) = (&reduction.gradients[..], reduction.layout) else {
        return Ok(None);
    };
    let take = |state: &mut State| {
        let Some(&options) = state.plain_options.get(&reduction.optimizer) else { return Ok(None) };
        Ok(state.gradients[&id].get().take_plain(py)?.map(|array| (options, array)))
    };
    // The reducer meets any error again, and then fails the round on all ranks.
    let (Ok(comm), Ok(Some((options, array)))) = (set.comm(py), with_state(py, take)) else {
        return Ok(None);
    };
    let name = ["allreduce.", NAME_PREFIX, &reduction.name].concat();
    let stream = array.layout.gpu.map(|device| current_stream(py, device)).transpose()?;
    InPlace::start(py, comm, Call::new(&name, Kind::Allreduce(options)), array, stream)
}

/// Waits for all, even after an error. An interrupt leaves the rest in flight, to be waited for next time.
fn wait_for_all(py: Python<'_>, set: SetId, flights: Vec<FlightId>) -> PyResult<()> {
    let mut failure = None;
    // The last gradient to be sent is the last to arrive, so this order blocks only once.
    for flight in flights.into_iter().rev() {
        let wait = with_state(py, |state| Ok(state.waits.remove(&flight)))?;
        let has_started = matches!(wait, Some(Ok(_)));
        let results = match wait {
            Some(Ok(mut wait)) => match wait.finish(py) {
                Err(error) if is_interrupt(py, &error) => {
                    with_state(py, |state| Ok(state.waits.insert(flight, Ok(wait))))?;
                    with_machine(py, |machine, gradients| machine.stop_waiting(set, gradients))?;
                    return Err(error);
                }
                results => results,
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
