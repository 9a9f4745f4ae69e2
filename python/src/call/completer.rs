//! The threads that finish the calls for which no thread is waiting, and that run callbacks.
//!
//! A callback may wait for another call. So before a thread runs a task, it makes sure that another one is
//! idle. One idle thread serves any number of calls, and there are more only while tasks are running.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use pyo3::prelude::*;

use super::thread_clock::ThreadClock;

/// How long a task that is not urgent leaves its work to the program's own thread. A thread that takes
/// the GIL for each of many small calls would halve the speed of the one that makes them.
const DELAY: Duration = Duration::from_millis(20);
const MOST_IDLE_THREADS: usize = 2;
/// At exit, a callback that has used no processor time for so long is given up.
const BLOCKED_AT_EXIT: Duration = Duration::from_secs(5);

pub type Task = Box<dyn FnOnce(Python<'_>) -> PyResult<()> + Send>;
/// Gives a task, unless its work has been done meanwhile. It runs without the GIL.
pub type Delayed = Box<dyn FnOnce() -> Option<Task> + Send>;

/// The lock is taken only under the GIL.
static CURRENT: Mutex<Option<Arc<Completer>>> = Mutex::new(None);

/// The engine can give it tasks without the GIL.
#[derive(Default)]
pub struct Completer {
    state: Mutex<State>,
    added: Condvar,
}

#[derive(Default)]
struct State {
    urgent: VecDeque<Task>,
    /// With the time at which each is due.
    delayed: VecDeque<(Instant, Delayed)>,
    threads: Vec<JoinHandle<()>>,
    /// How many threads are waiting for a task, or are about to.
    idle: usize,
    busy: Vec<ThreadClock>,
    is_stopping: bool,
}

impl Completer {
    /// The process's completer, which has an idle thread.
    pub fn get(_: Python<'_>) -> Arc<Self> {
        let completer = CURRENT.lock().get_or_insert_default().clone();
        completer.keep_one_idle(&mut completer.state.lock());
        completer
    }

    pub fn run(&self, task: Task) {
        self.state.lock().urgent.push_back(task);
        self.added.notify_one();
    }

    pub fn run_later(&self, task: Delayed) {
        let mut state = self.state.lock();
        state.delayed.push_back((Instant::now() + DELAY, task));
        if state.delayed.len() == 1 {
            self.added.notify_all();
        }
    }

    fn keep_one_idle(self: &Arc<Self>, state: &mut State) {
        if state.idle > 0 {
            return;
        }
        let completer = self.clone();
        let serve = move || {
            Python::try_attach(|py| completer.serve(py));
        };
        // Callbacks are the program's code, so they get the stack that Python's own threads have.
        let thread = std::thread::Builder::new().name("ringfuse-tasks".into()).stack_size(8 << 20);
        match thread.spawn(serve) {
            Ok(thread) => {
                state.threads.retain(|thread| !thread.is_finished());
                state.threads.push(thread);
                state.idle += 1;
            }
            Err(why) => {
                tracing::warn!("futures may be late, since no thread can be started: {why}")
            }
        }
    }

    fn serve(self: &Arc<Self>, py: Python<'_>) {
        let clock = ThreadClock::of_this_thread();
        while let Some(task) = py.detach(|| self.take(clock)) {
            if let Err(error) = task(py) {
                error.write_unraisable(py, None);
            }
            let mut state = self.state.lock();
            state.busy.retain(|other| *other != clock);
            if state.idle >= MOST_IDLE_THREADS {
                return;
            }
            state.idle += 1;
        }
    }

    /// Waits for a task, and counts the thread as busy. `None` says that it must end.
    fn take(self: &Arc<Self>, clock: ThreadClock) -> Option<Task> {
        let mut state = self.state.lock();
        let task = loop {
            if let Some(task) = state.urgent.pop_front() {
                break task;
            } else if state.is_stopping && state.busy.is_empty() {
                state.idle -= 1;
                return None;
            } else if let Some((_, delayed)) =
                state.delayed.pop_front_if(|it| it.0 <= Instant::now())
            {
                if let Some(task) = MutexGuard::unlocked(&mut state, delayed) {
                    break task;
                }
            } else if let Some(&(due, _)) = state.delayed.front() {
                // Waking late lets this thread go through many tasks at once.
                self.added.wait_until(&mut state, due + DELAY);
            } else {
                self.added.wait(&mut state);
            }
        };
        state.idle -= 1;
        state.busy.push(clock);
        self.keep_one_idle(&mut state);
        Some(task)
    }

    /// Returns false if it has given up a callback.
    fn stop(&self) -> bool {
        let mut last_work = (Duration::ZERO, Instant::now());
        loop {
            let mut state = self.state.lock();
            state.is_stopping = true;
            if state.threads.iter().all(JoinHandle::is_finished) {
                return true;
            }
            let used = state.busy.iter().map(ThreadClock::time_used).sum();
            drop(state);
            if used != last_work.0 {
                last_work = (used, Instant::now());
            } else if last_work.1.elapsed() >= BLOCKED_AT_EXIT {
                return false;
            }
            self.added.notify_all();
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Lets the running callbacks return, and ends the threads. Returns false if a callback is blocked.
///
/// Python kills a thread that runs on after the exit handlers. Within native code, that is a crash.
pub fn stop_completer(py: Python<'_>) -> bool {
    let Some(completer) = CURRENT.lock().clone() else { return true };
    let has_stopped = py.detach(|| completer.stop());
    forget();
    has_stopped
}

/// For a forked child, which has none of the threads. One of them may have held the state's lock.
pub fn forget() {
    std::mem::forget(CURRENT.lock().take());
}
