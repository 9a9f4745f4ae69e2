//! One call, from its start to its end.
//!
//! A call is *ready* when its result can be taken from the engine: at its end or, for an asynchronous call
//! on a GPU, at its launch. Any number of threads may wait for it. The first to find it ready *finishes*
//! it. The call is *settled* once it has ended well, or once the program has been told of its error. Until
//! then it keeps its claims on memory, and its place in its communicator's order.
//!
//! No Python code runs while a lock is held here, not even a destructor. So a signal's handler may make
//! calls, and wait for any but the one whose finishing it has interrupted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicUsize, fence};
use std::task::{Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use ringfuse::erased::{self, Kind, Progress};
use smallvec::SmallVec;

use super::claims::{Claims, Key};
use super::completer::{Completer, Task};
use super::operands::Operands;
use super::request::{Finished, Request, Submitted};
use super::turns::Turns;
use super::unawaited::{self, Watched};
use crate::array::Array;
use crate::error::{ErrorKind, Failure};
use crate::options::CallOptions;
use crate::waiting::{Deadline, wait_until};

/// The claims of all calls in this process. The lock is taken only under the GIL.
static CLAIMS: Mutex<Claims<Py<Handle>>> = Mutex::new(Claims::new());

/// The calls of one communicator that are not settled, by their numbers.
pub type Unsettled = Mutex<BTreeMap<u64, Py<Handle>>>;

/// A call's place in a communicator that keeps order.
pub struct Place {
    pub calls: Arc<Unsettled>,
    pub number: u64,
    /// `None` for a send or a receive, for which later calls and callbacks do not wait.
    pub turns: Option<Arc<Turns>>,
}

/// When a background thread finishes a call for which no thread is waiting.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Urgency {
    Never,
    Late,
    AtEnd,
    /// On a GPU, a stream of its own then waits for the end.
    WhenReady,
}

#[pyclass(frozen, module = "ringfuse._native")]
pub struct Handle {
    /// Keeps this rank in the process set, which the program may remove before it waits.
    pub(super) comm: Arc<ringfuse::Communicator>,
    pub(super) options: Py<CallOptions>,
    pub(super) place: Option<Place>,
    /// `None` for a collective.
    pub(super) transfer: Option<Kind>,
    /// Whether the caller waits at once, and will not wait again after an interrupt.
    pub(super) is_blocking: bool,
    /// For a group's barrier, the earlier collectives on GPUs. A wait for it is a wait for their end too.
    pub(super) calls_on_gpus: Option<Vec<Py<Self>>>,
    state: Mutex<State>,
    stage_changed: Condvar,
    /// How many threads are waiting in the engine, and will finish the call.
    waiters: AtomicUsize,
}

#[expect(clippy::large_enum_variant, reason = "a box would be one more allocation for each call")]
enum Stage {
    /// Not yet submitted. It may stay so until the deadline.
    Deferred(Deadline),
    Running(Request, Submitted),
    Finishing(ThreadId),
    Ended(Result<Finished, Arc<Failure>>),
}

struct State {
    stage: Stage,
    urgency: Urgency,
    /// What to give to the engine when the call is submitted.
    timeout: Option<Duration>,
    /// A receive may be started long before its send, so a transfer's timeout begins only with a wait.
    timeout_once_awaited: Option<Duration>,
    is_reported: bool,
    claims: SmallVec<[Key; 2]>,
    /// A failed call keeps its memory while it claims it, or else a new array could inherit the error.
    memory: Option<Operands>,
    after_submission: Vec<Task>,
    after_end: Vec<Task>,
    /// These run on the thread that ends the call.
    listeners: Vec<Py<PyAny>>,
}

/// # Starting
impl Handle {
    pub(super) fn new(
        comm: Arc<ringfuse::Communicator>,
        options: Py<CallOptions>,
        transfer: Option<Kind>,
        place: Option<Place>,
        is_blocking: bool,
        timeout_once_awaited: Option<Duration>,
    ) -> Self {
        let state = State {
            stage: Stage::Deferred(Deadline::NEVER),
            urgency: if place.is_some() { Urgency::Late } else { Urgency::Never },
            timeout: None,
            timeout_once_awaited,
            is_reported: false,
            claims: SmallVec::new(),
            memory: None,
            after_submission: Vec::new(),
            after_end: Vec::new(),
            listeners: Vec::new(),
        };
        let state = Mutex::new(state);
        let waiters = AtomicUsize::new(0);
        Self {
            comm,
            options,
            transfer,
            place,
            is_blocking,
            calls_on_gpus: None,
            state,
            stage_changed: Condvar::new(),
            waiters,
        }
    }

