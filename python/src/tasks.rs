//! A queue of functions for Python's threads. The engine can add to it without the GIL.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

#[pyclass(frozen)]
#[derive(Default)]
pub struct TaskQueue {
    tasks: Mutex<VecDeque<Py<PyAny>>>,
    added: Condvar,
}

#[pymethods]
impl TaskQueue {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    pub fn put(&self, task: Py<PyAny>) {
        self.tasks.lock().push_back(task);
        self.added.notify_one();
    }

    /// Waits for a task, without the GIL.
    fn take(&self, py: Python<'_>) -> Py<PyAny> {
        py.detach(|| {
            let mut tasks = self.tasks.lock();
            self.added.wait_while(&mut tasks, |tasks| tasks.is_empty());
            tasks.pop_front().expect("the queue is not empty")
        })
    }
}
