//! A queue of functions for Python's threads. The engine can add to it without the GIL.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

/// How long a task that is not urgent leaves its work to the program's own thread. A thread that takes
/// the GIL for each of many small calls would halve the speed of the one that makes them.
const DELAY: Duration = Duration::from_millis(20);

/// Gives a task, unless its work has been done meanwhile.
type Delayed = Box<dyn FnOnce() -> Option<Py<PyAny>> + Send>;

#[derive(Default)]
struct Tasks {
    urgent: VecDeque<Py<PyAny>>,
    /// With the time at which each is due.
    delayed: VecDeque<(Instant, Delayed)>,
}

#[pyclass(frozen)]
#[derive(Default)]
pub struct TaskQueue {
    tasks: Mutex<Tasks>,
    added: Condvar,
}

impl TaskQueue {
    pub fn put_delayed(&self, task: Delayed) {
        let mut tasks = self.tasks.lock();
        tasks.delayed.push_back((Instant::now() + DELAY, task));
        if tasks.delayed.len() == 1 {
            self.added.notify_all();
        }
    }
}

#[pymethods]
impl TaskQueue {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    pub fn put(&self, task: Py<PyAny>) {
        self.tasks.lock().urgent.push_back(task);
        self.added.notify_one();
    }

    /// Waits for a task, without the GIL.
    fn take(&self, py: Python<'_>) -> Py<PyAny> {
        py.detach(|| {
            loop {
                let mut tasks = self.tasks.lock();
                if let Some(task) = tasks.urgent.pop_front() {
                    return task;
                }
                if let Some((_, delayed)) = tasks.delayed.pop_front_if(|it| it.0 <= Instant::now())
                {
                    drop(tasks);
                    if let Some(task) = delayed() {
                        return task;
                    }
                } else if let Some(&(due, _)) = tasks.delayed.front() {
                    // Waking late lets this thread go through many tasks at once.
                    self.added.wait_until(&mut tasks, due + DELAY);
                } else {
                    self.added.wait(&mut tasks);
                }
            }
        })
    }
}
