//! What Python can do with a [`Handle`].
//!
//! In a communicator that keeps order, a wait for a collective is also a wait for the earlier ones, and
//! raises the error of one that nobody has waited for.

use std::time::Duration;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;

use ringfuse::erased::{self, Kind};

use super::handle::{Handle, Place, Urgency};
use super::unconfirmed::confirm;
use crate::error::{ErrorKind, Failure, exception};
use crate::waiting::{Deadline, duration};

#[pymethods]
impl Handle {
    /// Returns the call's result. On a GPU it blocks only until the launch, and makes the current stream
    /// wait, unless the call's options say otherwise.
    pub fn wait(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        self.ends_with_earlier_by(py, Deadline::NEVER)?;
        let finished = self.outcome(py).expect("the wait had no deadline").map_err(|failure| {
            self.mark_reported();
            failure.exception(py)
        })?;
        for call in self.earlier(py) {
            call.get().raise_unreported_error(py)?;
        }
        if self.calls_on_gpus.is_some() {
            confirm(py)?;
        }
        Ok(finished.result)
    }

    /// Whether the call has ended, on a GPU too. Its name is then free, and an error is kept for `wait`.
    fn poll(&self, py: Python<'_>) -> PyResult<bool> {
        self.check_process()?;
        erased::end_bursts(&self.comm);
        for call in self.earlier(py).iter().map(Py::get).chain([self]) {
            if !call.is_over(py)? {
                return Ok(false);
            }
        }
        self.order_current_stream(py).map(|()| true)
    }

    /// For a call on a GPU whose future the program wants. Launches the call now if it repeats, and returns
    /// whether it has been launched.
    fn launch_ahead(&self, py: Python<'_>) -> PyResult<bool> {
        self.check_process()?;
        let Some(launch) = self.progress_to_launch() else { return Ok(false) };
        py.detach(|| launch.launch_ahead());
        Ok(launch.is_done())
    }

    /// Has a background thread run `callback` when `wait` no longer blocks for this call. The callback
    /// may run for any time, and is responsible for the call's error.
    fn then(this: &Bound<'_, Self>, callback: Py<PyAny>) -> PyResult<()> {
        this.get().check_process()?;
        let py = this.py();
        let handle = this.clone().unbind();
        let turn =
            this.get().place.as_ref().and_then(|place| place.turns.as_ref()).map(|it| it.add());
        let task = move |py: Python<'_>| {
            let run = || {
                handle.get().use_side_stream(py)?;
                callback.call0(py).map(drop)
            };
            match turn {
                Some(turn) => turn.take(run),
                None => run(),
            }
        };
        this.get().mark_reported();
        this.get().begin_timeout(py);
        this.get().after_end(py, Box::new(task));
        Self::finish_in_background(this, Urgency::WhenReady);
        Ok(())
    }

    /// Has the thread that finishes the call run `listener`, which must not block. Unless it `is_urgent`,
    /// the end of a call that nobody waits for is noticed some milliseconds late.
    fn on_end(this: &Bound<'_, Self>, listener: Py<PyAny>, is_urgent: bool) -> PyResult<()> {
        this.get().check_process()?;
        Self::finish_in_background(this, if is_urgent { Urgency::AtEnd } else { Urgency::Late });
        this.get().add_listener(this.py(), listener)
    }

    /// Gives the call so many seconds from now, after which its communicator fails.
    fn set_timeout(&self, py: Python<'_>, seconds: f64) {
        self.time_out_after(py, duration(seconds));
    }

    /// Makes later calls on the same memory go after this one, until it is settled or abandoned. A
    /// communicator that keeps order does this by itself.
    fn claim_memory(this: &Bound<'_, Self>) {
        Self::claim(this, None);
    }

    /// Says that nobody will wait for the call, and that its error does not matter.
    fn abandon(&self) {
        self.mark_reported();
        self.release();
    }

    /// The error of a call that has ended. Reading it does not count as telling the program.
    fn exception<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyBaseException>> {
        self.failure().map(|failure| failure.unseen_exception(py).value(py).clone())
    }

    #[getter]
    fn has_ended(&self, py: Python<'_>) -> bool {
        self.outcome(py).is_some()
    }

    /// After a receive, the rank that has sent its array.
    #[getter]
    fn source(&self, py: Python<'_>) -> Option<usize> {
        self.outcome(py)?.ok()?.source
    }
}

impl Handle {
    /// Fails in a forked child, where another thread may have left this call's locks held.
    fn check_process(&self) -> PyResult<()> {
        erased::check_process(&self.comm).map_err(exception)
    }

    pub fn title(&self) -> String {
        match self.transfer {
            Some(Kind::Send { to, tag }) => {
                format!("send to rank {to} of the group with tag {tag}")
            }
            Some(Kind::Receive { from: Some(from), tag }) => {
                format!("receive from rank {from} of the group with tag {tag}")
            }
            Some(Kind::Receive { from: None, tag }) => {
                format!("receive from any rank with tag {tag}")
            }
            _ => self.options.get().title().into(),
        }
    }

    /// After true, `wait` has no call left to wait for.
    pub fn ends_with_earlier_by(&self, py: Python<'_>, deadline: Deadline) -> PyResult<bool> {
        erased::end_bursts(&self.comm);
        // On a GPU, nothing else would limit the time from the launch to the end.
        if deadline == Deadline::NEVER || self.options.get().stream.is_some() {
            self.begin_timeout(py);
        }
        for call in self.earlier(py).iter().map(Py::get).chain([self]) {
            if !call.ends_by(py, deadline)? {
                return Ok(false);
            }
            call.order_current_stream(py)?;
        }
        Ok(true)
    }

    pub fn is_collective(&self) -> bool {
        self.transfer.is_none()
    }

    /// The collectives before this one that were not settled, with the oldest first.
    pub(super) fn earlier(&self, py: Python<'_>) -> Vec<Py<Self>> {
        let mut earlier = Vec::new();
        if let Some(Place { calls, number, turns: Some(_) }) = &self.place {
            earlier.extend(calls.lock().range(..number).map(|(_, call)| call.clone_ref(py)));
        }
        earlier.extend(self.calls_on_gpus.iter().flatten().map(|call| call.clone_ref(py)));
        earlier
    }

    pub(super) fn begin_timeout(&self, py: Python<'_>) {
        if let Some(timeout) = self.take_timeout_once_awaited() {
            self.time_out_after(py, timeout);
        }
    }

    /// A deferred call cannot keep its timeout unless those before it do.
    pub(super) fn time_out_after(&self, py: Python<'_>, timeout: Duration) {
        if self.deferral().is_some() {
            for call in self.earlier(py).iter().map(Py::get).chain([self]) {
                call.limit_deferral(timeout);
            }
        }
        self.limit_time(timeout);
    }

    pub(super) fn order_current_stream(&self, py: Python<'_>) -> PyResult<()> {
        let Some(stream) = &self.options.get().stream else { return Ok(()) };
        let Some(end) = self.outcome(py).and_then(|outcome| outcome.ok()?.end) else {
            return Ok(());
        };
        end.order(&stream.get().current(py)?).map_err(exception)
    }

    pub(super) fn raise_unreported_error(&self, py: Python<'_>) -> PyResult<()> {
        let Some(failure) = self.failure().filter(|_| !self.is_reported()) else { return Ok(()) };
        self.mark_reported();
        let message = format!(
            "an earlier {} has failed, and nobody has waited for it: {}",
            self.title(),
            failure.message(py)
        );
        Err(Failure::Library(ErrorKind::Mismatch, message).exception(py))
    }
}
