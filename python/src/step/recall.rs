//! Uneven epochs of a sharded optimizer, whose active ranks recall the joined ranks for each step.

use pyo3::prelude::*;
use ringfuse::training::step::ShardedStep;

use super::members::Members;
use crate::error::exception;
use crate::waiting::wait;

/// Checks that the active ranks give the same `description`, and recalls the ranks that have joined.
/// Returns the rank of which those expect to hear what to do, or `None` if no rank had joined.
#[pyfunction]
pub fn agree_on_sharded_step(
    py: Python<'_>,
    set: &Members,
    description: &str,
    can_recall: bool,
) -> PyResult<Option<usize>> {
    let step = ShardedStep { description, ranks: &set.ranks(py)?, can_recall };
    let heard = set.say(py, &step.statement())?;
    if !step.needs_recall(&heard).map_err(exception)? {
        return Ok(None);
    }
    let lowest_active = wait(py, set.comm(py)?.recall_async())?;
    Ok(Some(step.ranks[lowest_active]))
}
