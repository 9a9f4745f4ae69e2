"""Allgather: every rank gets the rows of all ranks' tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._horovod.handles import Call, Traced, register
from ..._horovod.process_sets import ProcessSet, communicator, global_process_set
from ..._native import CallOptions, Gathered, Handle, plain_allgather, stream_for
from .._guard import is_in_dynamo, is_tracing, scoped_name
from .._tensors import Tensors, checked, from_engine, lend
from . import operators
from .allreduce import differentiable_allreduce
from .reduction import Average
from .rounds import collective

# Each result, with the number of rows that came from each rank. While tracing, those are a tensor.
Pairs = list[tuple[Tensor, list[int]]]


@collective("allgather", is_operator=True)
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """All ranks' tensors, concatenated along dimension 0. They may differ in that dimension."""
    if call := _start_plain(tensor, name, process_set, will_wait=True):
        return call.wait()
    return differentiable_allgather([tensor], name, process_set)[0][0]


@collective("allgather")
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `allgather`. Do not change the tensor until the handle has been synchronized."""
    return register(
        _start_plain(tensor, name, process_set, will_wait=False)
        or start_allgather([tensor], name, process_set, False, lambda pairs: pairs[0][0])
    )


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
    return register(start_allgather(list(tensors), name, process_set, False, _results))


def _start_plain(
    tensor: Tensor, name: str | None, process_set: ProcessSet, will_wait: bool
) -> Handle | None:
    if is_in_dynamo():
        return None
    return plain_allgather(process_set._comm, scoped_name("allgather", name), tensor, will_wait)


def _results(pairs: Pairs) -> tuple[Tensor, ...]:
    return tuple(result for result, _ in pairs)


def differentiable_allgather(
    tensors: Tensors, name: str | None, process_set: ProcessSet
) -> tuple[Tensors, operators.Counts]:
    """A blocking allgather. Returns the results, and for each the rows that came from each rank."""
    pairs = start_allgather(tensors, name, process_set).wait()
    return _OPERATOR.attach(tensors, _results(pairs), [counts for _, counts in pairs], process_set)


def _backward(
    gradients: Tensors, rows: object, counts: operators.Counts, process_set: ProcessSet
) -> Tensors:
    means, _ = differentiable_allreduce(gradients, None, process_set, Average)
    return [mean.split(list(each))[process_set.rank()] for mean, each in zip(means, counts)]


_OPERATOR = operators.define("allgather", [], differentiable_allgather, _backward, None)


def start_allgather(
    tensors: Tensors,
    name: str | None,
    process_set: ProcessSet,
    will_wait: bool = True,
    pack: Callable[[Pairs], Any] = list,
) -> Call:
    """`pack` makes the call's result."""
    if is_tracing():
        *results, counts = operators.trace("allgather", tensors, name, process_set, (), will_wait)
        return Traced(pack(list(zip(results, counts.unbind()))))
    inputs, stream = list(map(checked, tensors)), stream_for(tensors)

    def finish(results: list[Gathered]) -> Any:
        return pack([(from_engine(it, like), it.counts) for it, like in zip(results, inputs)])

    call = CallOptions(scoped_name("allgather", name), will_wait, stream)
    operands = [lend(each, stream) for each in inputs]
    return communicator(process_set).allgather(call, operands, finish=finish)


def own_share(tensor: Tensor, process_set: ProcessSet) -> Tensor:
    """This rank's rows of the tensor, as a reducescatter divides them."""
    return tensor[communicator(process_set).row_share(tensor.shape[0])]


@collective("allgather")
def allgather_shares_(
    shares: Tensors, tensors: Tensors, name: str, process_set: ProcessSet
) -> None:
    """Gives each tensor all ranks' shares. Each of `shares` is the `own_share` of its tensor."""
    stream = stream_for(tensors)
    inputs, outputs = ([lend(it, stream) for it in each] for each in (shares, tensors))
    call = CallOptions(scoped_name("allgather", name), will_wait=stream is None, stream=stream)
    communicator(process_set).allgather(call, inputs, outputs).wait()
