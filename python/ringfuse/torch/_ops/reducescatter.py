"""Reducescatter: each rank gets some rows, its share, of the reduction of all ranks' tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compression import Compression, Compressor
from .._runtime import operators
from .._runtime.compiler import is_tracing
from .._runtime.guard import collective, scoped_name
from .._runtime.handles import register
from .._runtime.memory import wait_until_free
from .._runtime.operations import Operation, submit
from .._runtime.process_sets import ProcessSet, communicator, global_process_set
from .._runtime.tensors import Tensors, prepare
from .allgather import differentiable_allgather
from .autograd import attach
from .reduction import (
    OPTIONS_SCHEMA,
    ActiveAverage,
    Average,
    ReduceOptions,
    Sum,
    check_types,
    with_compression,
)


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
    reduce = functools.partial(_differentiable, name, process_set)
    options = op, prescale_factor, postscale_factor, 0
    return with_compression([tensor], options, compression, reduce)[0]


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
    options = op, prescale_factor, postscale_factor, 0
    operation = _submit([tensor], name, options, process_set, is_blocking=False, pack=next)
    return register(operation, read=[tensor])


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
    reduce = functools.partial(_differentiable, name, process_set)
    options = op, prescale_factor, postscale_factor, 0
    return with_compression(tensors, options, compression, reduce)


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
    tensors, options = list(tensors), (op, prescale_factor, postscale_factor, 0)
    return register(_submit(tensors, name, options, process_set, is_blocking=False), read=tensors)


def _differentiable(
    name: str | None, process_set: ProcessSet, tensors: Tensors, options: ReduceOptions
) -> Tensors:
    shares, _ = _run(tensors, name, process_set, *options)
    return attach(_OPERATOR, tensors, shares, [], process_set, options)


def _run(
    tensors: Tensors, name: str | None, process_set: ProcessSet, *options: Any
) -> tuple[Tensors, operators.Counts]:
    return _submit(tensors, name, options, process_set, is_blocking=True), []


def _backward(
    gradients: Tensors, rows: list[int], _: object, process_set: ProcessSet, *options: Any
) -> Tensors:
    op, prescale, postscale, _ = options
    if op not in (Sum, Average, ActiveAverage):
        raise ValueError("only the Sum and the averages of reducescatter have a gradient")
    factor = (communicator(process_set).size if op == Sum else 1) * prescale * postscale
    gathered = zip(*differentiable_allgather(gradients, None, process_set), rows)
    return [_fill_joined(whole, counts, length) * factor for whole, counts, length in gathered]


def _share_shape(tensor: Tensor, rank: int, size: int) -> Sequence[int]:
    """The number of rows may be a symbol, which the engine could not divide."""
    return (tensor.shape[0] + size - 1 - rank) // size, *tensor.shape[1:]


_OPERATOR = operators.define("reducescatter", OPTIONS_SCHEMA, _run, _backward, _share_shape)


def _fill_joined(rows: Tensor, counts: Sequence[int], length: int) -> Tensor:
    """Puts zeros where a rank that has joined would have had its share of `length` rows."""
    if len(rows) == length:
        return rows
    shares = rows.new_zeros((length, *rows.shape[1:])).tensor_split(len(counts))
    parts = zip(rows.split(list(counts)), shares)
    return torch.cat([own if len(own) else zeros for own, zeros in parts])


def _submit(
    tensors: Tensors,
    name: str | None,
    options: ReduceOptions,
    process_set: ProcessSet,
    is_blocking: bool,
    pack: Callable[[Any], Any] = tuple,
) -> Any:
    """Submits a reducescatter. `pack` makes the call's result from an iterator of shares."""
    if is_tracing():
        inputs = list(tensors) if is_blocking else [each.detach() for each in tensors]
        result = pack(iter(operators.call("reducescatter", inputs, name, process_set, *options)))
        return result if is_blocking else Operation.of_result(result)
    wait_until_free(tensors, will_write=False)
    comm, inputs = communicator(process_set), prepare(tensors)
    check_types(inputs, options[0])

    def new_share(input: Tensor) -> Tensor:
        # A scalar has no rows, and the engine refuses it.
        rows = [comm.row_share(total)[1] for total in input.shape[:1]]
        return input.new_empty((*rows, *input.shape[1:]))

    def finish(_: object) -> Any:
        return pack(share.to(tensor.device) for tensor, share in zip(tensors, outputs))

    outputs = list(map(new_share, inputs))
    call = scoped_name("reducescatter", name), "reducescatter", options
    return submit(comm, call, inputs, outputs, is_blocking, finish)
