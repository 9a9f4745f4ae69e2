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
use ringfuse::erased::{self, Call, Kind, Location, Parts, Shape};
use ringfuse::{Compression, Divisor, ErrorKind, ReduceOp, ReduceOptions, UNNAMED};

use crate::dlpack::Bytes;
use crate::error::{RefusedError, exception};
use crate::handle::{Handle, Submitted, duration, wait};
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
pub struct Communicator {
    comm: Arc<ringfuse::Communicator>,
    /// How long each collective may take. Without this, only the job's stall timeout applies.
    timeout: Mutex<Option<Duration>>,
}

/// The shapes that a rank sends, and those that it expects.
type PartShapes = (Vec<Vec<usize>>, Vec<Vec<usize>>);

impl Communicator {
    pub fn new(comm: Arc<ringfuse::Communicator>) -> Self {
        Self { comm, timeout: Mutex::new(None) }
    }

    fn handle_of(
        &self,
        submitted: ringfuse::Result<Submitted>,
        timeout: Option<Duration>,
        will_wait: bool,
    ) -> PyResult<Handle> {
        let pending = submitted.map_err(|why| match why.kind() {
            ErrorKind::InvalidArgument => RefusedError::new_err(why.to_string()),
            _ => exception(why),
        })?;
        if let Some(timeout) = timeout.filter(|_| !pending.is_done()) {
            erased::progress_to_end(&pending).set_timeout(timeout);
        }
        Ok(Handle::new(pending, will_wait, self.comm.clone()))
    }
}

#[pymethods]
impl Communicator {
    #[getter]
    fn rank(&self) -> usize {
        self.comm.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.comm.size()
    }

    /// For each rank, the number of its host.
    #[getter]
    fn hosts(&self) -> Vec<usize> {
        (0..self.comm.size()).filter_map(|rank| self.comm.host_of(rank)).collect()
    }

    /// The first row and the number of rows that this rank gets from a reducescatter of `rows` rows.
    fn row_share(&self, rows: usize) -> (usize, usize) {
        let share = erased::row_share(rows, self.comm.rank(), self.comm.size());
        (share.start, share.len())
    }

    /// Starts an operation. `call` is the name, the operation and its arguments.
    ///
    /// `outputs` is empty or has one tensor for each input, and `owner` keeps the
    /// memory of all those tensors alive. For tensors on a GPU, `gpu` is the device, its stream, and
    /// the function that allocates results.
    #[pyo3(signature = (call, inputs, outputs, owner, gpu, will_wait, parts = None))]
    #[allow(clippy::too_many_arguments)]
    fn submit(
        &self,
        call: (PyBackedStr, PyBackedStr, Bound<'_, PyAny>),
        inputs: Vec<Tensor>,
        outputs: Vec<Tensor>,
        owner: Py<PyAny>,
        gpu: Option<(usize, usize, Py<PyAny>)>,
        will_wait: bool,
        parts: Option<PartShapes>,
    ) -> PyResult<Handle> {
        let (name, operation, arguments) = call;
        let kind = kind_of(&operation, &arguments)?;
        let splits: Option<Vec<usize>> = match kind {
            Kind::Alltoall => arguments.extract()?,
            _ => None,
        };
        let shapes = |shapes: Vec<Vec<usize>>| shapes.into_iter().map(Shape::from).collect();
        let parts = parts.map(|(sent, due)| Parts { sent: shapes(sent), expected: shapes(due) });
        let location = gpu.map_or(Ok(Location::Host), on_gpu)?;
        let tensors = raw_tensors(inputs, outputs, &location, kind, self.comm.rank())?;
        let call = Call { name: &name, kind, splits: splits.as_deref(), parts: parts.as_ref() };
        // From here on the library takes the round, even if it refuses the call.
        set_round_owed(false);
        let submitted = erased::submit(&self.comm, call, tensors, owner, will_wait);
        // A receive may be started long before its send, so its timeout begins only with a wait.
        let timeout = self.timeout.lock().filter(|_| !kind.is_transfer());
        self.handle_of(submitted, timeout, will_wait)
    }

    /// Starts a barrier that matches by its order, as the unnamed collectives do.
    fn unnamed_barrier(&self, py: Python<'_>, will_wait: bool) -> PyResult<Handle> {
        set_round_owed(false);
        let submitted = erased::unnamed_barrier(&self.comm, py.None(), will_wait);
        // Making an exception may release the GIL, so the lock must be free by then.
        let timeout = *self.timeout.lock();
        self.handle_of(submitted, timeout, will_wait)
    }

    /// Gives each later collective so many seconds, after which the communicator fails.
    fn set_timeout(&self, seconds: f64) {
        *self.timeout.lock() = Some(duration(seconds));
    }

    /// Leaves without waiting. The operations that need this rank fail, with the `error` if there is one.
    fn leave(&self, error: Option<&str>) {
        erased::leave(&self.comm, error);
    }

    /// Takes the round of a call that has failed before `submit`. A barrier has `None` for a name.
    ///
    /// The caller is about to raise the call's own exception, so an error here is dropped. It would
    /// mean that the job is over, or that the name is in use and the call therefore has no round.
    fn refuse(&self, name: Option<&str>, reason: &Bound<'_, PyString>) {
        let _ = match name {
            Some(name) => self.comm.refuse(name, &reason.to_string_lossy()),
            None => erased::refuse_barrier(&self.comm, &reason.to_string_lossy()),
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
            let _ = erased::refuse(&self.comm, Call::new(UNNAMED, kind), &reason.to_string_lossy());
        }
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        set_round_owed(false);
        wait(py, self.comm.barrier_async())
    }

    fn join(&self, py: Python<'_>) -> PyResult<usize> {
        wait(py, self.comm.join_async()).map(|joined| joined.last_rank())
    }

    /// If the other ranks do not make this call within `seconds`, this communicator fails.
    #[pyo3(signature = (ranks, seconds = None))]
    fn process_set(
        &self,
        py: Python<'_>,
        ranks: Vec<usize>,
        seconds: Option<f64>,
    ) -> PyResult<Self> {
        let pending = self.comm.process_set_async(ranks);
        if let Some(seconds) = seconds {
            erased::progress_to_end(&pending).set_timeout(duration(seconds));
        }
        wait(py, pending).map(|set| Self::new(set.into()))
    }

    /// A DLPack capsule of so many zero bytes in a shared buffer.
    fn shared_buffer(&self, len: usize) -> PyResult<Bytes> {
        shared::allocate(&self.comm, len).map_err(exception)
    }

    /// The fields of Python's `Stats`, in their order.
    fn stats(&self) -> (u64, u64, u64, u64, f64, Vec<f64>, f64, f64) {
        let stats = self.comm.stats();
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
        py.detach(|| self.comm.start_timeline(path)).map_err(exception)
    }

    fn stop_timeline(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.comm.stop_timeline()).map_err(exception)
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
