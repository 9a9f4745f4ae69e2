//! Starts a call after the earlier calls whose memory it conflicts with.
//!
//! A call that matches by name makes its caller wait for those. In a communicator that keeps order, the
//! call is *deferred* instead: a background thread submits it later, and later calls queue behind it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

use super::completer::{Completer, Task};
use super::handle::Handle;
use super::operands::Operands;
use super::order::{Order, Queue};
use super::request::{Finish, Operation, Request};
use super::round::Match;
use crate::error::{ErrorKind, Failure};
use crate::options::CallOptions;
use crate::waiting::Deadline;

/// How often a deferred call looks whether its deadline has changed.
const DEADLINE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default)]
pub struct Timeouts {
    /// For a deferral, and for the wait for a send or a receive.
    pub of_waits: Option<Duration>,
    /// For a collective in the engine. Without this, only the job's stall timeout applies.
    pub of_collectives: Option<Duration>,
}

/// The calls of one communicator.
pub struct Calls {
    pub comm: Arc<ringfuse::Communicator>,
    pub timeouts: Mutex<Timeouts>,
    pub order: Option<Order>,
}

impl Calls {
    pub fn new(comm: Arc<ringfuse::Communicator>, order: Option<Order>) -> Self {
        Self { comm, timeouts: Mutex::default(), order }
    }

    /// The call takes its round even if this fails.
    pub fn start<'py>(
        &self,
        py: Python<'py>,
        mut request: Request,
    ) -> PyResult<Bound<'py, Handle>> {
        let transfer = request.operation.transfer();
        if let Some(numbering) = self.order.as_ref().and_then(|order| order.numbering.as_ref()) {
            numbering.renumber(&mut request.operation);
        }
        let conflicts = Handle::conflicts(py, &request.operands);
        let queue = self.order.as_ref().map(|order| order.queue_of(&request.operation));
        let behind = queue.as_ref().and_then(|queue| queue.latest_deferred(py));
        let may_block = queue.is_none();
        let is_free = match have_ended(py, &conflicts, may_block) {
            Ok(have_ended) => have_ended && behind.is_none(),
            Err(interrupt) => return Err(self.refuse_request(py, request, interrupt)),
        };
        let options = request.options.clone_ref(py);
        // A caller that waits at once, with nothing before it, needs neither a place nor claims.
        let is_first = is_free && queue.as_ref().is_none_or(Queue::is_settled);
        let is_blocking = options.get().will_wait && is_first;
        let waits_for_end = is_blocking && (queue.is_none() || options.get().stream.is_none());
        let queue = if is_blocking { None } else { queue };
        let timeouts = *self.timeouts.lock();
        let is_transfer = transfer.is_some();

        let place = queue.as_ref().map(|queue| queue.next_place());
        let once_awaited = timeouts.of_waits.filter(|_| is_transfer);
        let mut handle =
            Handle::new(self.comm.clone(), options, transfer, place, is_blocking, once_awaited);
        if let (Operation::Barrier { .. }, Some(order)) = (&request.operation, &self.order) {
            handle.calls_on_gpus = order.calls_on_gpus(py);
        }
        if let Some(timeout) = timeouts.of_collectives.filter(|_| !is_transfer) {
            handle.limit_time(timeout);
        }
        let handle = Bound::new(py, handle)?;
        if matches!(request.operation, Operation::Refusal { .. }) {
            handle.get().mark_reported();
        }
        if !is_free {
            let queue = queue.expect("only a call that keeps order is deferred");
            queue.add(&handle);
            Handle::claim(&handle, Some(&request.operands));
            if let Some(timeout) = timeouts.of_waits.filter(|_| !is_transfer) {
                handle.get().limit_deferral(timeout);
            }
            defer(&handle, request, conflicts, behind);
            return Ok(handle);
        }
        if let Err((_, failure)) = submit(&handle, request, &conflicts, waits_for_end) {
            if let Some(order) = self.order.as_ref().filter(|_| failure.is_about_ranks()) {
                order.told.note(Some(&failure));
            }
            return Err(failure.exception(py));
        }
        // A small call may have ended already, and then needs neither a place nor a background thread. One that
        // matches by name has neither anyway, and keeps its name until the program has seen its end.
        if queue.is_some() && handle.get().has_succeeded(py)? {
            return Ok(handle);
        }
        Handle::ask_engine_to_notify(&handle);
        // The submission may run Python code, and so a signal's handler. That must not find the call yet,
        // since it would wait for its own thread.
        if let Some(queue) = queue {
            queue.add(&handle);
            Handle::claim(&handle, None);
        }
        Ok(handle)
    }

    /// Takes the round of a call that has raised `error`, in its place in the order.
    pub fn refuse(&self, py: Python<'_>, round: Match, options: Py<CallOptions>, error: &PyErr) {
        let operation = Operation::refusal(py, round, error);
        let refusal =
            Request { operation, operands: Operands::default(), options, finish: Finish::Usual };
        // A refusal ends in an error like any other call that has failed.
        let _ = self.start(py, refusal);
    }

    /// Returns the error.
    pub fn refuse_request(&self, py: Python<'_>, request: Request, error: PyErr) -> PyErr {
        self.refuse(py, request.round(), request.options, &error);
        error
    }
}

