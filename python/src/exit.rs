//! What happens after Python has ended, when the exit status is known.

use std::ffi::{c_int, c_void};

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfuse::erased::Progress;

use crate::handle::Handle;
use crate::job;

/// The operations that the program has left running, and whose errors nobody else will see.
static UNAWAITED: Mutex<Vec<Progress>> = Mutex::new(Vec::new());
static ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());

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

/// Makes the exit fail if this operation does, which the program has not waited for.
#[pyfunction]
pub fn check_at_exit(handle: &Handle) {
    UNAWAITED.lock().extend(handle.progress_to_end());
}

/// Makes the exit fail with the error of an operation that the program has not waited for.
#[pyfunction]
pub fn fail_at_exit(error: String) {
    ERRORS.lock().push(error);
}

extern "C" fn close(status: c_int, _: *mut c_void) {
    job::leave_all(status == 0);
    if status == 0 {
        exit_if_a_call_has_failed();
    }
}

/// Comes after the jobs have been closed, which ends all operations.
#[pyfunction]
pub fn exit_if_a_call_has_failed() {
    let late_error =
        || UNAWAITED.lock().iter().find_map(|it| Some(it.outcome()?.err()?.to_string()));
    if let Some(error) = ERRORS.lock().first().cloned().or_else(late_error) {
        // Ranks may share their output, so the line is written in one piece.
        let line =
            format!("ringfuse: error: a call that nobody has waited for has failed: {error}\n");
        eprint!("{line}");
        // SAFETY: a null stream stands for all streams. Only `_exit` can change the status by now.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1);
        }
    }
}
