//! Something that happens once, and that Python's threads can wait for or react to.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use crate::handle::duration;
use crate::unconfirmed::SIGNAL_INTERVAL;

/// No Python code runs while its lock is held, so a signal's handler or a destructor may use it. Each
/// call in flight has several, and Python's garbage collector does not have to visit them.
#[pyclass(frozen)]
pub struct Event {
    /// `None` once the event has been set.
    listeners: Mutex<Option<Vec<Py<PyAny>>>>,
    has_been_set: Condvar,
}

#[pymethods]
impl Event {
    #[new]
    fn new() -> Self {
        Self { listeners: Mutex::new(Some(Vec::new())), has_been_set: Condvar::new() }
    }

    #[getter]
    fn is_set(&self) -> bool {
        self.listeners.lock().is_none()
    }

    /// Calls all listeners, even if one raises an exception, and then raises the first exception.
    fn set(&self, py: Python<'_>) -> PyResult<()> {
        let listeners = self.listeners.lock().take().unwrap_or_default();
        self.has_been_set.notify_all();
        let mut outcome = Ok(());
        for listener in listeners {
            outcome = outcome.and(listener.call0(py).map(drop));
        }
        outcome
    }

    /// Calls `listener` when the event is set, or now if it has been.
    fn then(&self, py: Python<'_>, listener: Py<PyAny>) -> PyResult<()> {
        if let Some(listeners) = &mut *self.listeners.lock() {
            listeners.push(listener);
            return Ok(());
        }
        listener.call0(py).map(drop)
    }

    /// Waits for at most `seconds`, unless that is `None`. Returns whether the event has been set.
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        let (start, limit) = (Instant::now(), seconds.map_or(Duration::MAX, duration));
        while !self.is_set() {
            let left = limit.saturating_sub(start.elapsed());
            if left.is_zero() {
                return Ok(false);
            }
            py.detach(|| {
                let (mut listeners, time) = (self.listeners.lock(), left.min(SIGNAL_INTERVAL));
                self.has_been_set.wait_while_for(&mut listeners, |it| it.is_some(), time);
            });
            py.check_signals()?;
        }
        Ok(true)
    }
}
