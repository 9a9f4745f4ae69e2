"""Allreduce: every rank gets the element-wise reduction of all ranks' tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._horovod.handles import Call, Traced, register
from ..._horovod.process_sets import ProcessSet, communicator, global_process_set
from ..._log import warn
from ..._native import CallOptions, mark_overwritten, plain_allreduce, stream_for
from .._compression import Compression, Compressor
from .._guard import is_in_dynamo, is_tracing, outside_graphs, scoped_name
from .._sparse import start_sparse_allreduce
from .._tensors import (
    NUMBERS,
    Tensors,
    checked,
    lend_group,
    snapshot,
)
from . import operators
from .reduction import BUILT_IN, UNSCALED, Adasum, Average, Reduction, Sum, engine_op, reduction_of
from .rounds import collective

_CONTIGUOUS = torch.contiguous_format


@collective("allreduce", is_operator=True)
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The element-wise reduction of all ranks' tensors, which is their Average by default.

    Calls match by `name`, or by their order if they have none. `average` is the old form of `op`.
    """
    reduction = _reduction(average, op, prescale_factor, postscale_factor)
    if compression is Compression.none and not getattr(tensor, "requires_grad", False):
        return start_one(tensor, name, reduction, process_set, in_place=False).wait()
    return with_compression(_OPERATOR, [tensor], name, reduction, compression, process_set)[0]


@collective("allreduce", is_operator=True)
def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`allreduce` in place."""
    reduction = _reduction(average, op, prescale_factor, postscale_factor)
    return start_one(tensor, name, reduction, process_set, in_place=True).wait()


@collective("allreduce")
def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce` on a copy of the tensor. Returns a handle for `poll` and `synchronize`."""
    reduction = _reduction(average, op, prescale_factor, postscale_factor)
    return register(
        start_one(tensor, name, reduction, process_set, in_place=False, will_wait=False)
    )


