//! The errors of calls that nobody has waited for, which make the process's exit fail.

use parking_lot::Mutex;
use ringfuse::erased::Progress;

static ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// The operations that the program has left running.
static RUNNING: Mutex<Vec<Progress>> = Mutex::new(Vec::new());

pub fn add_error(error: String) {
    ERRORS.lock().push(error);
}

pub fn add_running(operation: Progress) {
    RUNNING.lock().push(operation);
}

/// Comes after the jobs have been closed, which ends all operations.
pub fn first_error() -> Option<String> {
    let error_of = |operation: &Progress| Some(operation.outcome()?.err()?.to_string());
    ERRORS.lock().first().cloned().or_else(|| RUNNING.lock().iter().find_map(error_of))
}
