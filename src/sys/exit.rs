//! Runs code when the process exits, and can change the exit status that the program has chosen.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::Write;

use super::fork::ForkGuard;

type Handler = Box<dyn FnOnce(c_int) + Send>;

/// Like `atexit`, but the handler is told the exit status.
pub(crate) fn at_exit(handler: impl FnOnce(c_int) + Send + 'static) {
    let handler: Box<Handler> = Box::new(Box::new(handler));
    register(Box::into_raw(handler).cast());
}

/// Runs `check` if this process exits with status 0. If it gives an error, the exit fails with that.
pub(crate) fn check_at_exit(check: impl FnOnce() -> Option<String> + Send + 'static) {
    let fork_guard = ForkGuard::here();
    at_exit(move |status| {
        if status == 0
            && !fork_guard.is_in_child()
            && let Some(error) = check()
        {
            exit_with_error(&error);
        }
    });
}

/// Prints the error, and ends the process with status 1. Unlike `exit`, this works in an exit handler.
pub fn exit_with_error(error: &str) -> ! {
    // Ranks may share their output, so the line is written in one piece.
    let _ = std::io::stderr().write_all(format!("ringfuse: error: {error}\n").as_bytes());
    // SAFETY: a null stream stands for all streams.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(1)
    }
}

/// # Safety
///
/// `handler` must be the pointer that [`at_exit`] has made, and is used up.
unsafe extern "C" fn run(status: c_int, handler: *mut c_void) {
    // SAFETY: the caller guarantees it.
    let handler = unsafe { Box::from_raw(handler.cast::<Handler>()) };
    handler(status);
}

#[cfg(target_env = "gnu")]
fn register(handler: *mut c_void) {
    unsafe extern "C" {
        fn on_exit(run: unsafe extern "C" fn(c_int, *mut c_void), with: *mut c_void) -> c_int;
    }
    // SAFETY: the function has the declared type, and runs once.
    unsafe { on_exit(run, handler) };
}

/// Only glibc tells a handler the exit status. Elsewhere a failure's own status may become 1.
#[cfg(not(target_env = "gnu"))]
fn register(handler: *mut c_void) {
    type Function = unsafe extern "C" fn(*mut c_void);
    unsafe extern "C" {
        fn __cxa_atexit(run: Function, with: *mut c_void, library: *mut c_void) -> c_int;
    }
    unsafe extern "C" fn run_at_any_status(handler: *mut c_void) {
        // SAFETY: this is the pointer that was registered.
        unsafe { run(0, handler) }
    }
    // SAFETY: the function has the declared type, and runs once.
    unsafe { __cxa_atexit(run_at_any_status, handler, std::ptr::null_mut()) };
}
