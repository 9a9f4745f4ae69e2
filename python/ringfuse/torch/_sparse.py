"""The sum or average of sparse tensors, which is an allgather of their indices and values."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._native import CallOptions, Communicator, Gathered, Handle, ReduceOp
from ._guard import refuse_tracing
from ._tensors import from_engine, identity_of, overwrite, stage_part

_OPS = ReduceOp.Sum, ReduceOp.Average, ReduceOp.ActiveAverage


def start_sparse_allreduce(
    comm: Communicator, call: CallOptions, tensor: Tensor, op: ReduceOp, in_place: bool = False
) -> Handle:
    """A result in place is coalesced."""
    if not tensor.is_sparse or op not in _OPS:
        raise ValueError("a sparse allreduce takes a sparse COO tensor, and Sum or an average")
    refuse_tracing("a sparse allreduce")

    @functools.cache
    def parts() -> list[Tensor]:
        own = tensor.detach().coalesce() if in_place else tensor.detach()
        # The empty tensor carries the shape, so that ranks whose shapes differ get an error. Its
        # one row counts the ranks that have not joined.
        return [own._indices().t(), own._indices().new_empty((1, 0, *own.shape)), own._values()]

    def part(index: int) -> Tensor:
        return parts()[index]

    def finish(gathered: list[Gathered]) -> Tensor:
        indices, active, values = map(from_engine, gathered, parts())
        if op != ReduceOp.Sum:
            values = values / (comm.size if op == ReduceOp.Average else len(active))
        total = torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)
        if not in_place:
            return total
        overwrite(tensor, total.coalesce())
        return tensor

    inputs = [stage_part(tensor, functools.partial(part, index)) for index in range(3)]
    written = [identity_of(tensor)] if in_place else None
    return comm.allgather(call, inputs, finish=finish, finish_writes=written)
