//! One call as its caller has described it, and its way into the engine and out again.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use ringfuse::cuda::LocalEnd;
use ringfuse::erased::{self, Call, Kind, Output, Progress, RawTensors, Storage};
use ringfuse::{Communicator, Pending, UNNAMED};

use super::operands::{Loaded, Operands, Role};
use super::round::Match;
use super::stream::Stream;
use super::unconfirmed;
use crate::array::{Array, Bytes};
use crate::error::{Failure, describe_error};
use crate::options::{CallOptions, Parts};
use crate::torch::tensor_of;

/// The engine may drop the arrays on a thread of its own, where PyO3 only queues them for the next holder
/// of the GIL.
type InEngine = Pending<Vec<Output>, Loaded>;

pub enum Operation {
    OnArrays {
        kind: Kind,
        splits: Option<Vec<usize>>,
        parts: Option<Py<Parts>>,
        is_even: bool,
    },
    Barrier {
        is_unnamed: bool,
    },
    /// Takes the place of a call that has failed on this rank.
    Refusal {
        round: Match,
        reason: String,
    },
}

impl Operation {
    pub fn of(kind: Kind) -> Self {
        Self::OnArrays { kind, splits: None, parts: None, is_even: false }
    }

    pub fn refusal(py: Python<'_>, round: Match, error: &PyErr) -> Self {
        mark_round_as_failed(py, error);
        Self::Refusal { round, reason: describe_error(error.value(py)) }
    }

    /// The kind of a send or a receive, or of its refusal.
    pub fn transfer(&self) -> Option<Kind> {
        match self {
            Self::OnArrays { kind, .. } => kind.is_transfer().then_some(*kind),
            Self::Refusal { round: Match::Transfer(kind), .. } => Some(*kind),
            _ => None,
        }
    }
}

pub struct Request {
    pub operation: Operation,
    pub operands: Operands,
    pub options: Py<CallOptions>,
    pub finish: Finish,
}

/// What makes a call's result.
pub enum Finish {
    /// It is a list of [`Gathered`] if the engine has allocated any, and else the result in the call's options.
    Usual,
    /// This function gets that list.
    Python(Py<PyAny>),
    /// It is a tensor of PyTorch's, with the one result that the engine has allocated on the host.
    Tensor,
}

/// A result that the engine has allocated.
#[pyclass(frozen, get_all, module = "ringfuse._native")]
pub struct Gathered {
    /// A DLPack capsule of bytes. On a GPU, it is what the stream's `allocate` has made.
    memory: Py<PyAny>,
    /// How many rows came from each rank.
    counts: Vec<usize>,
}

/// A request that the engine has taken.
pub struct Submitted {
    pub pending: InEngine,
    loaded: Loaded,
    /// Whether the caller's wait ends at the launch, and leaves the rest to the stream.
    ends_at_launch: bool,
}

impl Submitted {
    pub fn progress_to_ready(&self) -> Progress {
        let launch = erased::progress_to_launch(&self.pending).filter(|_| self.ends_at_launch);
        launch.unwrap_or_else(|| erased::progress_to_end(&self.pending))
    }

    pub fn progress_if_not_ready(&self) -> Option<Progress> {
        if erased::has_ended(&self.pending) {
            return None;
        }
        Some(self.progress_to_ready()).filter(|progress| !progress.is_done())
    }
}

pub struct Finished {
    pub result: Option<Py<PyAny>>,
    /// The rank that has sent the array of a receive.
    pub source: Option<usize>,
    /// What each stream must wait for that uses the result.
    pub end: Option<LocalEnd>,
}

impl Finished {
    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self {
            result: self.result.as_ref().map(|result| result.clone_ref(py)),
            source: self.source,
            end: self.end.clone(),
        }
    }
}

impl Request {
    pub fn round(&self) -> Match {
        match &self.operation {
            Operation::Refusal { round, .. } => round.clone(),
            Operation::Barrier { is_unnamed: false } => Match::Barrier,
            Operation::Barrier { is_unnamed: true } => Match::Name(UNNAMED.into()),
            Operation::OnArrays { kind, .. } if kind.is_transfer() => Match::Transfer(*kind),
            Operation::OnArrays { .. } => Match::Name(self.options.get().name().into()),
        }
    }

    /// Takes the call's round, so that the other ranks fail too.
    pub fn refuse(&self, py: Python<'_>, comm: &Communicator, failure: Failure) -> Failure {
        self.round().refuse(comm, &failure.message(py));
        if let Failure::Python(error) = &failure {
            mark_round_as_failed(py, error);
        }
        failure
    }

    /// The call has taken its round when this returns, whether or not it has failed. One that
    /// `waits_for_end` is waited for at once, and on a GPU until its end.
    pub fn submit(
        &self,
        py: Python<'_>,
        comm: &Communicator,
        waits_for_end: bool,
    ) -> Result<Submitted, Failure> {
        let refuse = |failure| self.refuse(py, comm, failure);
        let stream = self.stream(py);
        if let Some(stream) = stream.filter(|_| self.operands.has_staged()) {
            stream.get().order_after_calls().map_err(refuse)?;
        }
        let loaded = self.operands.load(py).map_err(|error| refuse(error.into()))?;
        let owner = loaded.iter().map(|array| array.clone_ref(py)).collect();
        // Once the engine has the call, it takes the round itself, even if it refuses the call.
        let pending = match &self.operation {
            Operation::OnArrays { kind, splits, parts, is_even } => {
                let tensors = self.raw_tensors(*kind, &loaded, stream).map_err(refuse)?;
                let name = self.options.get().name();
                let parts = parts.as_ref().map(|parts| &parts.get().0);
                let call =
                    Call { name, kind: *kind, splits: splits.as_deref(), parts, is_even: *is_even };
                erased::submit(comm, call, tensors, owner, waits_for_end)
            }
            Operation::Barrier { is_unnamed } => {
                erased::barrier(comm, *is_unnamed, owner, waits_for_end)
            }
            Operation::Refusal { reason, .. } => {
                return Err(refuse(Failure::Refused(reason.clone())));
            }
        };
        let pending = pending.map_err(refusal_or_failure)?;
        let ends_at_launch = !waits_for_end && stream.is_some();
        Ok(Submitted { pending, loaded, ends_at_launch })
    }

