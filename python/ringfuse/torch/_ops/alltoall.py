"""Alltoall: each rank sends some rows of its tensor to each rank."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._horovod.handles import Call, Traced, register
from ..._horovod.process_sets import ProcessSet, communicator, global_process_set
from ..._native import CallOptions, Gathered, plain_alltoall, stream_for
from .._guard import is_in_dynamo, is_tracing, scoped_name
from .._tensors import Tensors, checked, from_engine, lend
from . import operators
from .rounds import collective


@collective("alltoall", is_operator=True)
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
    is_even = splits is None and not is_in_dynamo()
    if is_even and (
        call := plain_alltoall(process_set._comm, scoped_name("alltoall", name), tensor)
    ):
        return call.wait()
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
    return register(_start(tensor, splits, name, process_set, will_wait=False))


def _differentiable(
    tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet
) -> tuple[Tensor, Tensor]:
    result, received = _start(tensor, splits, name, process_set).wait()
    [result], _ = _OPERATOR.attach([tensor], [result], [received], process_set, [None])
    return result, received


def _run(
    tensors: Tensors, name: str | None, process_set: ProcessSet, splits: Tensor | None
) -> tuple[Tensors, operators.Counts]:
    result, received = _start(tensors[0], splits, name, process_set).wait()
    return [result], [received.tolist()]


def _backward(
    gradients: Tensors,
    rows: list[int],
    counts: operators.Counts,
    process_set: ProcessSet,
    _: object,
) -> Tensors:
    sent, _ = _differentiable(gradients[0], counts[0], None, process_set)
    unsent = rows[0] - len(sent)
    return [torch.cat([sent, sent.new_zeros((unsent, *sent.shape[1:]))]) if unsent else sent]


_OPERATOR = operators.define("alltoall", ["Tensor? splits"], _run, _backward, None)


def _start(
    tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet, will_wait: bool = True
) -> Call:
    device = splits.device if isinstance(splits, Tensor) else "cpu"
    if is_tracing():
        if splits is not None and not isinstance(splits, Tensor):
            splits = torch.tensor(splits, dtype=torch.int32, device=device)
        result, counts = operators.trace(
            "alltoall", [tensor], name, process_set, [splits], will_wait
        )
        return Traced((result, counts[0].to(device, torch.int32)))
    input, stream, rows = checked(tensor), stream_for([tensor]), _read_splits(splits)
    # As in Horovod, the splits may leave the last rows unsent. The engine wants every row counted.
    sent = input[: sum(rows)] if rows and input.dim() else input

    def finish(results: list[Gathered]) -> tuple[Tensor, Tensor]:
        [received] = results
        counts = torch.tensor(received.counts, dtype=torch.int32, device=device)
        return from_engine(received, input), counts

    call = CallOptions(scoped_name("alltoall", name), will_wait, stream)
    return communicator(process_set).alltoall(call, [lend(sent, stream)], rows, finish=finish)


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
