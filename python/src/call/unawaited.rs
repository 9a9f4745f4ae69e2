//! The errors of calls that nobody has waited for, which make the process's exit fail.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use ringfuse::Communicator;
use ringfuse::erased::{self, Progress};

use crate::error::{Failure, knows_of_end, knows_of_lost_ranks};

/// A call whose error no later call would raise.
pub(super) trait Watched: Send {
    fn comm(&self) -> &Communicator;

    fn is_send(&self) -> bool;

    /// The call's failure, unless the program has been told of it.
    fn unreported_failure(&self) -> Option<Arc<Failure>>;
}

// These locks are taken only under the GIL, and by the exit handler.
static ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// The operations that the program has left running.
static RUNNING: Mutex<Vec<Progress>> = Mutex::new(Vec::new());
/// The watched calls that are not settled, by their addresses.
static WATCHED: Mutex<BTreeMap<usize, Box<dyn Watched>>> = Mutex::new(BTreeMap::new());
/// The watched calls that had failed unnoticed when their job was closed. The program may yet wait for them.
static FAILED: Mutex<Vec<Box<dyn Watched>>> = Mutex::new(Vec::new());

pub fn add_error(error: String) {
    ERRORS.lock().push(error);
}

pub fn add_running(operation: Progress) {
    RUNNING.lock().push(operation);
}

/// Comes after the jobs have been closed, which ends all operations.
pub fn first_error() -> Option<String> {
    let error_of = |operation: &Progress| Some(operation.outcome()?.err()?.to_string());
    let error = ERRORS.lock().first().cloned().or_else(|| RUNNING.lock().iter().find_map(error_of));
    error.or_else(|| FAILED.lock().iter().find_map(|call| unnoticed_error(&**call)))
}

pub(super) fn watch(address: usize, call: impl Watched + 'static) {
    WATCHED.lock().insert(address, Box::new(call));
}

/// The caller has a reference to the call, so this does not free it.
pub(super) fn unwatch(address: usize) {
    WATCHED.lock().remove(&address);
}

/// Stops watching the calls of a job that has been closed. Their errors count unless the program has left
/// the job `after_error`. This needs no GIL.
pub fn end_job(job: &Communicator, after_error: bool) {
    let is_of_job = |_: &_, call: &mut Box<dyn Watched>| erased::is_same_job(call.comm(), job);
    let mut calls: Vec<_> = WATCHED.lock().extract_if(.., is_of_job).map(|(_, it)| it).collect();
    calls.retain(|call| !after_error && unnoticed_error(&**call).is_some());
    FAILED.lock().append(&mut calls);
}

/// Comes before a new job starts, after which the handles of closed jobs can no longer be waited for.
pub fn keep_errors_of_closed_jobs() {
    let calls = std::mem::take(&mut *FAILED.lock());
    ERRORS.lock().extend(calls.iter().find_map(|call| unnoticed_error(&**call)));
}

fn unnoticed_error(call: &dyn Watched) -> Option<String> {
    let failure = call.unreported_failure()?;
    let is_expected = if call.is_send() { knows_of_end() } else { knows_of_lost_ranks() };
    match &*failure {
        _ if failure.is_about_ranks() && is_expected => None,
        Failure::Library(_, why) | Failure::Refused(why) => Some(why.clone()),
        Failure::Python(_) => Some("making its result has raised an exception".into()),
    }
}

/// For a forked child, which has none of its parent's calls.
pub fn forget_all() {
    ERRORS.lock().clear();
    RUNNING.lock().clear();
    std::mem::forget(std::mem::take(&mut *WATCHED.lock()));
    std::mem::forget(std::mem::take(&mut *FAILED.lock()));
}
