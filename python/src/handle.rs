//! Waiting for the library without the GIL, while Ctrl-C and other signals still get through.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use ringfuse::Pending;
use ringfuse::erased::{self, Output, Storage};

use crate::dlpack::Bytes;
use crate::error::exception;
use crate::unconfirmed::{self, SIGNAL_INTERVAL};

/// A collective in flight. Its name is in use until `wait` has ended or the handle is dropped.
#[pyclass(frozen)]
pub struct Handle {
    /// `None` while a thread waits, and once the result has been taken. The engine may drop the Python
    /// object on a thread of its own, where PyO3 only queues the object for the next holder of the GIL.
    pub pending: Mutex<Option<Pending<Vec<Output>, Py<PyAny>>>>,
    /// Whether `wait` leaves it to the stream to wait, as it does for an asynchronous call on a GPU.
    pub orders_stream: bool,
    /// Whether the call is blocking, so that nobody will wait again after an interrupt.
    pub will_wait: bool,
    /// The `source` and the `counts` of the first result, which the caller's own outputs lack.
    pub origin: OnceLock<(Option<usize>, Vec<usize>)>,
    /// Keeps this rank in the process set, which the program may remove before it waits.
    pub _comm: Arc<ringfuse::Communicator>,
}

#[pymethods]
impl Handle {
    /// Whether `wait` would return at once. False while another thread waits.
    fn is_done(&self) -> bool {
        self.pending.lock().as_ref().is_some_and(Pending::is_done)
    }

    /// Whether `wait` can be called, as it can again after a signal's handler has raised an exception.
    fn is_pending(&self) -> bool {
        self.pending.lock().is_some()
    }

    /// Returns whether the operation has ended within `seconds`. `wait` must still be called.
    fn ends_within(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let (start, limit) =
            (Instant::now(), Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        // The handle is not locked meanwhile, so other threads may use it.
        let Some(progress) = self.pending.lock().as_ref().map(erased::progress_of) else {
            return Ok(true);
        };
        while progress.outcome().is_none() {
            let Some(left) = limit.checked_sub(start.elapsed()) else { return Ok(false) };
            py.detach(|| progress.wait(left.min(SIGNAL_INTERVAL)));
            py.check_signals()?;
        }
        Ok(true)
    }

    /// After the wait for a receive, the rank that has sent its tensor.
    fn source(&self) -> Option<usize> {
        self.origin.get()?.0
    }

    /// After the wait for an alltoall, the rows that have come from each rank.
    fn counts(&self) -> &[usize] {
        self.origin.get().map_or(&[], |(_, counts)| counts)
    }

    /// Returns the memory of each new result, with the rows that came from each rank.
    fn wait(&self, py: Python<'_>) -> PyResult<Vec<(Py<PyAny>, Vec<usize>)>> {
        let outputs = if self.orders_stream {
            let step = |pending| py.detach(|| erased::wait_on_stream(pending, SIGNAL_INTERVAL));
            let (outputs, launched) = wait_in_steps(py, &self.pending, step)?;
            unconfirmed::add(launched);
            Ok(outputs)
        } else {
            wait(py, &self.pending)
        };
        // The traceback of an interrupt keeps the handle alive, which must not keep the name in use.
        self.pending.lock().take_if(|_| self.will_wait);
        let outputs = outputs?;
        outputs.first().map(|output| self.origin.set((output.source, output.counts.clone())));
        let allocated = outputs.into_iter().filter_map(|it| Some((it.storage?, it.counts)));
        allocated.map(|(storage, counts)| Ok((memory_of(py, storage)?, counts))).collect()
    }
}

/// A DLPack capsule for host memory. For a GPU, it is the object that Python's allocator has made.
fn memory_of(py: Python<'_>, storage: Storage) -> PyResult<Py<PyAny>> {
    match storage {
        Storage::Device(owner) => owner.downcast().map(|owner| *owner).map_err(|_| {
            PyRuntimeError::new_err("a result cannot be allocated on a GPU while Python exits")
        }),
        host => Bytes::new(host).into_pyobject(py).map(Bound::unbind),
    }
}

/// Waits for the operation in `slot`. If a signal's handler raises, the operation stays in the slot.
pub fn wait<T: Send, B: Send>(py: Python<'_>, slot: &Mutex<Option<Pending<T, B>>>) -> PyResult<T> {
    wait_in_steps(py, slot, |pending| match pending.is_done() {
        true => Ok(pending.wait()),
        false => py.detach(|| pending.wait_timeout(SIGNAL_INTERVAL)),
    })
}

/// Repeats `step` for as long as it gives the handle back, and handles signals in between.
fn wait_in_steps<P, T>(
    py: Python<'_>,
    slot: &Mutex<Option<P>>,
    step: impl Fn(P) -> Result<ringfuse::Result<T>, P>,
) -> PyResult<T> {
    loop {
        let taken = || PyValueError::new_err("the operation is already being waited for");
        let pending = slot.lock().take().ok_or_else(taken)?;
        match step(pending) {
            Ok(result) => return result.map_err(exception),
            Err(pending) => *slot.lock() = Some(pending),
        }
        py.check_signals()?;
    }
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
