//! The operations on GPUs whose results Python has been given before they were known to have succeeded.

use std::collections::VecDeque;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfuse::Pending;
use ringfuse::cuda::{LocalEnd, wait_for_stream};
use ringfuse::erased::{self, Progress};

use super::stream::Stream;
use crate::error::{Failure, exception};
use crate::waiting::{Deadline, wait_until};

#[derive(Clone)]
struct Unconfirmed {
    end: Progress,
    local_end: LocalEnd,
}

/// The oldest comes first. One that has failed stays. The lock is taken only under the GIL.
static UNCONFIRMED: Mutex<VecDeque<Unconfirmed>> = Mutex::new(VecDeque::new());
/// For each device, the latest operation that has been captured in a graph, and its stream. The ranks say
/// nothing about a replay, so it counts as failed if the job has failed by its end.
static CAPTURED: Mutex<Vec<(Progress, Py<Stream>)>> = Mutex::new(Vec::new());

/// Does what [`Stream::take_at_launch`] does, and keeps the operation until it is confirmed.
pub fn take<T: Send, B: Send + 'static>(
    stream: &Bound<'_, Stream>,
    pending: Pending<T, B>,
) -> Result<(T, LocalEnd), Failure> {
    let end = erased::progress_to_end(&pending);
    let (result, local_end) = Stream::take_at_launch(stream, pending)?;
    if local_end.is_captured() {
        let mut captured = CAPTURED.lock();
        captured.retain(|(_, other)| other.get().index != stream.get().index);
        captured.push((end.clone(), stream.clone().unbind()));
    }
    let mut operations = UNCONFIRMED.lock();
    operations.push_back(Unconfirmed { end, local_end: local_end.clone() });
    drop_confirmed(&mut operations);
    Ok((result, local_end))
}

fn drop_confirmed(operations: &mut VecDeque<Unconfirmed>) {
    while operations.pop_front_if(|it| it.end.outcome() == Some(Ok(()))).is_some() {}
}

/// Waits until these operations have ended on all ranks, and raises the error of one that has failed.
#[pyfunction]
pub fn confirm(py: Python<'_>) -> PyResult<()> {
    let captured = Vec::from_iter(CAPTURED.lock().iter().map(|(_, stream)| stream.clone_ref(py)));
    for stream in captured {
        // After a failure, a replay may never end.
        check_replays()?;
        // A copy to the host would wait for the replays on the current stream too.
        let current = stream.get().current(py)?;
        py.detach(|| wait_for_stream(&current)).map_err(exception)?;
    }
    confirm_if(py, |_| true)
}

/// Does what [`confirm`] does for the operations on which a value in host memory can depend by now. It
/// never waits for a kernel of this rank.
#[pyfunction]
pub fn confirm_readable(py: Python<'_>) -> PyResult<()> {
    confirm_if(py, |it| it.end.is_done() || it.local_end.is_reached())
}

fn confirm_if(py: Python<'_>, matters: fn(&Unconfirmed) -> bool) -> PyResult<()> {
    // It is a copy, so that other threads cannot prolong the wait by adding operations.
    let mut operations = {
        let mut operations = UNCONFIRMED.lock();
        drop_confirmed(&mut operations);
        operations.clone()
    };
    if !operations.is_empty() {
        // Another thread's call may be holding the driver's lock.
        py.detach(|| operations.retain(matters));
    }
    for Unconfirmed { end, .. } in &operations {
        wait_until(py, Deadline::NEVER, || end.is_done(), |time| end.wait(time))?;
        end.outcome().transpose().map_err(exception)?;
    }
    check_replays()
}

fn check_replays() -> PyResult<()> {
    let failure = CAPTURED.lock().iter().find_map(|(operation, _)| operation.failure_of_job());
    failure.map(exception).map_or(Ok(()), Err)
}

/// For a new job or generation, which starts from restored values, and for a forked child.
#[pyfunction]
pub fn forget_unconfirmed() {
    UNCONFIRMED.lock().clear();
    CAPTURED.lock().clear();
}