    fn stream<'py>(&self, py: Python<'py>) -> Option<&Bound<'py, Stream>> {
        self.options.get().stream.as_ref().map(|stream| stream.bind(py))
    }

    /// Pairs each input with its output, if it has one.
    fn raw_tensors(
        &self,
        kind: Kind,
        loaded: &[Py<Array>],
        stream: Option<&Bound<'_, Stream>>,
    ) -> Result<RawTensors<'static>, Failure> {
        let gpu = stream.map(Stream::location);
        let refused = |why: &str| Failure::Refused(format!("{kind}: {why}"));
        let raw = |array: &Py<Array>, is_written| {
            let element = &array.get().layout.element;
            if let Some(options) = kind.options().filter(|it| !element.can_be_reduced_by(it.op)) {
                let why = format!("{:?} is not supported for elements of {element}", options.op);
                return Err(refused(&why));
            }
            // SAFETY: the engine gets the loaded arrays as the owner of the call's memory.
            unsafe { array.get().raw(gpu.as_ref(), is_written, !kind.keeps_shape()) }
                .map_err(refused)
        };
        let is_input = |role| matches!(role, Role::Input | Role::InPlace | Role::Broadcast);
        let count = self.operands.iter().filter(|operand| is_input(operand.role)).count();
        let (inputs, outputs) = loaded.split_at(count);
        if inputs.is_empty() {
            return Err(refused("the group has no tensors"));
        } else if !outputs.is_empty() && outputs.len() != count {
            return Err(refused(&format!("{count} inputs have {} outputs", outputs.len())));
        }
        let mut tensors = RawTensors::with_capacity(count);
        for (index, (operand, array)) in self.operands.iter().zip(inputs).enumerate() {
            let input = raw(array, operand.is_written())?;
            tensors.push(match (outputs.get(index), kind) {
                (None, _) => input,
                (Some(output), Kind::Scatter { .. }) => raw(output, true)?.with_input(input),
                (Some(output), _) => input.with_output(raw(output, true)?),
            });
        }
        Ok(tensors)
    }

    /// Takes the result from the engine, where it must be ready, and gives it to the caller's arrays.
    pub fn finish(&self, py: Python<'_>, submitted: Submitted) -> Result<Finished, Failure> {
        let Submitted { pending, loaded, ends_at_launch } = submitted;
        let stream = self.stream(py);
        let is_captured = || LocalEnd::of(&pending).is_some_and(|end| end.is_captured());
        let (mut outputs, mut end) = match stream.filter(|_| ends_at_launch || is_captured()) {
            Some(stream) => unconfirmed::take(stream, pending).map(|(it, end)| (it, Some(end)))?,
            None => (erased::take_result(pending)?, None),
        };
        if let Finish::Tensor = self.finish {
            let Output { storage, shape, .. } = outputs.remove(0);
            let storage = storage.expect("the call has no output");
            let tensor = tensor_of(py, storage, loaded[0].get().layout.element.dtype, &shape)?;
            return Ok(Finished { result: Some(tensor), source: None, end });
        }
        let source = outputs.first().and_then(|output| output.source);
        let mut gathered = Vec::new();
        for Output { storage, counts, .. } in outputs {
            if let Some(storage) = storage {
                gathered.push(Gathered { memory: memory_of(py, storage)?, counts });
            }
        }
        let owners = loaded.iter().filter_map(|array| array.get().owner.as_ref());
        if let Some(stream) = stream {
            Stream::hand_over(stream, owners.chain(gathered.iter().map(|it| &it.memory)))?;
        }
        let has_copied =
            self.operands.store(py, &loaded)? || matches!(self.finish, Finish::Python(_));
        let result = match &self.finish {
            Finish::Python(finish) => Some(finish.call1(py, (gathered,))?),
            _ if gathered.is_empty() => {
                self.options.get().result.as_ref().map(|it| it.clone_ref(py))
            }
            _ => Some(gathered.into_pyobject(py)?.into_any().unbind()),
        };
        if let Some((stream, end)) = stream.zip(end.as_mut()).filter(|_| has_copied) {
            end.postpone(&stream.get().current(py)?)?;
            // The next call on this memory must find the copies done.
            end.order(&stream.get().raw)?;
        }
        Ok(Finished { result, source, end })
    }
}

/// For an error from a submission.
pub(super) fn refusal_or_failure(error: ringfuse::Error) -> Failure {
    match error.kind() {
        ringfuse::ErrorKind::InvalidArgument => Failure::Refused(error.to_string()),
        _ => error.into(),
    }
}

/// All ranks fail in that round, so a front's outer call must not refuse its own round for the same error.
fn mark_round_as_failed(py: Python<'_>, error: &PyErr) {
    let _ = error.value(py).setattr("_is_refused", true);
}

fn memory_of(py: Python<'_>, storage: Storage) -> PyResult<Py<PyAny>> {
    match storage {
        Storage::Device(owner) => owner.downcast().map(|owner| *owner).map_err(|_| {
            PyRuntimeError::new_err("a result cannot be allocated on a GPU while Python exits")
        }),
        host => Bytes::new(host).into_pyobject(py).map(Bound::unbind),
    }
}