@collective("allreduce")
def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce_`. Leave the tensor alone until the handle has been synchronized."""
    reduction = _reduction(average, op, prescale_factor, postscale_factor)
    return register(start_one(tensor, name, reduction, process_set, in_place=True, will_wait=False))


@collective("allreduce", is_operator=True)
def grouped_allreduce(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of several tensors in one call. They may differ in type and device."""
    reduction = _reduction(average, op, prescale_factor, postscale_factor)
    return with_compression(_OPERATOR, tensors, name, reduction, compression, process_set)


@collective("allreduce", is_operator=True)
def grouped_allreduce_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    """`grouped_allreduce` in place. An element that two tensors share is reduced only once."""
    reduction = _reduction(average, op, prescale_factor, postscale_factor)
    return start_allreduce(tensors, name, reduction, process_set, in_place=True).wait()


@collective("allreduce")
def grouped_allreduce_async(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `grouped_allreduce` on copies of the tensors."""
    reduction = _reduction(average, op, prescale_factor, postscale_factor)
    call = start_allreduce(tensors, name, reduction, process_set, in_place=False, will_wait=False)
    return register(call)


@collective("allreduce")
def grouped_allreduce_async_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `grouped_allreduce_`."""
    reduction = _reduction(average, op, prescale_factor, postscale_factor)
    call = start_allreduce(tensors, name, reduction, process_set, in_place=True, will_wait=False)
    return register(call)


@collective("allreduce")
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts the Sum or an average of sparse COO tensors. Call the result to wait for it."""
    # The name is that of an allreduce, so that a rank whose tensor is dense causes a mismatch.
    call = CallOptions(scoped_name("allreduce", name), stream=stream_for([tensor]))
    handle = start_sparse_allreduce(communicator(process_set), call, tensor, engine_op(op))
    return outside_graphs(lambda: handle.wait())


def _reduction(
    average: bool | None, op: int | None, prescale: float, postscale: float
) -> Reduction:
    if op is None:
        op = Average if average or average is None else Sum
    elif average is not None:
        raise ValueError("op supersedes average: give only one of them")
    return reduction_of(op, prescale, postscale)


def start_one(
    tensor: Tensor,
    name: str | None,
    reduction: Reduction,
    process_set: ProcessSet,
    in_place: bool,
    will_wait: bool = True,
) -> Call:
    """`start_allreduce` of one tensor."""
    if not is_in_dynamo():
        comm, scoped = process_set._comm, scoped_name("allreduce", name)
        if call := plain_allreduce(comm, scoped, tensor, reduction.options, in_place, will_wait):
            return call
    return start_allreduce([tensor], name, reduction, process_set, in_place, will_wait, next)


def start_allreduce(
    tensors: Tensors,
    name: str | None,
    reduction: Reduction,
    process_set: ProcessSet,
    in_place: bool,
    will_wait: bool = True,
    pack: Callable[[Iterator[Tensor]], Any] = tuple,
) -> Call:
    """`pack` makes the call's result from the reduced tensors."""
    comm, inputs = process_set._comm or communicator(process_set), list(tensors)
    if is_tracing():
        arguments = name, process_set, reduction.parameters, will_wait, in_place
        return Traced(pack(iter(operators.trace("allreduce", inputs, *arguments))))
    outputs = []
    if not in_place and will_wait:
        outputs = [torch.empty_like(checked(each), memory_format=_CONTIGUOUS) for each in inputs]
    elif not in_place:
        # The caller of an asynchronous call may change its tensors at once.
        inputs = list(map(snapshot, inputs))
    stream = stream_for(inputs)
    if stream is not None and reduction.op == Adasum:
        _warn_of_adasum_on_gpus()
        stream = None
    operands = lend_group(inputs + outputs, stream)
    for tensor in inputs if in_place else []:
        mark_overwritten(tensor)
    call = CallOptions(
        scoped_name("allreduce", name), will_wait, stream, pack(iter(outputs or inputs))
    )
    count = len(inputs)
    return comm.allreduce(call, operands[:count], reduction.options, operands[count:] or None)


def differentiable_allreduce(
    tensors: Tensors, name: str | None, process_set: ProcessSet, *parameters: Any
) -> tuple[Tensors, operators.Counts]:
    """Takes the `parameters` of a `Reduction`. The gradient is the same allreduce."""
    reduction = UNSCALED.get(parameters[0])
    if reduction is None or reduction.parameters != parameters:
        reduction = Reduction(*parameters)
    results = start_allreduce(tensors, name, reduction, process_set, in_place=False).wait()
    return _OPERATOR.attach(tensors, results, [], process_set, parameters)


def _backward(
    gradients: Tensors, rows: object, counts: object, process_set: ProcessSet, *parameters: Any
) -> Tensors:
    return differentiable_allreduce(gradients, None, process_set, *parameters)[0]


_OPERATOR = operators.define(
    "allreduce", Reduction.SCHEMA, differentiable_allreduce, _backward, lambda it, *_: it.shape
)


def delegate_compression(
    tensors: Tensors, reduction: Reduction, compression: Compressor
) -> tuple[Reduction, Compressor]:
    """Moves a built-in compressor into the reduction, and returns what is left for Python to run.

    The engine compresses while it reduces, with no extra pass over the data. It cannot do so for
    Adasum or for types that it does not know, and it knows nothing of a user's subclass.
    """
    is_for_engine = compression in BUILT_IN[1:] and reduction.op != Adasum
    if not is_for_engine or any(getattr(each, "dtype", None) not in NUMBERS for each in tensors):
        return reduction, compression
    index = BUILT_IN.index(compression)
    return Reduction(reduction.op, reduction.prescale, reduction.postscale, index), Compression.none


def with_compression(
    operator: operators.Operator,
    tensors: Tensors,
    name: str | None,
    reduction: Reduction,
    compression: Compressor,
    process_set: ProcessSet,
) -> list[Tensor]:
    """Runs a blocking reduction between the compressor's two methods."""
    tensors = list(tensors)
    reduction, compression = delegate_compression(tensors, reduction, compression)
    if compression is Compression.none:
        return list(operator.run(tensors, name, process_set, *reduction.parameters)[0])
    pairs = [compression.compress(tensor) for tensor in tensors]
    results, _ = operator.run([it for it, _ in pairs], name, process_set, *reduction.parameters)
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, pairs)]


@functools.cache
def _warn_of_adasum_on_gpus() -> None:
    warn(
        "Adasum of CUDA tensors goes through host memory. Unlike Horovod's it does not average "
        "within a host first, so do not multiply the learning rate by local_size()"
    )