    /// The calls that write what a new call would use, or that read what it would write.
    pub(super) fn conflicts(py: Python<'_>, operands: &Operands) -> Vec<Py<Self>> {
        let claims = CLAIMS.lock();
        let mut calls = Vec::new();
        if !claims.is_empty() {
            for (footprint, is_written) in operands.uses() {
                calls.extend(claims.conflicts(&footprint, is_written).map(|it| it.clone_ref(py)));
            }
        }
        calls
    }

    /// Whether a call that writes to the array would have conflicts.
    pub(super) fn is_claimed(array: &Array) -> bool {
        let claims = CLAIMS.lock();
        !claims.is_empty()
            && array.footprint().is_some_and(|it| claims.conflicts(&it, true).next().is_some())
    }

    /// Makes later calls on this memory go after this one. It must itself go after its `conflicts`.
    pub(super) fn claim(this: &Bound<'_, Self>, deferred: Option<&Operands>) {
        // This comes first, so that these calls are dropped after the locks.
        let mut superseded = Vec::new();
        if matches!(this.get().state.lock().stage, Stage::Ended(Ok(_))) {
            return;
        }
        if this.get().is_watched() {
            unawaited::watch(std::ptr::from_ref(this.get()).addr(), this.clone().unbind());
        }
        let state = &mut *this.get().state.lock();
        let operands = match (&state.stage, deferred) {
            (Stage::Running(request, _), _) => &request.operands,
            (_, Some(operands)) => operands,
            (_, None) => return,
        };
        let mut claims = CLAIMS.lock();
        for (footprint, is_written) in operands.uses() {
            if is_written {
                superseded.extend(claims.supersede(&footprint));
            }
            state.claims.push(claims.insert(footprint, is_written, this.clone().unbind()));
        }
    }

    /// An order raises the errors of its collectives, and a receive that nobody waits for harms nothing.
    fn is_watched(&self) -> bool {
        !self.is_blocking
            && (self.place.is_none() || matches!(self.transfer, Some(Kind::Send { .. })))
    }

    /// Ends the deferral. The caller must then [`ask_engine_to_notify`](Self::ask_engine_to_notify).
    pub(super) fn run(this: &Bound<'_, Self>, request: Request, submitted: Submitted) {
        let mut state = this.get().state.lock();
        if let Some(timeout) = state.timeout.filter(|_| !erased::has_ended(&submitted.pending)) {
            erased::progress_to_end(&submitted.pending).set_timeout(timeout);
        }
        state.stage = Stage::Running(request, submitted);
        let tasks = std::mem::take(&mut state.after_submission);
        drop(state);
        this.get().stage_changed.notify_all();
        run_in_background(this.py(), tasks);
    }

    /// The time until which the call may stay deferred, or `None` if it is not.
    pub(super) fn deferral(&self) -> Option<Deadline> {
        match self.state.lock().stage {
            Stage::Deferred(deadline) => Some(deadline),
            _ => None,
        }
    }

    pub(super) fn limit_deferral(&self, time: Duration) {
        if let Stage::Deferred(deadline) = &mut self.state.lock().stage {
            *deadline = deadline.earlier(Deadline::after(time));
        }
    }

    /// Gives the call so long, after which its communicator fails.
    pub(super) fn limit_time(&self, timeout: Duration) {
        self.state.lock().timeout = Some(timeout);
        if let Some(progress) = self.progress_to_end() {
            progress.set_timeout(timeout);
        }
    }

    pub(super) fn take_timeout_once_awaited(&self) -> Option<Duration> {
        self.state.lock().timeout_once_awaited.take()
    }

