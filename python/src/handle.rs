//! Waiting without the GIL, and with an eye on Ctrl-C.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use ringfuse::Pending;

use crate::error::raise;

/// How long a wait goes on between two looks for signals.
pub const SLICE: Duration = Duration::from_millis(100);

/// An operation in flight.
#[pyclass(frozen)]
pub struct Handle(Mutex<Option<Box<dyn Operation>>>);

trait Operation: Send {
    fn is_done(&self) -> bool;
    /// The result, or else the operation back after a slice of time.
    fn wait(self: Box<Self>, py: Python<'_>) -> Result<PyResult<Py<PyAny>>, Box<dyn Operation>>;
}

impl<T, B, F, R> Operation for (Pending<T, B>, F)
where
    T: Send + 'static,
    B: Send + 'static,
    F: FnOnce(T) -> R + Send + 'static,
    R: for<'py> IntoPyObject<'py>,
{
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn wait(self: Box<Self>, py: Python<'_>) -> Result<PyResult<Py<PyAny>>, Box<dyn Operation>> {
        let (pending, convert) = *self;
        let waited = if pending.is_done() {
            Ok(pending.wait())
        } else {
            py.detach(|| pending.wait_timeout(SLICE))
        };
        match waited {
            Ok(Ok(value)) => Ok(convert(value).into_py_any(py)),
            Ok(Err(why)) => Ok(Err(raise(py, why))),
            Err(pending) => Err(Box::new((pending, convert))),
        }
    }
}

impl Handle {
    pub fn new<T: Send + 'static, B: Send + 'static, R: for<'py> IntoPyObject<'py>>(
        pending: Pending<T, B>,
        convert: impl FnOnce(T) -> R + Send + 'static,
    ) -> Self {
        Self(Mutex::new(Some(Box::new((pending, convert)))))
    }
}

#[pymethods]
impl Handle {
    /// False while another thread waits for it.
    fn is_done(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|operation| operation.is_done())
    }

    /// After an exception from a signal's handler, it can be called again.
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        loop {
            let operation = self.0.lock().take();
            let taken = || PyValueError::new_err("the operation is already being waited for");
            match operation.ok_or_else(taken)?.wait(py) {
                Ok(result) => return result,
                Err(operation) => *self.0.lock() = Some(operation),
            }
            py.check_signals()?;
        }
    }
}

/// For a call that has no timeout. After an exception from a signal's handler it goes on unwatched.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> ringfuse::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, outcome) = channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send(call())))?;
    let outcome = Mutex::new(outcome);
    loop {
        match py.detach(|| outcome.lock().recv_timeout(SLICE)) {
            Ok(result) => {
                let _ = thread.join();
                return result.map_err(|why| raise(py, why));
            }
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("ringfuse panicked"));
            }
        }
    }
}
