//! Ctrl-Z, which suspends the ranks of all hosts until the shell continues the command.
//!
//! The terminal stops the command's first process, which is the one that the shell watches. The
//! supervisor must not stop with it, because the agents would take its silence for a broken connection.
//! So the supervisor ignores the terminal's signals, and keeps the job suspended for as long as the
//! first process is stopped. Following that state, and not the signals, means that their order cannot
//! matter.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use libc::{SIG_DFL, SIG_IGN, SIGTSTP, SIGTTIN, SIGTTOU};

/// The signals that [`ignore_stop_signals`] has found with their default action.
static CHANGED: OnceLock<Vec<i32>> = OnceLock::new();

/// Keeps the terminal from stopping this process.
#[allow(unsafe_code)]
pub fn ignore_stop_signals() {
    // SAFETY: ignoring a signal installs no handler.
    let ignore = |&signal: &i32| unsafe { libc::signal(signal, SIG_IGN) } != SIG_IGN;
    CHANGED.get_or_init(|| [SIGTSTP, SIGTTIN, SIGTTOU].into_iter().filter(ignore).collect());
}

/// Keeps the command's process from inheriting the effect of [`ignore_stop_signals`].
#[allow(unsafe_code)]
pub fn restore_stop_signals(command: &mut Command) {
    let changed = CHANGED.get().map_or(&[][..], Vec::as_slice);
    let restore = move || {
        for &signal in changed {
            // SAFETY: the default action is no handler.
            unsafe { libc::signal(signal, SIG_DFL) };
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(restore) };
}