    /// Has a background thread run the task once this call has been submitted, or has failed to be.
    pub(super) fn after_submission(&self, py: Python<'_>, task: Task) {
        let mut state = self.state.lock();
        if matches!(state.stage, Stage::Deferred(_)) {
            state.after_submission.push(task);
        } else {
            drop(state);
            run_in_background(py, [task]);
        }
    }

    pub(super) fn wait_for_submission(&self, py: Python<'_>) -> PyResult<()> {
        self.wait_while(py, Deadline::NEVER, |stage| matches!(stage, Stage::Deferred(_))).map(drop)
    }
}

/// # Finishing
impl Handle {
    /// Waits for this call alone, and finishes it unless another thread does. A wait that a signal's
    /// handler has interrupted can be repeated.
    pub(super) fn ends_by(&self, py: Python<'_>, deadline: Deadline) -> PyResult<bool> {
        loop {
            let mut state = self.state.lock();
            let progress = match &state.stage {
                Stage::Ended(_) => return Ok(true),
                Stage::Running(_, submitted) => submitted.progress_if_not_ready(),
                Stage::Finishing(id)
                    if *id == thread::current().id() && deadline == Deadline::NEVER =>
                {
                    let why = "a signal's handler cannot wait for the call that it has interrupted";
                    return Err(PyRuntimeError::new_err(why));
                }
                Stage::Deferred(_) | Stage::Finishing(_) => {
                    drop(state);
                    let is_busy =
                        |it: &Stage| matches!(it, Stage::Deferred(_) | Stage::Finishing(_));
                    if !self.wait_while(py, deadline, is_busy)? {
                        return Ok(false);
                    }
                    continue;
                }
            };
            if let Some(progress) = progress {
                drop(state);
                if !self.wait_in_engine(py, deadline, &progress)? {
                    return Ok(false);
                }
                continue;
            }
            let finishing = Stage::Finishing(thread::current().id());
            let Stage::Running(request, submitted) = std::mem::replace(&mut state.stage, finishing)
            else {
                unreachable!("the lock has been held since the match")
            };
            drop(state);
            let outcome = request.finish(py, submitted);
            return self.end(py, request, outcome).map(|()| true);
        }
    }

    /// Whether the call has ended, on a GPU too. It finishes the call, but never waits.
    pub(super) fn is_over(&self, py: Python<'_>) -> PyResult<bool> {
        let is_done = match &self.state.lock().stage {
            Stage::Running(_, submitted) => erased::has_ended(&submitted.pending),
            stage => return Ok(matches!(stage, Stage::Ended(_))),
        };
        Ok(is_done && self.ends_by(py, Deadline::now())?)
    }

    /// Finishes the call if the engine has ended it well, and says whether all has gone well. It never waits.
    pub(super) fn has_succeeded(&self, py: Python<'_>) -> PyResult<bool> {
        let is_done = match &self.state.lock().stage {
            Stage::Running(_, submitted) => erased::has_succeeded(&submitted.pending),
            _ => false,
        };
        Ok(is_done && self.ends_by(py, Deadline::now())? && self.failure().is_none())
    }

    fn wait_in_engine(
        &self,
        py: Python<'_>,
        deadline: Deadline,
        progress: &Progress,
    ) -> PyResult<bool> {
        let block = |time| {
            self.waiters.fetch_add(1, SeqCst);
            progress.wait(time);
            self.waiters.fetch_sub(1, SeqCst);
            // Either this thread sees that the call is ready, or the waker sees that it has left.
            fence(SeqCst);
        };
        if deadline == Deadline::NEVER && self.options.get().stream.is_some() {
            py.detach(|| progress.launch_ahead());
        }
        let is_ready = wait_until(py, deadline, || progress.is_done(), block);
        if is_ready.is_err() && self.is_blocking {
            // The traceback keeps the handle alive, which must not keep the name in use.
            let interrupted = Stage::Ended(Err(interruption("the wait for this call").into()));
            let running = std::mem::replace(&mut self.state.lock().stage, interrupted);
            drop(running);
        }
        is_ready
    }

    fn wait_while(
        &self,
        py: Python<'_>,
        deadline: Deadline,
        goes_on: fn(&Stage) -> bool,
    ) -> PyResult<bool> {
        let block = |time| {
            self.stage_changed.wait_while_for(
                &mut self.state.lock(),
                |it| goes_on(&it.stage),
                time,
            );
        };
        wait_until(py, deadline, || !goes_on(&self.state.lock().stage), block)
    }

