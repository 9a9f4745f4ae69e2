//! A communicator for Python, with one entry for each operation.
//!
//! An entry takes lists of operands. An operand is an [`Array`](crate::array::Array), a
//! [`Staged`](crate::call::Staged) one, or anything that has DLPack or a buffer. The entry returns a
//! handle. If it raises instead, it has refused the call's round, so the other ranks fail too.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySlice};
use ringfuse::erased::{self, Kind};

use crate::array::{Bytes, shared};
use crate::call::{
    ADVICE, Calls, Handle, Operands, Operation, Order, Request, Role, Round, Timeouts,
    set_round_owed,
};
use crate::error::{ErrorKind, Failure, describe_error, exception};
use crate::options::{CallOptions, Parts, ReduceOptions};
use crate::waiting::{duration, wait};

type List<'a, 'py> = &'a Bound<'py, PyList>;
type Started<'py> = PyResult<Bound<'py, Handle>>;

#[pyclass(frozen, module = "ringfuse._native")]
pub struct Communicator(Calls);

impl Communicator {
    pub fn new(comm: Arc<ringfuse::Communicator>) -> Self {
        Self(Calls { comm, timeouts: Mutex::default(), order: None })
    }

    pub fn comm(&self) -> &Arc<ringfuse::Communicator> {
        &self.0.comm
    }

    fn start<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        operation: Operation,
        lists: &[(Option<List<'_, 'py>>, Role)],
        finish: Option<Py<PyAny>>,
    ) -> Started<'py> {
        set_round_owed(false);
        let py = call.py();
        let mut request =
            Request { operation, operands: Operands::default(), options: call.unbind(), finish };
        for (list, role) in lists {
            if let Some(list) = list
                && let Err(error) = request.operands.add(list, *role)
            {
                return Err(self.0.refuse(py, request, error));
            }
        }
        self.0.start(py, request)
    }

    /// For an operation whose result has the shape of its input, and replaces it unless there are outputs.
    fn start_in_place<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        kind: Kind,
        arrays: List<'_, 'py>,
        outputs: Option<List<'_, 'py>>,
    ) -> Started<'py> {
        let role = match (kind, outputs) {
            (Kind::Broadcast { root }, _) if root == self.rank() => Role::Broadcast,
            (_, None) if kind.has_result_on(self.rank()) => Role::InPlace,
            _ => Role::Input,
        };
        self.start(
            call,
            Operation::of(kind),
            &[(Some(arrays), role), (outputs, Role::Output)],
            None,
        )
    }

    fn order(&self) -> PyResult<&Order> {
        self.0
            .order
            .as_ref()
            .ok_or_else(|| PyValueError::new_err("the communicator keeps no order"))
    }

    fn timeout_of_waits(&self) -> Duration {
        self.0.timeouts.lock().of_waits.unwrap_or(Duration::MAX)
    }
}

#[pymethods]
impl Communicator {
    #[getter]
    fn rank(&self) -> usize {
        self.comm().rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.comm().size()
    }

    /// For each rank, the number of its host.
    #[getter]
    fn hosts(&self) -> Vec<usize> {
        (0..self.size()).filter_map(|rank| self.comm().host_of(rank)).collect()
    }

