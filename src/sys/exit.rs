//! Changes the exit status of a process whose program has already chosen it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::Write;

use super::fork::ForkGuard;

type Check = (ForkGuard, Box<dyn FnOnce() -> Option<String> + Send>);

/// Runs `check` if this process exits with status 0. If it gives an error, the exit fails with that.
pub(crate) fn check_at_exit(check: impl FnOnce() -> Option<String> + Send + 'static) {
    let check: Box<Check> = Box::new((ForkGuard::here(), Box::new(check)));
    register(Box::into_raw(check).cast());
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
/// `check` must be the pointer that [`check_at_exit`] has made, and is used up.
unsafe extern "C" fn run(status: c_int, check: *mut c_void) {
    // SAFETY: the caller guarantees it.
    let (fork_guard, check) = *unsafe { Box::from_raw(check.cast::<Check>()) };
    if status == 0
        && !fork_guard.is_in_child()
        && let Some(error) = check()
    {
        exit_with_error(&error);
    }
}

#[cfg(target_env = "gnu")]
fn register(check: *mut c_void) {
    unsafe extern "C" {
        fn on_exit(handler: unsafe extern "C" fn(c_int, *mut c_void), with: *mut c_void) -> c_int;
    }
    // SAFETY: the handler has the declared type, and runs once.
    unsafe { on_exit(run, check) };
}

/// Only glibc tells a handler the exit status. Elsewhere a failure's own status may become 1.
#[cfg(not(target_env = "gnu"))]
fn register(check: *mut c_void) {
    type Handler = unsafe extern "C" fn(*mut c_void);
    unsafe extern "C" {
        fn __cxa_atexit(handler: Handler, with: *mut c_void, library: *mut c_void) -> c_int;
    }
    unsafe extern "C" fn run_at_any_status(check: *mut c_void) {
        // SAFETY: this is the pointer that was registered.
        unsafe { run(0, check) }
    }
    // SAFETY: the handler has the declared type, and runs once.
    unsafe { __cxa_atexit(run_at_any_status, check, std::ptr::null_mut()) };
}
