"""The blocking calls. Gradients flow through those that are not in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._compression import Compression, Compressor
from ._movement import read_splits, start_allgather, start_alltoall, start_broadcast
from ._process_sets import ProcessSet, added, global_process_set, group_of, world
from ._reduction import Average, Sum, choose_op, start_allreduce, start_one, start_reducescatter

Tensors = Sequence[Tensor]


class _Attach(torch.autograd.Function):
    """Gives the results of a collective a place in the graph."""

    @staticmethod
    def forward(
        ctx: Any, results: Tensors, adjoint: Callable[[Tensors], Tensors], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.adjoint = adjoint
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.adjoint(gradients)


def _attach(inputs: Tensors, results: Tensors, adjoint: Callable[[Tensors], Tensors]) -> Tensors:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _Attach.apply(results, adjoint, *inputs)
    return results


def _compressed(
    tensors: Tensors, compression: Compressor, reduce: Callable[[Tensors], Tensors]
) -> list[Tensor]:
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = reduce([tensor for tensor, _ in pairs])
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, pairs)]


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
    """The element-wise reduction of all ranks' tensors, by default their Average.

    Calls match by `name`, or by their order if they have none. `average` is the old form of `op`.
    """
    if compression is Compression.none and not getattr(tensor, "requires_grad", False):
        how = choose_op(average, op), prescale_factor, postscale_factor
        return start_one(tensor, name, how, process_set, False, waits=True).wait()
    return grouped_allreduce(
        [tensor], average, name, compression, op, prescale_factor, postscale_factor, process_set
    )[0]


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
    how = choose_op(average, op), prescale_factor, postscale_factor
    return start_one(tensor, name, how, process_set, True, waits=True).wait()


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
    """`allreduce` of several tensors, which are negotiated together."""
    how = choose_op(average, op), prescale_factor, postscale_factor

    def reduce(inputs: Tensors, name: str | None = None) -> Tensors:
        return _attach(
            inputs, start_allreduce(inputs, name, how, process_set, False).wait(), reduce
        )

    return _compressed(tensors, compression, lambda inputs: reduce(inputs, name))


def grouped_allreduce_(
    tensors: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    """`grouped_allreduce` in place."""
    how = choose_op(average, op), prescale_factor, postscale_factor
    return start_allreduce(tensors, name, how, process_set, True).wait()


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
    return grouped_reducescatter(
        [tensor], name, compression, op, process_set, prescale_factor, postscale_factor
    )[0]


def grouped_reducescatter(
    tensors: Tensors,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """`reducescatter` of several tensors, which are negotiated together."""
    how, size = (op, prescale_factor, postscale_factor), group_of(process_set).size
    factor = (size if op == Sum else 1) * prescale_factor * postscale_factor

    def reduce(inputs: Tensors) -> Tensors:
        shares = start_reducescatter(inputs, name, how, process_set).wait()
        lengths = [len(tensor) for tensor in inputs]

        def adjoint(gradients: Tensors) -> Tensors:
            if op not in (Sum, Average):
                raise ValueError("only the Sum and the Average of reducescatter have a gradient")
            gathered = zip(*_gather(gradients, None, process_set), lengths)
            return [
                _fill_joined(rows, counts, length) * factor for rows, counts, length in gathered
            ]

        return _attach(inputs, shares, adjoint)

    return _compressed(tensors, compression, reduce)


def _fill_joined(rows: Tensor, counts: list[int], length: int) -> Tensor:
    """Puts zeros where a rank that has joined would have had its share of `length` rows."""
    if len(rows) == length:
        return rows
    shares = rows.new_zeros((length, *rows.shape[1:])).tensor_split(len(counts))
    return torch.cat([own if len(own) else zeros for own, zeros in zip(rows.split(counts), shares)])


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """All ranks' tensors, concatenated on dimension 0, in which they may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def grouped_allgather(
    tensors: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    """`allgather` of several tensors, which are negotiated together."""
    return tuple(_gather(list(tensors), name, process_set)[0])


def _gather(
    tensors: Tensors, name: str | None, process_set: ProcessSet
) -> tuple[Tensors, Sequence[list[int]]]:
    results, counts = zip(*start_allgather(tensors, name, process_set).wait())

    def adjoint(gradients: Tensors) -> Tensors:
        means, rank = grouped_allreduce(gradients, process_set=process_set), process_set.rank()
        return [mean.split(rows)[rank] for mean, rows in zip(means, counts)]

    return _attach(tensors, results, adjoint), counts


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The tensor of `root_rank`, which is a rank of the whole job also within a process set."""

    def adjoint(gradients: Tensors) -> Tensors:
        mean = allreduce(gradients[0], process_set=process_set)
        return [mean if world().rank == root_rank else torch.zeros_like(mean)]

    result = start_broadcast(tensor, root_rank, name, process_set, False).wait()
    return _attach([tensor], [result], adjoint)[0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast` in place."""
    return start_broadcast(tensor, root_rank, name, process_set, True).wait()


def alltoall(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to each rank r, or equal numbers, and returns the rows that came.

    If `splits` is given, the result is a pair, with how many rows came from each rank.
    """
    result, received = start_alltoall(tensor, splits, name, process_set).wait()
    unsent = len(tensor) - sum(read_splits(tensor, splits, len(received)))

    def adjoint(gradients: Tensors) -> Tensors:
        rows, _ = alltoall(gradients[0], received, process_set=process_set)
        return [torch.cat([rows, rows.new_zeros((unsent, *rows.shape[1:]))]) if unsent else rows]

    [result] = _attach([tensor], [result], adjoint)
    return result if splits is None else (result, received)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns when all ranks of the set have called it or have joined."""
    group_of(process_set).comm.barrier().wait()


def join(device: int = -1) -> int:
    """Says that this rank has run out of batches, and returns when all have.

    The others' operations complete without it meanwhile. The result is the rank with the newest
    weights; `join_and_sync` also fetches them. No `device` is needed.
    """
    last = world().comm.join().wait()
    for process_set in added.values():
        if process_set._group is not None:
            process_set._group.realign()
    return last
