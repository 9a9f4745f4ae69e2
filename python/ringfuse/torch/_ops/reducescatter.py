"""Reducescatter: each rank gets some rows, its share, of the reduction of all ranks' tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compression import Compression, Compressor
from .._runtime.guard import collective, scoped_name
from .._runtime.operations import register, submit
from .._runtime.process_sets import ProcessSet, communicator, global_process_set
from .._runtime.tensors import Tensors, prepare
from .allgather import differentiable_allgather
from .autograd import attach
from .reduction import ActiveAverage, Average, ReduceOptions, Sum, check_types, with_compression


@collective("reducescatter")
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
    return register(_run([tensor], name, options, process_set, is_blocking=False, pack=next))


@collective("reducescatter")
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
    options = op, prescale_factor, postscale_factor, 0
    return register(_run(list(tensors), name, options, process_set, is_blocking=False))


def _differentiable(
    name: str | None, process_set: ProcessSet, tensors: Tensors, options: ReduceOptions
) -> Tensors:
    shares = _run(tensors, name, options, process_set, is_blocking=True)
    (op, prescale, postscale, _), lengths = options, [len(tensor) for tensor in tensors]

    def backward(gradients: Tensors) -> Tensors:
        if op not in (Sum, Average, ActiveAverage):
            raise ValueError("only the Sum and the averages of reducescatter have a gradient")
        factor = (communicator(process_set).size if op == Sum else 1) * prescale * postscale
        gathered = zip(*differentiable_allgather(gradients, None, process_set), lengths)
        return [_fill_joined(rows, counts, length) * factor for rows, counts, length in gathered]

    return attach(tensors, shares, process_set, backward)


def _fill_joined(rows: Tensor, counts: list[int], length: int) -> Tensor:
    """Puts zeros where a rank that has joined would have had its share of `length` rows."""
    if len(rows) == length:
        return rows
    shares = rows.new_zeros((length, *rows.shape[1:])).tensor_split(len(counts))
    return torch.cat([own if len(own) else zeros for own, zeros in zip(rows.split(counts), shares)])


def _run(
    tensors: Tensors,
    name: str | None,
    options: ReduceOptions,
    process_set: ProcessSet,
    is_blocking: bool,
    pack: Callable[[Any], Any] = tuple,
) -> Any:
    """Submits a reducescatter. `pack` makes the call's result from an iterator of shares."""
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
