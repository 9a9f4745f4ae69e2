"""Alltoall: each rank sends some rows of its tensor to each rank."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.guard import collective, scoped_name
from .._runtime.operations import register, submit
from .._runtime.process_sets import ProcessSet, communicator, global_process_set
from .._runtime.tensors import Tensors, prepare
from .autograd import attach


@collective("alltoall")
def alltoall(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to each rank r, and returns the rows that this rank has received.

    Without `splits`, each rank gets the same number of rows. With `splits`, the result is a pair,
    whose second part says how many rows came from each rank.
    """
    result, received = _differentiable(tensor, splits, name, process_set)
    return result if splits is None else (result, received)


@collective("alltoall")
def alltoall_async(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `alltoall`. The result is always the pair. Do not change the tensor meanwhile."""
    return register(_run(tensor, splits, name, process_set, is_blocking=False))


def _differentiable(
    tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet
) -> tuple[Tensor, Tensor]:
    result, received = _run(tensor, splits, name, process_set, is_blocking=True)
    length = len(tensor)

    def backward(gradients: Tensors) -> Tensors:
        rows, _ = _differentiable(gradients[0], received, None, process_set)
        unsent = length - len(rows)
        return [torch.cat([rows, rows.new_zeros((unsent, *rows.shape[1:]))]) if unsent else rows]

    return attach([tensor], [result], process_set, backward)[0], received


def _run(
    tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet, is_blocking: bool
) -> Any:
    comm, [input], rows = communicator(process_set), prepare([tensor]), _read_splits(splits)
    # As in Horovod, the splits may leave the last rows unsent. The engine wants every row counted.
    sent = input[: sum(rows)] if rows and input.dim() else input
    device = splits.device if isinstance(splits, Tensor) else "cpu"

    def finish(pairs: list[tuple[Tensor, list[int]]]) -> tuple[Tensor, Tensor]:
        [(result, counts)] = pairs
        return result, torch.tensor(counts, dtype=torch.int32, device=device)

    call = scoped_name("alltoall", name), "alltoall", rows
    return submit(comm, call, [sent], [], is_blocking, finish)


def _read_splits(splits: Any) -> list[int] | None:
    """The rows for each rank, or None if they are to be divided evenly."""
    if splits is None or len(splits) == 0:
        return None
    if isinstance(splits, Tensor) and splits.dtype != torch.int32:
        raise ValueError(f"splits must be a list or a tensor of torch.int32, not of {splits.dtype}")
    try:
        rows = list(map(operator.index, splits.tolist() if isinstance(splits, Tensor) else splits))
    except TypeError:
        raise ValueError(f"splits must be whole numbers, not {splits}") from None
    if not all(0 <= count < 2**63 for count in rows):
        raise ValueError(f"splits must be numbers of rows, not {rows}")
    return rows
