//! A communicator for Python. All collectives on tensors go through its one `submit`.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyString;
use ringfuse::erased::{self, Call, Kind, Location};
use ringfuse::{Compression, Divisor, ErrorKind, ReduceOp, ReduceOptions, UNNAMED};

use crate::dlpack::Bytes;
use crate::error::{RefusedError, exception};
use crate::handle::{Handle, wait};
use crate::shared;
use crate::tensors::{Tensor, on_gpu, raw_tensors};

thread_local! {
    static IS_ROUND_OWED: Cell<bool> = const { Cell::new(false) };
}

/// Sets whether this thread is in a call that has yet to take its round, and returns the old value.
///
/// `_runtime/guard.py` explains the flag. It lives here so that `submit` can clear it in the same step
/// as it takes the round. In Python, a `KeyboardInterrupt` could come between the two.
#[pyfunction]
pub fn set_round_owed(is_owed: bool) -> bool {
    IS_ROUND_OWED.replace(is_owed)
}

#[pyclass(frozen)]
pub struct Communicator(pub Arc<ringfuse::Communicator>);

#[pymethods]
impl Communicator {
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// For each rank, the number of its host.
    #[getter]
    fn hosts(&self) -> Vec<usize> {
        (0..self.0.size()).filter_map(|rank| self.0.host_of(rank)).collect()
    }

    /// The first row and the number of rows that this rank gets from a reducescatter of `rows` rows.
    fn row_share(&self, rows: usize) -> (usize, usize) {
        let share = erased::row_share(rows, self.0.rank(), self.0.size());
        (share.start, share.len())
    }

    /// Starts an operation. `call` is the name, the operation and its arguments.
    ///
    /// `outputs` is empty or has one tensor for each input, and `owner` keeps the
    /// memory of all those tensors alive. For tensors on a GPU, `gpu` is the device, its stream, and
    /// the function that allocates results.
    fn submit(
        &self,
        call: (PyBackedStr, PyBackedStr, Bound<'_, PyAny>),
        inputs: Vec<Tensor>,
        outputs: Vec<Tensor>,
        owner: Py<PyAny>,
        gpu: Option<(usize, usize, Py<PyAny>)>,
        will_wait: bool,
    ) -> PyResult<Handle> {
        let (name, operation, arguments) = call;
        let kind = kind_of(&operation, &arguments)?;
        let splits: Option<Vec<usize>> = match kind {
            Kind::Alltoall => arguments.extract()?,
            _ => None,
        };
        let orders_stream = gpu.is_some() && !will_wait;
        let location = gpu.map_or(Ok(Location::Host), on_gpu)?;
        let tensors = raw_tensors(inputs, outputs, &location, kind, self.0.rank())?;
        let call = Call { name: &name, kind, splits: splits.as_deref() };
        // From here on the library takes the round, even if it refuses the call.
        set_round_owed(false);
        match erased::submit(&self.0, call, tensors, owner, will_wait) {
            Ok(pending) => Ok(Handle {
                pending: Mutex::new(Some(pending)),
                orders_stream,
                will_wait,
                origin: Default::default(),
                _comm: self.0.clone(),
            }),
            Err(why) if why.kind() == ErrorKind::InvalidArgument => {
                Err(RefusedError::new_err(why.to_string()))
            }
            Err(why) => Err(exception(why)),
        }
    }

    /// Takes the round of a call that has failed before `submit`. A barrier has `None` for a name.
    ///
    /// The caller is about to raise the call's own exception, so an error here is dropped. It would
    /// mean that the job is over, or that the name is in use and the call therefore has no round.
    fn refuse(&self, name: Option<&str>, reason: &Bound<'_, PyString>) {
        let _ = match name {
            Some(name) => self.0.refuse(name, &reason.to_string_lossy()),
            None => erased::refuse_barrier(&self.0, &reason.to_string_lossy()),
        };
    }

    /// Does what `refuse` does for a send or a receive.
    fn refuse_transfer(
        &self,
        operation: &str,
        arguments: Bound<'_, PyAny>,
        reason: &Bound<'_, PyString>,
    ) {
        if let Ok(kind) = kind_of(operation, &arguments) {
            let _ = erased::refuse(&self.0, Call::new(UNNAMED, kind), &reason.to_string_lossy());
        }
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        set_round_owed(false);
        wait(py, &Mutex::new(Some(self.0.barrier_async())))
    }

    fn join(&self, py: Python<'_>) -> PyResult<usize> {
        wait(py, &Mutex::new(Some(self.0.join_async()))).map(|joined| joined.last_rank())
    }

    fn process_set(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Self> {
        wait(py, &Mutex::new(Some(self.0.process_set_async(ranks)))).map(|set| Self(set.into()))
    }

    /// A DLPack capsule of so many zero bytes in a shared buffer.
    fn shared_buffer(&self, len: usize) -> PyResult<Bytes> {
        shared::allocate(&self.0, len).map_err(exception)
    }

    /// The fields of Python's `Stats`, in their order.
    fn stats(&self) -> (u64, u64, u64, u64, f64, Vec<f64>, f64, f64) {
        let stats = self.0.stats();
        let waits = stats.waited_for().iter().map(Duration::as_secs_f64).collect();
        let [transfer, compute, wait] =
            [stats.transfer_time(), stats.compute_time(), stats.wait_time()]
                .map(|it| it.as_secs_f64());
        (
            stats.operations(),
            stats.bytes(),
            stats.batches(),
            stats.fallbacks(),
            transfer,
            waits,
            compute,
            wait,
        )
    }

    fn start_timeline(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.start_timeline(path)).map_err(exception)
    }

    fn stop_timeline(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.stop_timeline()).map_err(exception)
    }
}