/// Waits for the calls that a new call on these operands would conflict with.
pub fn wait_until_free(py: Python<'_>, operands: &Operands) -> PyResult<()> {
    let conflicts = Handle::conflicts(py, operands);
    have_ended(py, &conflicts, true)?;
    go_after(py, &conflicts).map_err(|failure| failure.exception(py))
}

fn have_ended(py: Python<'_>, calls: &[Py<Handle>], may_block: bool) -> PyResult<bool> {
    for call in calls {
        let deadline = if may_block { Deadline::NEVER } else { Deadline::now() };
        if !call.get().ends_by(py, deadline)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// If the memory lacks the result of one of these calls, the next call on it must fail too.
fn go_after(py: Python<'_>, ended: &[Py<Handle>]) -> Result<(), Failure> {
    const PREFIX: &str = "an earlier call on the same memory has failed: ";
    for call in ended.iter().map(Py::get) {
        call.order_current_stream(py)?;
        if let Some(failure) = call.failure() {
            call.mark_reported();
            let cause = failure.message(py);
            let message = format!("{PREFIX}{}", cause.trim_start_matches(PREFIX));
            return Err(Failure::Library(ErrorKind::Mismatch, message));
        }
    }
    Ok(())
}

/// The `conflicts` must have ended. A failure gives the request back.
#[allow(clippy::result_large_err)]
fn submit(
    handle: &Bound<'_, Handle>,
    request: Request,
    conflicts: &[Py<Handle>],
    waits_for_end: bool,
) -> Result<(), (Request, Failure)> {
    let py = handle.py();
    let call = handle.get();
    let submitted = match go_after(py, conflicts) {
        Ok(()) => request.submit(py, &call.comm, waits_for_end),
        Err(failure) => Err(request.refuse(py, &call.comm, failure)),
    };
    match submitted {
        Ok(submitted) => {
            Handle::run(handle, request, submitted);
            Ok(())
        }
        Err(failure) => Err((request, timeout_before(py, call).unwrap_or(failure))),
    }
}

/// The timeout of an earlier call has ended the communicator, and is the better explanation.
fn timeout_before(py: Python<'_>, call: &Handle) -> Option<Failure> {
    call.earlier(py).iter().find_map(|earlier| match &*earlier.get().failure()? {
        Failure::Library(kind @ ErrorKind::Stalled, why) => {
            Some(Failure::Library(*kind, why.clone()))
        }
        _ => None,
    })
}

fn defer(
    handle: &Bound<'_, Handle>,
    request: Request,
    conflicts: Vec<Py<Handle>>,
    behind: Option<Py<Handle>>,
) {
    let deferred = handle.clone().unbind();
    let charge = ringfuse::erased::charge(&handle.get().comm);
    let task: Task = Box::new(move |py| {
        let (call, _charge) = (deferred.get(), charge);
        let failed = match wait_in_background(py, call, &conflicts) {
            Ok(()) => {
                let failed = submit(deferred.bind(py), request, &conflicts, false).err();
                Handle::ask_engine_to_notify(deferred.bind(py));
                failed
            }
            Err(failure) => {
                // This rank can no longer keep its place in the order, so it leaves.
                ringfuse::erased::leave(&call.comm, Some(&failure.message(py)));
                Some((request, failure))
            }
        };
        failed.map_or(Ok(()), |(request, failure)| call.end(py, request, Err(failure)))
    });
    match behind {
        Some(behind) => behind.get().after_submission(handle.py(), task),
        None => Completer::get(handle.py()).run(task),
    }
}

fn wait_in_background(
    py: Python<'_>,
    call: &Handle,
    conflicts: &[Py<Handle>],
) -> Result<(), Failure> {
    call.use_own_stream(py)?;
    for earlier in conflicts.iter().map(Py::get) {
        earlier.begin_timeout(py);
        while !earlier.ends_by(py, Deadline::after(DEADLINE_INTERVAL))? {
            if call.deferral().is_some_and(Deadline::has_passed) {
                let title = call.title();
                let why =
                    format!("the {title} has timed out behind an earlier call on the same memory");
                return Err(Failure::Library(ErrorKind::Stalled, why));
            }
        }
    }
    Ok(())
}
