"""Starting broadcast, allgather and alltoall."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._errors import failure
from ._handles import Operation, checked, write_back
from ._process_sets import ProcessSet, global_process_set
from ._tensors import copy, flat

Gathered = tuple[Tensor, list[int]]
first = operator.itemgetter(0)


def start_broadcast(
    tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet, in_place: bool
) -> Operation:
    with Operation("broadcast", name, process_set) as operation:
        given, group = checked([tensor]), operation.group
        if root_rank not in group.ranks:
            raise ValueError(f"broadcast: the root, rank {root_rank}, is not part of {process_set}")
        root, work = group.ranks.index(root_rank), [flat(tensor) if in_place else copy(tensor)]

        def finish(_: object) -> Tensor:
            if in_place and root != group.rank:
                write_back(given, work)
            return tensor if in_place else work[0]

        return operation.submit(
            work, lambda name, lent: group.comm.broadcast(name, lent, root), finish
        )


def start_allgather(
    tensors: Sequence[Tensor],
    name: str | None,
    process_set: ProcessSet,
    finish: Callable[[list[Gathered]], Any] = list,
    kind: str = "allgather",
) -> Operation:
    """`finish` gets each result with the rows that came from each rank."""
    with Operation(kind, name, process_set) as operation:
        given = checked(tensors)
        if any(tensor.dim() == 0 for tensor in given):
            raise failure(
                "allgather does not take a scalar, which has no rows. Give it the shape [1]"
            )
        work = [flat(tensor) for tensor in given]
        return operation.submit(work, operation.group.comm.allgather, finish)


def start_alltoall(
    tensor: Tensor, splits: Sequence[int] | Tensor | None, name: str | None, process_set: ProcessSet
) -> Operation:
    """It ends in the rows and in the received splits."""
    with Operation("alltoall", name, process_set) as operation:
        group = operation.group
        rows = read_splits(checked([tensor])[0], splits, group.size)
        device = splits.device if isinstance(splits, Tensor) else "cpu"

        def finish(outputs: list[Gathered]) -> tuple[Tensor, Tensor]:
            [(result, counts)] = outputs
            return result, torch.tensor(counts, dtype=torch.int32, device=device)

        work = [flat(tensor[: sum(rows)])]
        return operation.submit(
            work, lambda name, lent: group.comm.alltoall(name, lent, rows), finish
        )


def read_splits(tensor: Tensor, splits: Sequence[int] | Tensor | None, size: int) -> list[int]:
    if tensor.dim() == 0:
        raise ValueError("alltoall does not take a scalar, which has no rows")
    if splits is None or len(splits) == 0:
        if len(tensor) % size:
            raise ValueError(
                f"{len(tensor)} rows do not divide evenly among {size} ranks. Give splits"
            )
        return [len(tensor) // size] * size
    if isinstance(splits, Tensor) and splits.dtype != torch.int32:
        raise ValueError(
            f"splits must be a list or 32-bit integers, not a tensor of {splits.dtype}"
        )
    try:
        rows = list(map(operator.index, splits.tolist() if isinstance(splits, Tensor) else splits))
    except TypeError:
        raise ValueError(f"splits must be whole numbers, not {splits}") from None
    if len(rows) != size or min(rows) < 0:
        raise ValueError(f"splits must be a count for each of {size} ranks, not {rows}")
    if sum(rows) > len(tensor):
        raise ValueError(f"the splits add up to {sum(rows)} rows but the tensor has {len(tensor)}")
    return rows


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast`, and returns a handle for `poll` and `synchronize`."""
    return start_broadcast(tensor, root_rank, name, process_set, False).number()


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast_`. Leave the tensor alone until the handle has been synchronized."""
    return start_broadcast(tensor, root_rank, name, process_set, True).number()


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `allgather`. Do not change the tensor until the handle has been synchronized."""
    return start_allgather([tensor], name, process_set, lambda outputs: outputs[0][0]).number()


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts `grouped_allgather`."""
    return start_allgather(tensors, name, process_set, lambda all: tuple(map(first, all))).number()


def alltoall_async(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `alltoall`. Its handle always ends in the rows and the received splits."""
    return start_alltoall(tensor, splits, name, process_set).number()
