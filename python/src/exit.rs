//! What happens when the process forks, when Python ends, and after that, when the exit status is known.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use ringfuse::erased;

use crate::call::{self, unawaited};
use crate::{group, job, stacks};

/// For a forked child, which has neither its parent's calls nor its threads.
#[pyfunction]
pub fn forget_parent() {
    group::forget_groups();
    call::forget_calls();
    unawaited::forget_all();
    stacks::forget_threads();
}

/// Comes after all of Python's exit handlers, and ends the threads that run Python code. Returns false if
/// it has had to give up a callback that is blocked.
#[pyfunction]
pub fn end_python(py: Python<'_>, has_failed: bool) -> PyResult<bool> {
    group::limit_deferrals(py);
    let has_stopped = call::stop_completer(py);
    let checked = if has_failed { Ok(()) } else { group::check_at_exit(py) };
    call::stop_allocators(py);
    checked.map(|()| has_stopped)
}

/// Registers an exit handler with glibc, because Python's exit handlers are not told the exit status.
///
/// Python calls this again when it begins to exit. glibc runs the latest handler first, so the job is
/// closed before CUDA's handlers run, however late the program has started CUDA.
#[pyfunction]
pub fn close_at_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: the handler has the declared type, and Python never unloads an extension.
    unsafe { on_exit(close, std::ptr::null_mut()) };
}

extern "C" fn close(status: c_int, _: *mut c_void) {
    if let Some(error) = job::leave_all(status == 0) {
        erased::exit_with_error(&error.to_string());
    } else if status == 0 {
        exit_if_a_call_has_failed();
    }
}

/// Comes after the jobs have been closed, which ends all operations.
#[pyfunction]
pub fn exit_if_a_call_has_failed() {
    if let Some(error) = unawaited::first_error() {
        erased::exit_with_error(&format!("a call that nobody has waited for has failed: {error}"));
    }
}
