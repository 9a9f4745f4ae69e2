//! Carries the statements of the [step's state machine](super::step) over a communicator.

use super::step::{Description, GATHER_NAME, Heard, Remedies, SUM_NAME, Statement};
use crate::{Communicator, ReduceOp, Result};

/// Blocks until all ranks that have not joined have made their statements.
pub(super) fn say(comm: &Communicator, statement: &Statement) -> Result<Heard> {
    if let Some(mut sums) = statement.summands() {
        comm.allreduce(SUM_NAME, &mut sums, ReduceOp::Sum)?;
        if let Some(heard) = statement.if_unanimous(sums) {
            return Ok(heard);
        }
    }
    let all = comm.allgather(GATHER_NAME, statement.bytes())?;
    Ok(Heard::gathered(all.as_slice(), all.counts(), 0..comm.size()))
}

/// Fails on all ranks unless their descriptions are equal.
pub(super) fn compare(comm: &Communicator, own: &Description, remedies: Remedies) -> Result<()> {
    Description::check(&say(comm, &own.statement())?, remedies)
}
