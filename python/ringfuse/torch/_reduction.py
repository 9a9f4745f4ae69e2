"""Starting allreduce and reducescatter."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._log import logger
from ._errors import failure
from ._handles import Operation, checked, write_back
from ._movement import first, start_allgather
from ._process_sets import ProcessSet, global_process_set, group_of
from ._tensors import NUMBERS, copy, flat, is_ordinary

Average, Sum, Adasum, Min, Max, Product = range(6)
_ELEMENT_WISE = (Average, Sum, Min, Max, Product)
Reduction = tuple[int, float, float]


def choose_op(average: bool | None, op: int | None) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("op supersedes average: give only one of them")
    return Average if average else Sum


def _check(tensors: list[Tensor], how: Reduction) -> None:
    op, prescale, postscale = how
    if op not in range(6):
        raise ValueError(f"op is {op!r}, and not one of Average, Sum, Adasum, Min, Max and Product")
    if not (math.isfinite(prescale) and math.isfinite(postscale)):
        raise ValueError(f"the factors {prescale} and {postscale} must both be finite")
    for tensor in tensors:
        if tensor.dtype not in NUMBERS and not (tensor.is_complex() and op <= Adasum):
            raise ValueError(f"this reduction is not supported for tensors of {tensor.dtype}")


def start_one(
    tensor: Tensor,
    name: str | None,
    how: Reduction,
    process_set: ProcessSet,
    in_place: bool,
    waits: bool = False,
) -> Operation:
    """`start_allreduce` of one tensor, with a short way for an ordinary one on the CPU."""
    op, prescale, postscale = how
    if not (is_ordinary(tensor) and op in _ELEMENT_WISE and math.isfinite(prescale * postscale)):
        return start_allreduce([tensor], name, how, process_set, in_place, first)
    work = tensor.detach() if in_place else copy(tensor)
    operation = Operation("allreduce", name, process_set)
    lent = [(work, work.data_ptr(), work.shape)], NUMBERS[work.dtype], None
    handle = operation.group.comm.allreduce(operation.name, lent, how, waits)
    return operation.follow(handle, tensor if in_place else work)


def start_allreduce(
    tensors: Sequence[Tensor],
    name: str | None,
    how: Reduction,
    process_set: ProcessSet,
    in_place: bool,
    shape: Callable[[list[Tensor]], Any] = tuple,
) -> Operation:
    """`shape` makes the result from the list of reduced tensors."""
    with Operation("allreduce", name, process_set) as operation:
        given, comm = checked(tensors), operation.group.comm
        _check(given, how)
        work = [flat(tensor) if in_place else copy(tensor) for tensor in given]
        if how[0] == Adasum and any(tensor.is_cuda for tensor in work):
            _warn_of_adasum_on_gpus()
            work = [tensor.cpu() for tensor in work]
        if in_place and len(work) > 1:
            _separate_repeats(work)

        def finish(_: object) -> Any:
            if in_place:
                write_back(given, work)
                return shape(given)
            if how[0] == Adasum:
                return shape([result.to(tensor.device) for result, tensor in zip(work, given)])
            return shape(work)

        return operation.submit(
            work, lambda name, lent: comm.allreduce(name, lent, how, False), finish
        )


@functools.cache
def _warn_of_adasum_on_gpus() -> None:
    logger.warning(
        "Adasum of CUDA tensors goes through host memory. Unlike Horovod's it does not average "
        "within a host first, so do not multiply the learning rate by local_size()"
    )


def _separate_repeats(tensors: list[Tensor]) -> None:
    """A tensor that is listed twice, as a tied weight may be, must not be reduced twice over."""
    seen = set()
    for place, tensor in enumerate(tensors):
        if tensor.data_ptr() in seen:
            tensors[place] = copy(tensor)
        seen.add(tensor.data_ptr())


def start_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None,
    how: Reduction,
    process_set: ProcessSet,
    shape: Callable[[list[Tensor]], Any] = tuple,
) -> Operation:
    with Operation("reducescatter", name, process_set) as operation:
        given, comm = checked(tensors), operation.group.comm
        _check(given, how)
        if how[0] == Adasum:
            raise failure("reducescatter does not take Adasum")
        if any(tensor.dim() == 0 for tensor in given):
            raise ValueError("reducescatter does not take a scalar, which has no rows")
        return operation.submit(
            [flat(tensor) for tensor in given],
            lambda name, lent: comm.reducescatter(name, lent, how),
            lambda outputs: shape([tensor for tensor, _ in outputs]),
        )


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `allreduce`, and returns a handle for `poll` and `synchronize`."""
    how = choose_op(average, op), prescale_factor, postscale_factor
    return start_one(tensor, name, how, process_set, False).number()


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
    how = choose_op(average, op), prescale_factor, postscale_factor
    return start_one(tensor, name, how, process_set, True).number()


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `grouped_allreduce`."""
    how = choose_op(average, op), prescale_factor, postscale_factor
    return start_allreduce(tensors, name, how, process_set, False).number()


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `grouped_allreduce_`."""
    how = choose_op(average, op), prescale_factor, postscale_factor
    return start_allreduce(tensors, name, how, process_set, True).number()


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts `reducescatter`."""
    how = op, prescale_factor, postscale_factor
    return start_reducescatter([tensor], name, how, process_set, first).number()


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts `grouped_reducescatter`."""
    how = op, prescale_factor, postscale_factor
    return start_reducescatter(tensors, name, how, process_set).number()


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts the Sum or Average of sparse COO tensors. Call the result to wait for it."""
    if not tensor.is_sparse or op not in (Sum, Average):
        raise ValueError("sparse_allreduce_async takes a sparse COO tensor, and Sum or Average")
    size, rows = group_of(process_set).size, tensor.detach()
    # An empty tensor with the shape in it, so that ranks which differ in that get an error.
    outline = rows._indices().new_empty((0, *rows.shape))
    parts = [rows._indices().t(), outline, rows._values()]
    # Named as an allreduce, so that it is a mismatch if another rank's tensor is dense.
    gathering = start_allgather(parts, name, process_set, kind="allreduce")

    def wait() -> Tensor:
        (indices, _), _, (values, _) = gathering.wait()
        values = values / size if op == Average else values
        return torch.sparse_coo_tensor(indices.t(), values, rows.shape, check_invariants=False)

    return wait