fn kind_of(operation: &str, arguments: &Bound<'_, PyAny>) -> PyResult<Kind> {
    Ok(match operation {
        "allreduce" => Kind::Allreduce(reduce_options(arguments)?),
        "reducescatter" => Kind::Reducescatter(reduce_options(arguments)?),
        "allgather" => Kind::Allgather,
        "alltoall" => Kind::Alltoall,
        "broadcast" => Kind::Broadcast { root: arguments.extract()? },
        "gather" => Kind::Gather { root: arguments.extract()? },
        "scatter" => Kind::Scatter { root: arguments.extract()? },
        "reduce" => {
            let (options, root) = arguments.extract()?;
            Kind::Reduce { options: reduce_options(&options)?, root }
        }
        "send" => arguments.extract().map(|(to, tag)| Kind::Send { to, tag })?,
        "receive" => arguments.extract().map(|(from, tag)| Kind::Receive { from, tag })?,
        other => return Err(PyValueError::new_err(format!("there is no operation {other}"))),
    })
}

/// Reads Horovod's number for the op, the prescale, the postscale and the number of the compression.
fn reduce_options(arguments: &Bound<'_, PyAny>) -> PyResult<ReduceOptions> {
    use ReduceOp::*;
    // Horovod has the first six. The seventh is `ActiveAverage`.
    const OPS: [ReduceOp; 10] =
        [Average, Sum, Adasum, Min, Max, Product, Average, BitAnd, BitOr, BitXor];
    let (given, prescale, postscale, compression): (Bound<'_, PyAny>, _, _, usize) =
        arguments.extract()?;
    let Some(number) = given.extract().ok().filter(|&number: &usize| number < OPS.len()) else {
        let known = "Average, ActiveAverage, Sum, Adasum, Min, Max or Product";
        return Err(PyValueError::new_err(format!("op is {given:?}, and not {known}")));
    };
    let divisor = if number == 6 { Divisor::Active } else { Divisor::Size };
    let compression = [Compression::None, Compression::F16, Compression::Bf16][compression];
    Ok(ReduceOptions::new(OPS[number])
        .divisor(divisor)
        .prescale(prescale)
        .postscale(postscale)
        .compression(compression))
}