    /// An error from this is not the call's. It is an interrupt, or comes from a listener.
    pub(super) fn end(
        &self,
        py: Python<'_>,
        request: Request,
        outcome: Result<Finished, Failure>,
    ) -> PyResult<()> {
        let (outcome, mut first_error) = match outcome {
            Err(Failure::Python(error)) if !error.is_instance_of::<PyException>(py) => {
                (Err(interruption("the copying of this call's values")), Err(error))
            }
            outcome => (outcome, Ok(())),
        };
        let mut state = self.state.lock();
        let is_settled = outcome.is_ok() || state.is_reported;
        state.stage = Stage::Ended(outcome.map_err(Arc::new));
        state.memory = Some(request.operands);
        let mut tasks = std::mem::take(&mut state.after_submission);
        tasks.append(&mut state.after_end);
        let listeners = std::mem::take(&mut state.listeners);
        drop(state);
        self.stage_changed.notify_all();
        if is_settled {
            self.release();
        }
        run_in_background(py, tasks);
        for listener in listeners {
            first_error = first_error.and(listener.call0(py).map(drop));
        }
        first_error
    }

    pub(super) fn finish_in_background(this: &Bound<'_, Self>, urgency: Urgency) {
        let mut state = this.get().state.lock();
        if urgency <= state.urgency {
            return;
        }
        state.urgency = urgency;
        drop(state);
        Self::ask_engine_to_notify(this);
    }

    pub(super) fn ask_engine_to_notify(this: &Bound<'_, Self>) {
        let state = this.get().state.lock();
        let Stage::Running(_, submitted) = &state.stage else { return };
        let urgency = state.urgency;
        let progress = match urgency {
            Urgency::Never => return,
            Urgency::WhenReady => submitted.progress_to_ready(),
            _ => erased::progress_to_end(&submitted.pending),
        };
        drop(state);
        if urgency > Urgency::Late {
            erased::end_bursts(&this.get().comm);
        }
        let handle = Mutex::new(Some(this.clone().unbind()));
        let notification = Notification { completer: Completer::get(this.py()), urgency, handle };
        progress.register(Waker::from(Arc::new(notification)));
    }

    /// Has a background thread run the task once this call has ended.
    pub(super) fn after_end(&self, py: Python<'_>, task: Task) {
        let mut state = self.state.lock();
        if matches!(state.stage, Stage::Ended(_)) {
            drop(state);
            run_in_background(py, [task]);
        } else {
            state.after_end.push(task);
        }
    }

    pub(super) fn add_listener(&self, py: Python<'_>, listener: Py<PyAny>) -> PyResult<()> {
        let mut state = self.state.lock();
        if matches!(state.stage, Stage::Ended(_)) {
            drop(state);
            return listener.call0(py).map(drop);
        }
        state.listeners.push(listener);
        Ok(())
    }
}

/// # The outcome
impl Handle {
    /// `None` unless the call has ended.
    pub(super) fn outcome(&self, py: Python<'_>) -> Option<Result<Finished, Arc<Failure>>> {
        match &self.state.lock().stage {
            Stage::Ended(Ok(finished)) => Some(Ok(finished.clone_ref(py))),
            Stage::Ended(Err(failure)) => Some(Err(failure.clone())),
            _ => None,
        }
    }

    pub fn failure(&self) -> Option<Arc<Failure>> {
        match &self.state.lock().stage {
            Stage::Ended(Err(failure)) => Some(failure.clone()),
            _ => None,
        }
    }

    pub(super) fn progress_to_end(&self) -> Option<Progress> {
        match &self.state.lock().stage {
            Stage::Running(_, submitted) => Some(erased::progress_to_end(&submitted.pending)),
            _ => None,
        }
    }

    /// The way to the launch of a call on a GPU that has been submitted, and has not been finished.
    pub(super) fn progress_to_launch(&self) -> Option<Progress> {
        match &self.state.lock().stage {
            Stage::Running(_, submitted) => erased::progress_to_launch(&submitted.pending),
            _ => None,
        }
    }

