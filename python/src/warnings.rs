//! Queues the library's warnings for a Python thread, which logs them. The engine cannot log a warning
//! itself, because it would miss its heartbeats while it waited for the GIL.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

#[pyclass(frozen)]
pub struct Warnings {
    sender: SyncSender<Option<String>>,
    receiver: Mutex<Option<Receiver<Option<String>>>>,
}

#[pymethods]
impl Warnings {
    /// Starts to collect the warnings. This works only once in each process.
    #[new]
    fn new() -> PyResult<Self> {
        let (sender, receiver) = sync_channel(256);
        let queue = Queue { sender: sender.clone(), pid: std::process::id() };
        let format = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
        let installed = format.with_writer(move || queue.clone()).try_init();
        installed.map_err(|why| PyRuntimeError::new_err(why.to_string()))?;
        Ok(Self { sender, receiver: Mutex::new(Some(receiver)) })
    }

    /// Waits for a warning. After `end` this returns `None`, and later warnings go to stderr.
    fn next(&self, py: Python<'_>) -> Option<String> {
        py.detach(|| {
            let mut receiver = self.receiver.lock();
            let text = receiver.as_ref()?.recv().ok().flatten();
            receiver.take_if(|_| text.is_none());
            text
        })
    }

    fn end(&self, py: Python<'_>) {
        let _ = py.detach(|| self.sender.send(None));
    }
}

/// Each write is one whole warning. A warning that does not fit in the queue goes to stderr. So does one
/// of a forked child, which lacks the thread that reads the queue.
#[derive(Clone)]
struct Queue {
    sender: SyncSender<Option<String>>,
    pid: u32,
}

impl Write for Queue {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        if self.pid != std::process::id()
            || self.sender.try_send(Some(text.trim().to_owned())).is_err()
        {
            io::stderr().write_all(format!("ringfuse: warning: {text}").as_bytes())?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
