"""The sum or average of sparse tensors, which is an allgather of their indices and values."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.guard import collective, scoped_name
from .._runtime.operations import Operation
from .._runtime.process_sets import ProcessSet, communicator, global_process_set
from .allgather import run_allgather
from .reduction import ActiveAverage, Average, Sum


@collective("allreduce")
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts the Sum or an average of sparse COO tensors. Call the result to wait for it."""
    return start_sparse_allreduce(tensor, name, op, process_set).wait


def start_sparse_allreduce(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet
) -> Operation:
    if not tensor.is_sparse or op not in (Sum, Average, ActiveAverage):
        raise ValueError("sparse_allreduce_async takes a sparse COO tensor, and Sum or an average")
    size, own = communicator(process_set).size, tensor.detach()
    # The empty tensor carries the shape, so that ranks whose shapes differ get an error. Its one
    # row counts the ranks that have not joined.
    parts = [own._indices().t(), own._indices().new_empty((1, 0, *own.shape)), own._values()]

    def finish(pairs: list[tuple[Tensor, list[int]]]) -> Tensor:
        (indices, _), (active, _), (values, _) = pairs
        if op != Sum:
            values = values / (size if op == Average else len(active))
        return torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False)

    # The name is that of an allreduce, so that a rank whose tensor is dense causes a mismatch.
    return run_allgather(parts, scoped_name("allreduce", name), process_set, False, finish)
