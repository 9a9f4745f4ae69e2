//! The operations on GPUs whose results Python has been given before they were known to have succeeded.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfuse::erased::Progress;

use crate::error::exception;

/// How long any wait goes on before Python gets to run its signal handlers.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// The oldest comes first. One that has failed stays. The lock is taken only under the GIL.
static UNCONFIRMED: Mutex<VecDeque<Progress>> = Mutex::new(VecDeque::new());

pub fn add(operation: Progress) {
    let mut operations = UNCONFIRMED.lock();
    operations.push_back(operation);
    drop_confirmed(&mut operations);
}

fn drop_confirmed(operations: &mut VecDeque<Progress>) {
    while operations.pop_front_if(|it| it.outcome() == Some(Ok(()))).is_some() {}
}

/// Waits until these operations have ended on all ranks, and raises the error of one that has failed.
#[pyfunction]
pub fn confirm(py: Python<'_>) -> PyResult<()> {
    // It is a copy, so that other threads cannot prolong the wait by adding operations.
    let operations = {
        let mut operations = UNCONFIRMED.lock();
        drop_confirmed(&mut operations);
        operations.clone()
    };
    operations.iter().try_for_each(|operation| {
        loop {
            if let Some(outcome) = operation.outcome() {
                return outcome.map_err(exception);
            }
            py.detach(|| operation.wait(SIGNAL_INTERVAL));
            py.check_signals()?;
        }
    })
}

/// For a new job or generation, which starts from restored values, and for a forked child.
#[pyfunction]
pub fn forget_unconfirmed() {
    UNCONFIRMED.lock().clear();
}
