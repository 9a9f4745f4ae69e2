//! The operations on GPUs whose results Python has been given before they were known to have succeeded.

use std::collections::VecDeque;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfuse::erased::Progress;

use crate::error::exception;
use crate::waiting::{Deadline, wait_until};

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
    for operation in &operations {
        wait_until(py, Deadline::NEVER, || operation.is_done(), |time| operation.wait(time))?;
        operation.outcome().transpose().map_err(exception)?;
    }
    Ok(())
}

/// For a new job or generation, which starts from restored values, and for a forked child.
#[pyfunction]
pub fn forget_unconfirmed() {
    UNCONFIRMED.lock().clear();
}
