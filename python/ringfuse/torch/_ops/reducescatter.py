"""Reducescatter: each rank gets some rows, its share, of the reduction of all ranks' tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._horovod.handles import Call, Traced, register
from ..._horovod.process_sets import ProcessSet, communicator, global_process_set
from ..._native import CallOptions, Handle, plain_reducescatter, stream_for
from .._compression import Compression, Compressor
from .._guard import is_in_dynamo, is_tracing, scoped_name
from .._tensors import Tensors, checked, lend
from . import operators
from .allgather import differentiable_allgather, own_share
from .allreduce import with_compression
from .reduction import ActiveAverage, Average, Reduction, Sum, reduction_of
from .rounds import collective


@collective("reducescatter", is_operator=True)
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's rows of the reduction. Of d rows over n ranks, the first d % n get one more."""
    reduction = reduction_of(op, prescale_factor, postscale_factor)
    if compression is Compression.none and (
        call := _start_plain(tensor, name, reduction, process_set, will_wait=True)
    ):
        return call.wait()
    return with_compression(_OPERATOR, [tensor], name, reduction, compression, process_set)[0]


@collective("reducescatter")
def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts `reducescatter`. Do not change the tensor until the handle has been synchronized."""
    reduction = reduction_of(op, prescale_factor, postscale_factor)
    return register(
        _start_plain(tensor, name, reduction, process_set, will_wait=False)
        or _start([tensor], name, reduction, process_set, will_wait=False, pack=next)
    )


@collective("reducescatter", is_operator=True)
def grouped_reducescatter(
    tensors: Tensors,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of several tensors in one call. They may differ in type and device."""
    reduction = reduction_of(op, prescale_factor, postscale_factor)
    return with_compression(_OPERATOR, tensors, name, reduction, compression, process_set)


@collective("reducescatter")
def grouped_reducescatter_async(
    tensors: Tensors,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts `grouped_reducescatter`."""
    reduction = reduction_of(op, prescale_factor, postscale_factor)
    return register(_start(list(tensors), name, reduction, process_set, will_wait=False))


def _differentiable(
    tensors: Tensors, name: str | None, process_set: ProcessSet, *parameters: Any
) -> tuple[Tensors, operators.Counts]:
    shares = _start(tensors, name, Reduction(*parameters), process_set).wait()
    return _OPERATOR.attach(tensors, shares, [], process_set, parameters)


def _backward(
    gradients: Tensors, rows: list[int], _: object, process_set: ProcessSet, *parameters: Any
) -> Tensors:
    op, prescale, postscale, _ = parameters
    if op not in (Sum, Average, ActiveAverage):
        raise ValueError("only the Sum and the averages of reducescatter have a gradient")
    factor = (communicator(process_set).size if op == Sum else 1) * prescale * postscale
    gathered = zip(*differentiable_allgather(gradients, None, process_set), rows)
    return [_fill_joined(whole, counts, length) * factor for whole, counts, length in gathered]


def _share_shape(tensor: Tensor, rank: int, size: int) -> Sequence[int]:
    """The number of rows may be a symbol, which the engine could not divide."""
    return (tensor.shape[0] + size - 1 - rank) // size, *tensor.shape[1:]


_OPERATOR = operators.define(
    "reducescatter", Reduction.SCHEMA, _differentiable, _backward, _share_shape
)


def _fill_joined(rows: Tensor, counts: Sequence[int], length: int) -> Tensor:
    """Puts zeros where a rank that has joined would have had its share of `length` rows."""
    if len(rows) == length:
        return rows
    shares = rows.new_zeros((length, *rows.shape[1:])).tensor_split(len(counts))
    parts = zip(rows.split(list(counts)), shares)
    return torch.cat([own if len(own) else zeros for own, zeros in parts])


def _start_plain(
    tensor: Tensor, name: str | None, reduction: Reduction, process_set: ProcessSet, will_wait: bool
) -> Handle | None:
    if is_in_dynamo():
        return None
    scoped = scoped_name("reducescatter", name)
    return plain_reducescatter(process_set._comm, scoped, tensor, reduction.options, will_wait)


def _start(
    tensors: Tensors,
    name: str | None,
    reduction: Reduction,
    process_set: ProcessSet,
    will_wait: bool = True,
    pack: Callable[[Iterator[Tensor]], Any] = tuple,
) -> Call:
    """`pack` makes the call's result from the shares."""
    if is_tracing():
        arguments = name, process_set, reduction.parameters, will_wait
        return Traced(pack(iter(operators.trace("reducescatter", tensors, *arguments))))
    inputs, stream = list(map(checked, tensors)), stream_for(tensors)
    # A scalar has no rows, and the engine refuses it.
    shares = [it.new_empty(own_share(it, process_set).shape if it.dim() else ()) for it in inputs]
    call = CallOptions(scoped_name("reducescatter", name), will_wait, stream, pack(iter(shares)))
    operands, outputs = ([lend(it, stream) for it in each] for each in (inputs, shares))
    return communicator(process_set).reducescatter(call, operands, reduction.options, outputs)
