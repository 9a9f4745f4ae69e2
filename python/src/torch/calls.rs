//! The calls of `ringfuse.torch` on one plain tensor.
//!
//! Each function returns `None` if the call must take the general way, and has then done nothing. `comm` is
//! the process set's communicator, if it has one. A request from here equals the one that the general way
//! makes, so the ranks may take different ways.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;
use ringfuse::erased::{self, Kind};

use super::tensor::{lend_new, lend_with_storage, mark_overwritten, storage_of};
use super::{Torch, current_stream};
use crate::array::Array;
use crate::call::{Finish, Handle, Operands, Operation, Request, Role};
use crate::communicator::Communicator;
use crate::options::{CallOptions, ReduceOptions};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;
type Started<'py> = PyResult<Option<Bound<'py, Handle>>>;

/// The communicator and the tensor's memory, if the call can take the short way.
fn accept<'a>(
    comm: Object<'a, '_>,
    tensor: Object<'_, '_>,
) -> PyResult<Option<(&'a Communicator, Array)>> {
    let Ok(comm) = comm.cast_exact::<Communicator>() else { return Ok(None) };
    if !Torch::get(comm.py())?.is_eager(comm.py())? {
        return Ok(None);
    }
    Ok(lend_with_storage(tensor, || storage_of(tensor))?.map(|array| (comm.get(), array)))
}

/// [`accept`] for a call whose result is a new tensor with other rows. A tensor that requires a gradient takes
/// the general way, which attaches the result to autograd's graph.
fn accept_rows<'a>(
    comm: Object<'a, '_>,
    tensor: Object<'_, '_>,
) -> PyResult<Option<(&'a Communicator, Array)>> {
    let accepted = accept(comm, tensor)?.filter(|(_, array)| !array.layout.shape.is_empty());
    let needs_graph = || tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy();
    Ok(if accepted.is_some() && !needs_graph()? { accepted } else { None })
}

fn start<'py>(
    comm: &Communicator,
    kind: Kind,
    arrays: impl IntoIterator<Item = (Array, Role)>,
    options: Bound<'py, CallOptions>,
    finish: Finish,
) -> PyResult<Bound<'py, Handle>> {
    let py = options.py();
    let mut operands = Operands::default();
    for (array, role) in arrays {
        operands.push(Py::new(py, array)?, role);
    }
    let options = options.unbind();
    comm.submit(py, Request { operation: Operation::of(kind), operands, options, finish })
}

/// For a call on the current stream of the `input`'s device.
fn options<'py>(
    py: Python<'py>,
    input: &Array,
    name: Option<PyBackedStr>,
    will_wait: bool,
    result: Option<Object<'_, 'py>>,
) -> PyResult<Bound<'py, CallOptions>> {
    let stream = input.layout.gpu.map(|device| current_stream(py, device)).transpose()?;
    Bound::new(
        py,
        CallOptions::untitled(name, will_wait, stream, result.map(|it| it.clone().unbind())),
    )
}

/// On a GPU, the general way copies the tensor to the host for Adasum.
fn can_run(kind: Kind, array: &Array) -> bool {
    array.layout.gpu.is_none()
        || kind.options().is_none_or(|it| it.op != ringfuse::ReduceOp::Adasum)
}

/// Starts a call whose result replaces the tensor.
fn start_in_place<'py>(
    comm: Object<'_, 'py>,
    kind: Kind,
    tensor: Object<'_, 'py>,
    name: Option<PyBackedStr>,
    will_wait: bool,
) -> Started<'py> {
    let Some((comm, array)) = accept(comm, tensor)?.filter(|it| can_run(kind, &it.1)) else {
        return Ok(None);
    };
    let options = options(tensor.py(), &array, name, will_wait, Some(tensor))?;
    mark_overwritten(tensor)?;
    start(comm, kind, [(array, comm.role_in_place(kind))], options, Finish::Usual).map(Some)
}

