"""Allreduce: every rank gets the element-wise reduction of all ranks' tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._log import warn
from .._compression import Compression, Compressor
from .._runtime import operators
from .._runtime.compiler import is_tracing
from .._runtime.guard import collective, scoped_name
from .._runtime.handles import register
from .._runtime.memory import is_used, wait_until_free
from .._runtime.operations import Operation, submit, submit_ready
from .._runtime.process_sets import ProcessSet, communicator, global_process_set
from .._runtime.tensors import Tensors, copy, is_ready, prepare, separate, write_back
from .autograd import attach
from .reduction import (
    OPTIONS_SCHEMA,
    Adasum,
    ReduceOptions,
    check_types,
    reduce_options,
    with_compression,
)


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
    options = reduce_options(average, op, prescale_factor, postscale_factor)
    if compression is Compression.none and not getattr(tensor, "requires_grad", False):
        return run_single(tensor, name, options, process_set, in_place=False, is_blocking=True)
    reduce = functools.partial(differentiable_allreduce, process_set=process_set, name=name)
    return with_compression([tensor], options, compression, reduce)[0]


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
    options = reduce_options(average, op, prescale_factor, postscale_factor)
    return run_single(tensor, name, options, process_set, in_place=True, is_blocking=True)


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
    options = reduce_options(average, op, prescale_factor, postscale_factor)
    return register(
        run_single(tensor, name, options, process_set, in_place=False, is_blocking=False)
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
    options = reduce_options(average, op, prescale_factor, postscale_factor)
    operation = run_single(tensor, name, options, process_set, in_place=True, is_blocking=False)
    return register(operation, written=[tensor])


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
    options = reduce_options(average, op, prescale_factor, postscale_factor)
    reduce = functools.partial(differentiable_allreduce, process_set=process_set, name=name)
    return with_compression(tensors, options, compression, reduce)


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
    options = reduce_options(average, op, prescale_factor, postscale_factor)
    return run_allreduce(tensors, name, options, process_set, in_place=True, is_blocking=True)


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
    options = reduce_options(average, op, prescale_factor, postscale_factor)
    return register(run_allreduce(tensors, name, options, process_set, False, is_blocking=False))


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
    options = reduce_options(average, op, prescale_factor, postscale_factor)
    tensors = list(tensors)
    operation = run_allreduce(tensors, name, options, process_set, True, is_blocking=False)
    return register(operation, written=tensors)


def differentiable_allreduce(
    tensors: Tensors, options: ReduceOptions, process_set: ProcessSet, name: str | None = None
) -> Tensors:
    """A blocking allreduce whose backward pass is the same allreduce of the gradients."""
    results = run_allreduce(tensors, name, options, process_set, in_place=False, is_blocking=True)
    return attach(_OPERATOR, tensors, results, [], process_set, options)


def _run(
    tensors: Tensors, name: str | None, process_set: ProcessSet, *options: Any
) -> tuple[Tensors, operators.Counts]:
    return run_allreduce(tensors, name, options, process_set, False, is_blocking=True), []


def _backward(
    gradients: Tensors, rows: object, counts: object, process_set: ProcessSet, *options: Any
) -> Tensors:
    return differentiable_allreduce(gradients, options, process_set)


_OPERATOR = operators.define("allreduce", OPTIONS_SCHEMA, _run, _backward, lambda it, *_: it.shape)


def run_allreduce(
    tensors: Tensors,
    name: str | None,
    options: ReduceOptions,
    process_set: ProcessSet,
    in_place: bool,
    is_blocking: bool,
    pack: Callable[[Any], Any] = tuple,
) -> Any:
    """Submits an allreduce. `pack` makes the call's result from an iterator of reduced tensors."""
    comm, given, op = communicator(process_set), list(tensors), options[0]
    if is_tracing():
        inputs = given if is_blocking and not in_place else [each.detach() for each in given]
        results = operators.call("allreduce", inputs, name, process_set, *options)
        if in_place:
            results = operators.write_back(given, results)
        return pack(iter(results)) if is_blocking else Operation.of_result(pack(iter(results)))
    wait_until_free(given, will_write=in_place)
    # The caller of an asynchronous call may change its tensors at once, so the engine gets copies.
    inputs = prepare(given, must_copy=not (in_place or is_blocking), on_host=op == Adasum)
    check_types(inputs, op)
    if op == Adasum and any(tensor.is_cuda for tensor in given):
        _warn_of_adasum_on_gpus()
    if in_place:
        inputs = separate(inputs)
    outputs = list(map(torch.empty_like, inputs)) if is_blocking and not in_place else []

    def finish(_: object) -> Any:
        if in_place:
            return pack(map(write_back, given, inputs))
        return pack(result.to(tensor.device) for tensor, result in zip(given, outputs or inputs))

    call = scoped_name("allreduce", name), "allreduce", options
    return submit(comm, call, inputs, outputs, is_blocking, finish)


def run_single(
    tensor: Tensor,
    name: str | None,
    options: ReduceOptions,
    process_set: ProcessSet,
    in_place: bool,
    is_blocking: bool,
) -> Any:
    """`run_allreduce` of one tensor. For most CPU tensors it skips steps that cost microseconds."""
    if is_tracing() or not is_ready(tensor) or is_used(tensor):
        return run_allreduce([tensor], name, options, process_set, in_place, is_blocking, next)
    input = tensor if in_place or is_blocking else copy(tensor)
    result = torch.empty_like(input) if is_blocking and not in_place else input
    call = scoped_name("allreduce", name), "allreduce", options
    return submit_ready(communicator(process_set), call, input, result, is_blocking)


@functools.cache
def _warn_of_adasum_on_gpus() -> None:
    warn(
        "Adasum of CUDA tensors goes through host memory. Unlike Horovod's it does not average "
        "within a host first, so do not multiply the learning rate by local_size()"
    )
