//! What happens after Python has ended, when the exit status is known.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;

use crate::call::unawaited;
use crate::job;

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
    job::leave_all(status == 0);
    if status == 0 {
        exit_if_a_call_has_failed();
    }
}

/// Comes after the jobs have been closed, which ends all operations.
#[pyfunction]
pub fn exit_if_a_call_has_failed() {
    if let Some(error) = unawaited::first_error() {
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
