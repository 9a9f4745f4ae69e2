"""Broadcast: every rank gets the tensor of one rank, the root."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._horovod.handles import Call, Traced, register
from ..._horovod.process_sets import ProcessSet, communicator, global_process_set, world
from ..._native import CallOptions, mark_overwritten, plain_broadcast, stream_for
from .._guard import is_tracing, scoped_name
from .._tensors import Tensors, lend, snapshot
from . import operators
from .allreduce import differentiable_allreduce
from .reduction import Average
from .rounds import collective

# The roots of this process's broadcasts. An elastic state checks its subclass's `sync` by them.
used_roots: set[int] = set()


@collective("broadcast", is_operator=True)
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The tensor of `root_rank`, which is a rank of the whole job even within a process set."""
    return _differentiable([tensor], name, process_set, root_rank)[0][0]


@collective("broadcast", is_operator=True)
def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast` in place."""
    return start_broadcast(tensor, root_rank, name, process_set, in_place=True).wait()


@collective("broadcast")
def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast` on a copy of the tensor. Returns a handle for `poll` and `synchronize`."""
    return register(start_broadcast(tensor, root_rank, name, process_set, False, will_wait=False))


@collective("broadcast")
def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast_`. Leave the tensor alone until the handle has been synchronized."""
    return register(start_broadcast(tensor, root_rank, name, process_set, True, will_wait=False))


def _differentiable(
    tensors: Tensors, name: str | None, process_set: ProcessSet, root_rank: int
) -> tuple[Tensors, operators.Counts]:
    result = start_broadcast(tensors[0], root_rank, name, process_set, in_place=False).wait()
    return _OPERATOR.attach(tensors, [result], [], process_set, [root_rank])


def _backward(
    gradients: Tensors, rows: object, counts: object, process_set: ProcessSet, root_rank: int
) -> Tensors:
    [mean], _ = differentiable_allreduce(gradients, None, process_set, Average)
    return [mean if world().rank == root_rank else torch.zeros_like(mean)]


_OPERATOR = operators.define(
    "broadcast", ["int root"], _differentiable, _backward, lambda it, *_: it.shape
)


def start_broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
    in_place: bool,
    will_wait: bool = True,
) -> Call:
    if is_tracing():
        arguments = name, process_set, [root_rank], will_wait, in_place
        return Traced(operators.trace("broadcast", [tensor], *arguments)[0])
    comm = communicator(process_set)
    if root_rank not in process_set.ranks:
        raise ValueError(f"broadcast: the root, rank {root_rank}, is not part of {process_set}")
    used_roots.add(int(root_rank))
    result = tensor if in_place else snapshot(tensor)
    scoped, root = scoped_name("broadcast", name), process_set.ranks.index(root_rank)
    if call := plain_broadcast(comm, scoped, result, root, will_wait):
        return call
    stream = stream_for([tensor])
    operand = lend(result, stream)
    mark_overwritten(result)
    return comm.broadcast(CallOptions(scoped, will_wait, stream, result), [operand], root)
