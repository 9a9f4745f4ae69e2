//! Waiting for the library without the GIL, while Ctrl-C and other signals still get through.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicUsize, fence};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use ringfuse::Pending;
use ringfuse::erased::{self, Output, Progress, Storage};

use crate::dlpack::Bytes;
use crate::error::exception;
use crate::tasks::TaskQueue;
use crate::unconfirmed::{self, SIGNAL_INTERVAL};

/// The engine may drop the Python object on a thread of its own, where PyO3 only queues the object for
/// the next holder of the GIL.
pub type Submitted = Pending<Vec<Output>, Py<PyAny>>;

/// A collective in flight. Its name is in use until `wait` has ended or the handle is dropped.
///
/// The operation is *ready* when `wait` would not block: at its end or, for an asynchronous call on a
/// GPU, at its launch. Any number of threads may wait for that, but only one may call `wait`.
#[pyclass(frozen)]
pub struct Handle {
    /// `None` once the result has been taken. It is never locked during a wait.
    pending: Mutex<Option<Submitted>>,
    /// Whether the call is blocking, so that nobody will wait again after an interrupt.
    will_wait: bool,
    /// How many threads are in `is_ready_within`.
    waiters: AtomicUsize,
    /// The rank that has sent the tensor of a receive.
    source: OnceLock<usize>,
    /// Keeps this rank in the process set, which the program may remove before it waits.
    _comm: Arc<ringfuse::Communicator>,
}

impl Handle {
    pub fn new(pending: Submitted, will_wait: bool, comm: Arc<ringfuse::Communicator>) -> Self {
        let (waiters, source) = Default::default();
        Self { pending: Mutex::new(Some(pending)), will_wait, waiters, source, _comm: comm }
    }

    pub fn progress_to_end(&self) -> Option<Progress> {
        self.pending.lock().as_ref().map(erased::progress_to_end)
    }

    /// `None` unless `wait` leaves it to the stream to wait for the end.
    fn progress_to_launch(&self) -> Option<Progress> {
        self.pending
            .lock()
            .as_ref()
            .filter(|_| !self.will_wait)
            .and_then(erased::progress_to_launch)
    }

    fn progress_to_ready(&self) -> Option<Progress> {
        self.progress_to_launch().or_else(|| self.progress_to_end())
    }
}

#[pymethods]
impl Handle {
    /// Whether the operation has ended, on a GPU too, or its result has been taken.
    fn is_done(&self) -> bool {
        self.pending.lock().as_ref().is_none_or(Pending::is_done)
    }

    /// Waits until the operation is ready, for at most `seconds` unless that is `None`.
    fn is_ready_within(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        let Some(progress) = self.progress_to_ready().filter(|it| !it.is_done()) else {
            return Ok(true);
        };
        let (start, limit) = (Instant::now(), seconds.map_or(Duration::MAX, duration));
        while let Some(left) = limit.checked_sub(start.elapsed()).filter(|it| !it.is_zero()) {
            self.waiters.fetch_add(1, SeqCst);
            py.detach(|| progress.wait(left.min(SIGNAL_INTERVAL)));
            self.waiters.fetch_sub(1, SeqCst);
            // Either this thread sees that the operation is ready, or the waker sees that it has left.
            fence(SeqCst);
            if progress.is_done() {
                return Ok(true);
            }
            py.check_signals()?;
        }
        Ok(false)
    }

    /// Puts `task` into `queue` when the operation has ended or, if `at_launch`, when it is ready. The
    /// task is dropped if a thread is in `is_ready_within` at that time, which then returns true.
    fn notify(
        handle: Py<Self>,
        queue: Py<TaskQueue>,
        task: Py<PyAny>,
        at_launch: bool,
        is_urgent: bool,
    ) {
        let this = handle.get();
        let progress = if at_launch { this.progress_to_ready() } else { this.progress_to_end() };
        if let Some(progress) = progress {
            let target = Mutex::new(Some((handle, task)));
            progress.register(Waker::from(Arc::new(Notification { queue, is_urgent, target })));
        }
    }

    /// Gives the operation so many seconds from now, after which its communicator fails.
    fn set_timeout(&self, seconds: f64) {
        if let Some(progress) = self.progress_to_end() {
            progress.set_timeout(duration(seconds));
        }
    }

    /// After the wait for a receive, the rank that has sent its tensor.
    fn source(&self) -> Option<usize> {
        self.source.get().copied()
    }

    /// Returns the memory of each new result, with the rows that came from each rank.
    fn wait(&self, py: Python<'_>) -> PyResult<Vec<(Py<PyAny>, Vec<usize>)>> {
        if let Err(interrupt) = self.is_ready_within(py, None) {
            // The traceback keeps the handle alive, which must not keep the name in use.
            self.pending.lock().take_if(|_| self.will_wait);
            return Err(interrupt);
        }
        let orders_stream = self.progress_to_launch().is_some();
        let taken = || PyValueError::new_err("the operation's result has already been taken");
        let pending = self.pending.lock().take().ok_or_else(taken)?;
        let outputs = if orders_stream {
            let end = erased::progress_to_end(&pending);
            py.detach(|| erased::wait_on_stream(pending)).inspect(|_| unconfirmed::add(end))
        } else {
            pending.wait()
        };
        let outputs = outputs.map_err(exception)?;
        if let Some(source) = outputs.first().and_then(|output| output.source) {
            self.source.get_or_init(|| source);
        }
        let allocated = outputs.into_iter().filter_map(|it| Some((it.storage?, it.counts)));
        allocated.map(|(storage, counts)| Ok((memory_of(py, storage)?, counts))).collect()
    }
}

struct Notification {
    queue: Py<TaskQueue>,
    is_urgent: bool,
    /// The operation and its task.
    target: Mutex<Option<(Py<Handle>, Py<PyAny>)>>,
}

impl Wake for Notification {
    fn wake(self: Arc<Self>) {
        let Some((handle, task)) = self.target.lock().take() else { return };
        fence(SeqCst);
        if handle.get().waiters.load(SeqCst) > 0 {
            return;
        }
        if self.is_urgent {
            self.queue.get().put(task);
        } else {
            let unless_taken = move || handle.get().pending.lock().is_some().then_some(task);
            self.queue.get().put_delayed(Box::new(unless_taken));
        }
    }
}

/// A negative time is none, and one that is too long to count is never.
pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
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

/// Waits for an operation that has no `Handle`. If a signal's handler raises, the operation goes on.
pub fn wait<T: Send, B: Send>(py: Python<'_>, mut pending: Pending<T, B>) -> PyResult<T> {
    loop {
        match py.detach(|| pending.wait_timeout(SIGNAL_INTERVAL)) {
            Ok(result) => return result.map_err(exception),
            Err(still_pending) => pending = still_pending,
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