    /// For a background thread, before it works on the call's inputs.
    pub(super) fn use_own_stream(&self, py: Python<'_>) -> PyResult<()> {
        self.call_stream(py, "make_current")
    }

    /// For a background thread, before it waits for the call. The call's own stream must not be held up.
    pub(super) fn use_side_stream(&self, py: Python<'_>) -> PyResult<()> {
        self.call_stream(py, "make_side_current")
    }

    /// Does nothing for a call on the host.
    fn call_stream(&self, py: Python<'_>, method: &str) -> PyResult<()> {
        self.options.get().stream.iter().try_for_each(|it| it.call_method0(py, method).map(drop))
    }

    pub(super) fn is_reported(&self) -> bool {
        self.state.lock().is_reported
    }

    /// Says that the program has been told of the call's error, or will be if there is one.
    pub(super) fn mark_reported(&self) {
        let mut state = self.state.lock();
        state.is_reported = true;
        if matches!(state.stage, Stage::Ended(_)) {
            drop(state);
            self.release();
        }
    }

    /// Gives up the call's claims and its place. The caller has a reference to the call, so dropping
    /// these does not free it.
    pub(super) fn release(&self) {
        let mut state = self.state.lock();
        let keys = std::mem::take(&mut state.claims);
        let memory = state.memory.take();
        drop(state);
        drop(memory);
        self.drop_traceback();
        for key in keys {
            CLAIMS.lock().remove(key);
        }
        if self.is_watched() {
            unawaited::unwatch(std::ptr::from_ref(self).addr());
        }
        if let Some(place) = &self.place {
            place.calls.lock().remove(&place.number);
        }
    }

    /// A traceback keeps frames that refer to the handle, and Python cannot collect a cycle through it. So
    /// a call that is settled keeps only the text of an exception.
    fn drop_traceback(&self) {
        if let Some(failure) = self.failure()
            && matches!(*failure, Failure::Python(_))
        {
            let message = Python::attach(|py| failure.message(py));
            let text = Failure::Library(ErrorKind::Mismatch, message);
            self.state.lock().stage = Stage::Ended(Err(text.into()));
        }
    }
}

impl Watched for Py<Handle> {
    fn comm(&self) -> &ringfuse::Communicator {
        &self.get().comm
    }

    fn is_send(&self) -> bool {
        matches!(self.get().transfer, Some(Kind::Send { .. }))
    }

    fn unreported_failure(&self) -> Option<Arc<Failure>> {
        let call = Some(self.get()).filter(|call| !call.is_reported())?;
        match call.progress_to_end() {
            Some(progress) => Some(Failure::from(progress.outcome()?.err()?).into()),
            None => call.failure(),
        }
    }
}

/// For a forked child, which has none of its parent's calls.
pub fn forget_claims() {
    std::mem::forget(std::mem::replace(&mut *CLAIMS.lock(), Claims::new()));
}

fn interruption(what: &str) -> Failure {
    Failure::Library(ErrorKind::Mismatch, format!("a signal has interrupted {what}"))
}

fn run_in_background(py: Python<'_>, tasks: impl IntoIterator<Item = Task>) {
    for task in tasks {
        Completer::get(py).run(task);
    }
}

/// Has the completer finish a call. The engine wakes it on any thread, without the GIL.
struct Notification {
    completer: Arc<Completer>,
    urgency: Urgency,
    handle: Mutex<Option<Py<Handle>>>,
}

impl Wake for Notification {
    fn wake(self: Arc<Self>) {
        let Some(handle) = self.handle.lock().take() else { return };
        fence(SeqCst);
        if handle.get().waiters.load(SeqCst) > 0 {
            return;
        }
        let finish = |handle: Py<Handle>| -> Task {
            Box::new(move |py| {
                handle.get().use_side_stream(py)?;
                handle.get().ends_by(py, Deadline::now()).map(drop)
            })
        };
        if self.urgency > Urgency::Late {
            self.completer.run(finish(handle));
        } else {
            self.completer.run_later(Box::new(move || {
                let is_running = matches!(handle.get().state.lock().stage, Stage::Running(..));
                is_running.then(|| finish(handle))
            }));
        }
    }
}
