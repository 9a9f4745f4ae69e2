"""The sum or average of sparse tensors, which is an allgather of their indices and values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._native import Communicator
from .._runtime.compiler import outside_graphs, refuse_tracing
from .._runtime.guard import collective, scoped_name
from .._runtime.operations import Operation, submit
from .._runtime.process_sets import ProcessSet, communicator, global_process_set
from .._runtime.tensors import prepare
from .reduction import ActiveAverage, Average, Sum


@collective("allreduce")
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts the Sum or an average of sparse COO tensors. Call the result to wait for it."""
    return outside_graphs(start_sparse_allreduce(communicator(process_set), tensor, name, op).wait)


def start_sparse_allreduce(
    comm: Communicator,
    tensor: Tensor,
    name: str | None,
    op: int,
    pack: Callable[[Tensor], Any] = lambda total: total,
) -> Operation:
    """`pack` makes the call's result from the reduced tensor."""
    if not tensor.is_sparse or op not in (Sum, Average, ActiveAverage):
        raise ValueError("sparse_allreduce_async takes a sparse COO tensor, and Sum or an average")
    refuse_tracing("a sparse allreduce")
    size, own = comm.size, tensor.detach()
    # The empty tensor carries the shape, so that ranks whose shapes differ get an error. Its one
    # row counts the ranks that have not joined.
    parts = [own._indices().t(), own._indices().new_empty((1, 0, *own.shape)), own._values()]

    def finish(pairs: list[tuple[Tensor, list[int]]]) -> Any:
        (indices, _), (active, _), (values, _) = pairs
        if op != Sum:
            values = values / (size if op == Average else len(active))
        return pack(torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False))

    # The name is that of an allreduce, so that a rank whose tensor is dense causes a mismatch.
    call = scoped_name("allreduce", name), "allgather", None
    return submit(comm, call, prepare(parts), [], False, finish)