    /// The rows that this rank gets from a reducescatter of `rows` rows.
    fn row_share<'py>(&self, py: Python<'py>, rows: usize) -> Bound<'py, PySlice> {
        let share = erased::row_share(rows, self.rank(), self.size());
        PySlice::new(py, share.start as isize, share.end as isize, 1)
    }

    // The operations.

    #[pyo3(signature = (call, arrays, options, outputs = None))]
    fn allreduce<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        arrays: List<'_, 'py>,
        options: &ReduceOptions,
        outputs: Option<List<'_, 'py>>,
    ) -> Started<'py> {
        self.start_in_place(call, Kind::Allreduce(options.0), arrays, outputs)
    }

    fn reduce<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        arrays: List<'_, 'py>,
        options: &ReduceOptions,
        root: usize,
    ) -> Started<'py> {
        self.start_in_place(call, Kind::Reduce { options: options.0, root }, arrays, None)
    }

    fn reducescatter<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        inputs: List<'_, 'py>,
        options: &ReduceOptions,
        outputs: List<'_, 'py>,
    ) -> Started<'py> {
        let lists = [(Some(inputs), Role::Input), (Some(outputs), Role::Output)];
        self.start(call, Operation::of(Kind::Reducescatter(options.0)), &lists, None)
    }

    fn broadcast<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        arrays: List<'_, 'py>,
        root: usize,
    ) -> Started<'py> {
        self.start_in_place(call, Kind::Broadcast { root }, arrays, None)
    }

    /// Without `outputs`, the result is a list of `Gathered`, or what `finish` makes of that list.
    /// `finish_writes` has the caller's memory to which `finish` writes.
    #[pyo3(signature = (call, inputs, outputs = None, parts = None, finish = None, finish_writes = None))]
    fn allgather<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        inputs: List<'_, 'py>,
        outputs: Option<List<'_, 'py>>,
        parts: Option<Py<Parts>>,
        finish: Option<Py<PyAny>>,
        finish_writes: Option<List<'_, 'py>>,
    ) -> Started<'py> {
        let operation = Operation::OnArrays { kind: Kind::Allgather, splits: None, parts };
        let lists = [
            (Some(inputs), Role::Input),
            (outputs, Role::Output),
            (finish_writes, Role::WrittenByFinish),
        ];
        self.start(call, operation, &lists, finish)
    }

    /// Only the root has `outputs`.
    #[pyo3(signature = (call, inputs, root, outputs = None, parts = None))]
    fn gather<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        inputs: List<'_, 'py>,
        root: usize,
        outputs: Option<List<'_, 'py>>,
        parts: Option<Py<Parts>>,
    ) -> Started<'py> {
        let operation = Operation::OnArrays { kind: Kind::Gather { root }, splits: None, parts };
        self.start(call, operation, &[(Some(inputs), Role::Input), (outputs, Role::Output)], None)
    }

    /// Only the root has `inputs`.
    #[pyo3(signature = (call, outputs, root, inputs = None))]
    fn scatter<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        outputs: List<'_, 'py>,
        root: usize,
        inputs: Option<List<'_, 'py>>,
    ) -> Started<'py> {
        match inputs {
            Some(inputs) => {
                self.start_in_place(call, Kind::Scatter { root }, inputs, Some(outputs))
            }
            None => self.start_in_place(call, Kind::Scatter { root }, outputs, None),
        }
    }

    /// `splits` has the rows for each rank, unless they are even. The rest is as in `allgather`.
    #[pyo3(signature = (call, inputs, splits = None, outputs = None, parts = None, finish = None))]
    fn alltoall<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        inputs: List<'_, 'py>,
        splits: Option<Vec<usize>>,
        outputs: Option<List<'_, 'py>>,
        parts: Option<Py<Parts>>,
        finish: Option<Py<PyAny>>,
    ) -> Started<'py> {
        let operation = Operation::OnArrays { kind: Kind::Alltoall, splits, parts };
        self.start(call, operation, &[(Some(inputs), Role::Input), (outputs, Role::Output)], finish)
    }

    fn send<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        arrays: List<'_, 'py>,
        to: usize,
        tag: u64,
    ) -> Started<'py> {
        self.start_in_place(call, Kind::Send { to, tag }, arrays, None)
    }

    /// A `source` of `None` stands for any rank.
    fn receive<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        arrays: List<'_, 'py>,
        source: Option<usize>,
        tag: u64,
    ) -> Started<'py> {
        self.start_in_place(call, Kind::Receive { from: source, tag }, arrays, None)
    }

    /// In a communicator that keeps order, a barrier matches by its order as the other collectives do.
    fn barrier<'py>(&self, call: Bound<'py, CallOptions>) -> Started<'py> {
        self.start(call, Operation::Barrier { is_unnamed: self.0.order.is_some() }, &[], None)
    }

    /// Takes the round of a call that has raised `error` before it has reached its entry.
    fn refuse(&self, round: &Round, error: Bound<'_, PyBaseException>) -> PyResult<()> {
        let py = error.py();
        let operation =
            Operation::refusal(py, round.0.clone(), &PyErr::from_value(error.into_any()));
        let call = Bound::new(py, CallOptions::new(None, false, None, None, None))?;
        // A refusal ends in an error like any other call that has failed.
        let _ = self.start(call, operation, &[], None);
        Ok(())
    }

    fn join(&self, py: Python<'_>) -> PyResult<usize> {
        wait(py, self.comm().join_async()).map(|joined| joined.last_rank())
    }

    /// If the other ranks do not make this call within `seconds`, this communicator fails.
    #[pyo3(signature = (ranks, seconds = None))]
    fn process_set(
        &self,
        py: Python<'_>,
        ranks: Vec<usize>,
        seconds: Option<f64>,
    ) -> PyResult<Self> {
        let pending = self.comm().process_set_async(ranks);
        if let Some(seconds) = seconds {
            erased::progress_to_end(&pending).set_timeout(duration(seconds));
        }
        wait(py, pending).map(|set| Self::new(set.into()))
    }

    /// Leaves without waiting. The operations that need this rank fail, with the `error` if there is one.
    fn leave(&self, error: Option<Bound<'_, PyBaseException>>) {
        erased::leave(self.comm(), error.as_ref().map(describe_error).as_deref());
    }

    // Keeping order. `call/order.rs` explains these.

    /// The same communicator, but keeping order among the calls that are made through the result.
    fn keeping_order(&self) -> Self {
        Self(Calls { order: Some(Order::default()), ..Self::new(self.comm().clone()).0 })
    }

    /// Gives each later call so many seconds, after which the communicator fails. Unless that
    /// `limits_collectives`, the job's stall timeout alone applies to a collective that the engine has.
    fn set_timeout(&self, seconds: f64, limits_collectives: bool) {
        let of_waits = Some(duration(seconds));
        let of_collectives = of_waits.filter(|_| limits_collectives);
        *self.0.timeouts.lock() = Timeouts { of_waits, of_collectives };
    }

    /// Comes before each collective, and waits for the callbacks that must make their calls first.
    fn wait_for_turn(&self, py: Python<'_>, is_in_backward: bool) -> PyResult<()> {
        if self.order()?.turns.wait(py, is_in_backward, self.timeout_of_waits())? {
            return Ok(());
        }
        // This rank can no longer keep its place in the order, so it leaves.
        let why = format!("a call has timed out behind a callback. {ADVICE}");
        self.order()?.abort(py);
        erased::leave(self.comm(), Some(&why));
        Err(Failure::Library(ErrorKind::Stalled, why).exception(py))
    }

    fn latest_collective(&self, py: Python<'_>) -> PyResult<Option<Py<Handle>>> {
        Ok(self.order()?.latest_collective(py))
    }

    fn finish_calls(&self, py: Python<'_>, knows_of_lost_ranks: bool) -> PyResult<()> {
        self.order()?.finish(py, self.timeout_of_waits(), knows_of_lost_ranks)
    }

    fn abort_calls(&self, py: Python<'_>) -> PyResult<()> {
        self.order().map(|order| order.abort(py))
    }

    fn limit_deferrals(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        self.order().map(|order| order.limit_deferrals(py, duration(seconds)))
    }

    fn check_at_exit(&self, py: Python<'_>, knows_of_lost_ranks: bool) -> PyResult<()> {
        self.order()?.check_at_exit(py, knows_of_lost_ranks)
    }

    // What involves no other rank.

    /// A DLPack capsule of so many zero bytes in a shared buffer.
    fn shared_buffer(&self, length: usize) -> PyResult<Bytes> {
        shared::allocate(self.comm(), length).map_err(exception)
    }

    /// The `Stats` of `ringfuse/_stats.py`.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let stats = self.comm().stats();
        let fields = PyDict::new(py);
        fields.set_item("operations", stats.operations())?;
        fields.set_item("bytes", stats.bytes())?;
        fields.set_item("batches", stats.batches())?;
        fields.set_item("fallbacks", stats.fallbacks())?;
        fields.set_item("transfer_seconds", stats.transfer_time().as_secs_f64())?;
        fields.set_item(
            "waited_for",
            Vec::from_iter(stats.waited_for().iter().map(Duration::as_secs_f64)),
        )?;
        fields.set_item("compute_seconds", stats.compute_time().as_secs_f64())?;
        fields.set_item("wait_seconds", stats.wait_time().as_secs_f64())?;
        py.import("ringfuse._stats")?.call_method("Stats", (), Some(&fields))
    }

    fn start_timeline(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.comm().start_timeline(path)).map_err(exception)
    }

    fn stop_timeline(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.comm().stop_timeline()).map_err(exception)
    }
}
