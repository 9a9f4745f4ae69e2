//! Waiting without the GIL, while Ctrl-C and other signals still get through.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use ringfuse::{Pending, erased};

use crate::error::exception;

/// How long any wait goes on before Python gets to run its signal handlers.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// A negative time is none, and one that is too long to count is never.
pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

#[derive(Clone, Copy, PartialEq)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    pub fn after(time: Duration) -> Self {
        Self(Instant::now().checked_add(time))
    }

    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    pub fn time_left(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }

    pub fn has_passed(self) -> bool {
        self.time_left().is_zero()
    }

    pub fn earlier(self, other: Self) -> Self {
        Self(self.0.into_iter().chain(other.0).min())
    }
}

/// Returns whether `is_over` has come true before the deadline. `block` waits for that without the GIL,
/// for at most the time that it is given.
pub fn wait_until(
    py: Python<'_>,
    deadline: Deadline,
    is_over: impl Fn() -> bool,
    block: impl Fn(Duration) + Sync,
) -> PyResult<bool> {
    while !is_over() {
        let left = deadline.time_left();
        if left.is_zero() {
            return Ok(false);
        }
        py.detach(|| block(left.min(SIGNAL_INTERVAL)));
        if !is_over() {
            py.check_signals()?;
        }
    }
    Ok(true)
}

/// Waits for an operation that has no `Handle`. If a signal's handler raises, the operation goes on.
pub fn wait<T, B: Send + 'static>(py: Python<'_>, pending: Pending<T, B>) -> PyResult<T> {
    wait_for_end(py, &pending)?;
    pending.wait().map_err(exception)
}

/// Like [`wait`], but leaves the result with the handle.
pub fn wait_for_end<T, B: Send + 'static>(py: Python<'_>, pending: &Pending<T, B>) -> PyResult<()> {
    if !erased::has_ended(pending) {
        let progress = erased::progress_to_end(pending);
        wait_until(py, Deadline::NEVER, || progress.is_done(), |time| progress.wait(time))?;
    }
    Ok(())
}

/// Runs a call that has no timeout on a thread of its own. If a signal's handler raises, this returns
/// the exception, and the call goes on in the background.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> ringfuse::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, outcome) = channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(call())))?;
    let outcome = Mutex::new(outcome);
    loop {
        match py.detach(|| outcome.lock().recv_timeout(SIGNAL_INTERVAL)) {
            Ok(result) => {
                let _ = thread.join();
                return result.map_err(exception);
            }
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("ringfuse panicked"));
            }
        }
    }
}
