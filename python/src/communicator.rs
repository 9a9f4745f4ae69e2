//! A communicator for Python, with one entry for each operation.
//!
//! An entry takes lists of operands. An operand is an [`Array`](crate::array::Array), a
//! [`Staged`](crate::call::Staged) one, or anything that has DLPack or a buffer. The entry returns a
//! handle. If it raises instead, it has refused the call's round, so the other ranks fail too.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySlice};
use ringfuse::erased::{self, Kind};

use crate::array::{Bytes, shared};
use crate::call::{
    Calls, Finish, Handle, Operands, Operation, Request, Role, Round, set_round_owed,
};
use crate::error::exception;
use crate::options::{CallOptions, Parts, ReduceOptions};
use crate::waiting::{Deadline, wait, wait_until};

type List<'a, 'py> = &'a Bound<'py, PyList>;
type Started<'py> = PyResult<Bound<'py, Handle>>;

/// How a join has ended.
#[pyclass(frozen, get_all, module = "ringfuse._native")]
pub struct Joined {
    /// A rank that has the newest weights.
    last_rank: usize,
    /// Whether the other ranks need this one for a step. It must join again after that step.
    is_recalled: bool,
}

#[pyclass(frozen, module = "ringfuse._native")]
pub struct Communicator {
    pub calls: Calls,
}

impl Communicator {
    pub fn new(comm: Arc<ringfuse::Communicator>) -> Self {
        Self { calls: Calls::new(comm, None) }
    }

    pub fn comm(&self) -> &Arc<ringfuse::Communicator> {
        &self.calls.comm
    }

    fn start<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        operation: Operation,
        lists: &[(Option<List<'_, 'py>>, Role)],
        finish: Option<Py<PyAny>>,
    ) -> Started<'py> {
        let py = call.py();
        let finish = finish.map_or(Finish::Usual, Finish::Python);
        let mut request =
            Request { operation, operands: Operands::default(), options: call.unbind(), finish };
        for (list, role) in lists {
            if let Some(list) = list
                && let Err(error) = request.operands.add(list, *role)
            {
                set_round_owed(false);
                return Err(self.calls.refuse_request(py, request, error));
            }
        }
        self.submit(py, request)
    }

    /// The call takes its round, whether or not this fails.
    pub fn submit<'py>(&self, py: Python<'py>, request: Request) -> Started<'py> {
        set_round_owed(false);
        let comm = self.comm();
        let wait_for_room = |time| erased::wait_for_room(comm, time);
        if !request.options.get().will_wait
            && let Err(error) =
                wait_until(py, Deadline::NEVER, || erased::has_room(comm), wait_for_room)
        {
            return Err(self.calls.refuse_request(py, request, error));
        }
        self.calls.start(py, request)
    }

    /// The role of an array in a call that has no outputs.
    pub fn role_in_place(&self, kind: Kind) -> Role {
        match kind {
            Kind::Broadcast { root } if root == self.rank() => Role::Broadcast,
            _ if kind.has_result_on(self.rank()) => Role::InPlace,
            _ => Role::Input,
        }
    }

    /// For an operation whose result has the shape of its input, and replaces it unless there are outputs.
    fn start_in_place<'py>(
        &self,
        call: Bound<'py, CallOptions>,
        kind: Kind,
        arrays: List<'_, 'py>,
        outputs: Option<List<'_, 'py>>,
    ) -> Started<'py> {
        let role = if outputs.is_some() { Role::Input } else { self.role_in_place(kind) };
        self.start(
            call,
            Operation::of(kind),
            &[(Some(arrays), role), (outputs, Role::Output)],
            None,
        )
    }
}

#[pymethods]
impl Communicator {
    #[getter]
    fn rank(&self) -> usize {
        let rank = self.comm().rank();
        self.shuffled_ranks().map_or(rank, |ranks| ranks[rank])
    }

    /// The ranks in the order in which their parts lie in an array, if that is not the rising one. A
    /// handle's `source` is an index into this too.
    #[getter]
    fn shuffled_ranks(&self) -> Option<&[usize]> {
        Some(&self.calls.order.as_ref()?.numbering.as_ref()?.ranks)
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
        // In a communicator that keeps order, each rank's part is one row unless there are `parts`.
        let is_even = self.calls.order.is_some() && outputs.is_some() && parts.is_none();
        let operation = Operation::OnArrays { kind: Kind::Allgather, splits: None, parts, is_even };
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
        let operation = Operation::OnArrays {
            kind: Kind::Gather { root },
            splits: None,
            parts,
            is_even: false,
        };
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
        // On a rank with no inputs, the engine takes the outputs as arrays in place.
        let role = if inputs.is_some() { Role::Output } else { Role::InPlace };
        let lists = [(inputs, Role::Input), (Some(outputs), role)];
        self.start(call, Operation::of(Kind::Scatter { root }), &lists, None)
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
        let operation = Operation::OnArrays { kind: Kind::Alltoall, splits, parts, is_even: false };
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
        self.start(call, Operation::Barrier { is_unnamed: self.calls.order.is_some() }, &[], None)
    }

    /// Takes the round of a call that has raised `error` before it has reached its entry.
    fn refuse(&self, round: &Round, error: Bound<'_, PyBaseException>) -> PyResult<()> {
        set_round_owed(false);
        let py = error.py();
        let options = Py::new(py, CallOptions::default())?;
        self.calls.refuse(py, round.0.clone(), options, &PyErr::from_value(error.into_any()));
        Ok(())
    }

    fn join(&self, py: Python<'_>) -> PyResult<Joined> {
        let joined = wait(py, self.comm().join_async())?;
        Ok(Joined { last_rank: joined.last_rank(), is_recalled: joined.is_recalled() })
    }

    fn process_set(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Self> {
        new_process_set(py, self.comm(), ranks, None).map(Self::new)
    }

    // What involves no other rank.

    /// A DLPack capsule of so many zero bytes in a shared buffer.
    fn shared_buffer(&self, length: usize) -> PyResult<Bytes> {
        shared::allocate(self.comm(), length).map_err(exception)
    }

    /// The `Stats` of `ringfuse/_stats.py`.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        erased::check_process(self.comm()).map_err(exception)?;
        let stats = self.comm().stats();
        let fields = PyDict::new(py);
        fields.set_item("operations", stats.operations())?;
        fields.set_item("bytes", stats.bytes())?;
        fields.set_item("batches", stats.batches())?;
        fields.set_item("planned", stats.planned())?;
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

/// If the other ranks do not make this call within the `timeout`, `parent` fails.
pub fn new_process_set(
    py: Python<'_>,
    parent: &ringfuse::Communicator,
    ranks: Vec<usize>,
    timeout: Option<Duration>,
) -> PyResult<Arc<ringfuse::Communicator>> {
    let pending = parent.process_set_async(ranks);
    if let Some(timeout) = timeout {
        erased::progress_to_end(&pending).set_timeout(timeout);
    }
    wait(py, pending).map(Arc::new)
}