/// An asynchronous call that is not `in_place` works on a copy, which the general way makes.
#[pyfunction]
#[pyo3(signature = (comm, name, tensor, reduction, in_place, will_wait, /))]
pub fn plain_allreduce<'py>(
    comm: Object<'_, 'py>,
    name: Option<PyBackedStr>,
    tensor: Object<'_, 'py>,
    reduction: &ReduceOptions,
    in_place: bool,
    will_wait: bool,
) -> Started<'py> {
    let (py, kind) = (comm.py(), Kind::Allreduce(reduction.0));
    if in_place {
        return start_in_place(comm, kind, tensor, name, will_wait);
    }
    let Some((comm, input)) = accept(comm, tensor)?.filter(|it| will_wait && can_run(kind, &it.1))
    else {
        return Ok(None);
    };
    let result = Torch::get(py)?.empty_like.bind(py).call1((tensor,))?;
    let options = options(py, &input, name, true, Some(&result))?;
    let arrays = [(input, Role::Input), (lend_new(&result)?, Role::Output)];
    start(comm, kind, arrays, options, Finish::Usual).map(Some)
}

/// Works in place. `root` is a rank within the process set.
#[pyfunction]
#[pyo3(signature = (comm, name, tensor, root, will_wait, /))]
pub fn plain_broadcast<'py>(
    comm: Object<'_, 'py>,
    name: Option<PyBackedStr>,
    tensor: Object<'_, 'py>,
    root: usize,
    will_wait: bool,
) -> Started<'py> {
    start_in_place(comm, Kind::Broadcast { root }, tensor, name, will_wait)
}

#[pyfunction]
#[pyo3(signature = (comm, name, tensor, will_wait, /))]
pub fn plain_allgather<'py>(
    comm: Object<'_, 'py>,
    name: Option<PyBackedStr>,
    tensor: Object<'_, 'py>,
    will_wait: bool,
) -> Started<'py> {
    start_ragged(comm, Kind::Allgather, tensor, name, will_wait)
}

/// A blocking alltoall with even splits.
#[pyfunction]
#[pyo3(signature = (comm, name, tensor, /))]
pub fn plain_alltoall<'py>(
    comm: Object<'_, 'py>,
    name: Option<PyBackedStr>,
    tensor: Object<'_, 'py>,
) -> Started<'py> {
    start_ragged(comm, Kind::Alltoall, tensor, name, true)
}

fn start_ragged<'py>(
    comm: Object<'_, 'py>,
    kind: Kind,
    tensor: Object<'_, 'py>,
    name: Option<PyBackedStr>,
    will_wait: bool,
) -> Started<'py> {
    // A result with no elements would have no memory to give to PyTorch.
    let is_fit =
        |(_, array): &(_, Array)| array.layout.elements() > 0 && array.layout.gpu.is_none();
    let Some((comm, input)) = accept_rows(comm, tensor)?.filter(is_fit) else { return Ok(None) };
    let options = options(tensor.py(), &input, name, will_wait, None)?;
    start(comm, kind, [(input, Role::Input)], options, Finish::Tensor).map(Some)
}

#[pyfunction]
#[pyo3(signature = (comm, name, tensor, reduction, will_wait, /))]
pub fn plain_reducescatter<'py>(
    comm: Object<'_, 'py>,
    name: Option<PyBackedStr>,
    tensor: Object<'_, 'py>,
    reduction: &ReduceOptions,
    will_wait: bool,
) -> Started<'py> {
    let py = comm.py();
    let Some((comm, input)) = accept_rows(comm, tensor)? else { return Ok(None) };
    let mut shape = input.layout.shape.clone();
    shape[0] = erased::row_share(shape[0], comm.comm().rank(), comm.comm().size()).len();
    let share = tensor.call_method1(intern!(py, "new_empty"), (PyTuple::new(py, shape)?,))?;
    let options = options(py, &input, name, will_wait, Some(&share))?;
    let arrays = [(input, Role::Input), (lend_new(&share)?, Role::Output)];
    start(comm, Kind::Reducescatter(reduction.0), arrays, options, Finish::Usual).map(Some)
}
