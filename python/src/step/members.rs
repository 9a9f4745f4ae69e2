//! A process set as Python describes it, and the collectives that carry the machine's statements.

use pyo3::prelude::*;
use pyo3::types::PyList;
use ringfuse::ReduceOp;
use ringfuse::training::step::{self, GATHER_NAME, Heard, SUM_NAME, SetId, Statement};

use crate::communicator::Communicator;
use crate::waiting::wait;

/// A process set that this rank is in. It keeps the rank in the set, so nothing stores it for long.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct Members {
    /// Python's own object for the set, which stays the same when the set gets other ranks.
    pub process_set: Py<PyAny>,
    /// A data loader's worker has only a stand-in here, which is no error until a round needs it.
    communicator: Py<PyAny>,
    /// The numbers that the set's ranks have in the job.
    ranks: Py<PyList>,
    pub members: step::Members,
}

#[pymethods]
impl Members {
    #[new]
    fn new(
        process_set: Py<PyAny>,
        communicator: Py<PyAny>,
        ranks: Bound<'_, PyList>,
        number: usize,
        epoch: u64,
    ) -> Self {
        let members = step::Members { number, size: ranks.len(), epoch };
        Self { process_set, communicator, ranks: ranks.unbind(), members }
    }
}

/// The id is the object's address, so the object must be kept for as long as the machine knows the id.
pub fn set_id(process_set: &Py<PyAny>) -> SetId {
    SetId(process_set.as_ptr().addr())
}

impl Members {
    pub fn id(&self) -> SetId {
        set_id(&self.process_set)
    }

    pub fn comm<'a>(&'a self, py: Python<'a>) -> PyResult<&'a ringfuse::Communicator> {
        let communicator = self.communicator.bind(py);
        if !communicator.is_instance_of::<Communicator>() {
            // The stand-in says why it cannot make collectives when it is asked for one.
            communicator.getattr("allreduce")?;
        }
        Ok(communicator.cast::<Communicator>()?.get().comm())
    }

    pub fn ranks(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.ranks.extract(py)
    }

    /// Returns when all ranks that have not joined have made their statements.
    pub fn say(&self, py: Python<'_>, statement: &Statement) -> PyResult<Heard> {
        let comm = self.comm(py)?;
        if let Some(summands) = statement.summands() {
            let sums = wait(py, comm.allreduce_async(SUM_NAME, summands, ReduceOp::Sum))?;
            if let Some(heard) = statement.if_unanimous(sums) {
                return Ok(heard);
            }
        }
        let all = wait(py, comm.allgather_async(GATHER_NAME, statement.bytes().to_vec()))?;
        Ok(Heard::gathered(all.as_slice(), all.counts(), self.ranks(py)?))
    }
}
