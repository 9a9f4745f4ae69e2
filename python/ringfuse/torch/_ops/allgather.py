"""Allgather: every rank gets the rows of all ranks' tensors."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._runtime import operators
from .._runtime.compiler import is_tracing
from .._runtime.guard import collective, scoped_name
from .._runtime.handles import register
from .._runtime.memory import wait_until_free
from .._runtime.operations import Finish, Operation, submit
from .._runtime.process_sets import ProcessSet, communicator, global_process_set
from .._runtime.tensors import Tensors, prepare, write_back
from .allreduce import differentiable_allreduce
from .autograd import attach
from .reduction import AVERAGE_OPTIONS


@collective("allgather", is_operator=True)
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """All ranks' tensors, concatenated along dimension 0. They may differ in that dimension."""
    return differentiable_allgather([tensor], name, process_set)[0][0]


@collective("allgather")
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `allgather`. Do not change the tensor until the handle has been synchronized."""
    operation = run_allgather([tensor], name, process_set, False, lambda pairs: pairs[0][0])
    return register(operation, read=[tensor])


@collective("allgather", is_operator=True)
def grouped_allgather(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of several tensors in one call. They may differ in type and device."""
    return tuple(differentiable_allgather(list(tensors), name, process_set)[0])


@collective("allgather")
def grouped_allgather_async(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `grouped_allgather`."""
    tensors, results = list(tensors), lambda pairs: tuple(each for each, _ in pairs)
    return register(run_allgather(tensors, name, process_set, False, results), read=tensors)


def differentiable_allgather(
    tensors: Tensors, name: str | None, process_set: ProcessSet
) -> tuple[Tensors, operators.Counts]:
    """A blocking allgather. Returns the results, and for each the rows that came from each rank."""
    results, counts = _run(tensors, name, process_set)
    return attach(_OPERATOR, tensors, results, counts, process_set), counts


def _run(
    tensors: Tensors, name: str | None, process_set: ProcessSet
) -> tuple[Tensors, operators.Counts]:
    pairs = run_allgather(tensors, name, process_set, is_blocking=True)
    return [result for result, _ in pairs], [counts for _, counts in pairs]


def _backward(
    gradients: Tensors, rows: object, counts: operators.Counts, process_set: ProcessSet
) -> Tensors:
    means = differentiable_allreduce(gradients, AVERAGE_OPTIONS, process_set)
    return [mean.split(list(each))[process_set.rank()] for mean, each in zip(means, counts)]


_OPERATOR = operators.define("allgather", [], _run, _backward, None)


def run_allgather(
    tensors: Tensors,
    name: str | None,
    process_set: ProcessSet,
    is_blocking: bool,
    pack: Finish = list,
) -> Any:
    """Submits an allgather. `pack` makes the call's result. While tracing, counts are tensors."""
    if is_tracing():
        inputs = tensors if is_blocking else [each.detach() for each in tensors]
        *results, counts = operators.call("allgather", inputs, name, process_set)
        result = pack(list(zip(results, counts.unbind())))
        return result if is_blocking else Operation.of_result(result)

    def finish(pairs: list[tuple[Tensor, list[int]]]) -> Any:
        return pack([(new.to(old.device), counts) for old, (new, counts) in zip(tensors, pairs)])

    comm, call = communicator(process_set), (scoped_name("allgather", name), "allgather", None)
    wait_until_free(tensors, will_write=False)
    return submit(comm, call, prepare(tensors), [], is_blocking, finish)


def own_share(tensor: Tensor, process_set: ProcessSet) -> Tensor:
    """This rank's rows of the tensor, as a reducescatter divides them."""
    first, count = communicator(process_set).row_share(len(tensor))
    return tensor.narrow(0, first, count)


@collective("allgather")
def allgather_shares_(tensors: Tensors, name: str, process_set: ProcessSet) -> None:
    """Gives each tensor the `own_share` that each rank has in its tensor."""
    outputs = prepare(tensors)
    shares = [own_share(output, process_set) for output in outputs]
    # Only on the host may an input lie within its output.
    inputs = [share.clone() if share.is_cuda else share for share in shares]
    call = scoped_name("allgather", name), "allgather", None
    submit(communicator(process_set), call, inputs, outputs, True, list)
    for tensor, output in zip(tensors, outputs):
        write_back(tensor, output)
