"""Broadcast: every rank gets the tensor of one rank, the root."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime import operators
from .._runtime.compiler import is_tracing
from .._runtime.guard import collective, scoped_name
from .._runtime.handles import register
from .._runtime.memory import wait_until_free
from .._runtime.operations import Operation, submit
from .._runtime.process_sets import ProcessSet, communicator, global_process_set, world
from .._runtime.tensors import Tensors, prepare, write_back
from .allreduce import differentiable_allreduce
from .autograd import attach
from .reduction import AVERAGE_OPTIONS


@collective("broadcast", is_operator=True)
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The tensor of `root_rank`, which is a rank of the whole job even within a process set."""
    result = run_broadcast(tensor, root_rank, name, process_set, in_place=False, is_blocking=True)
    return attach(_OPERATOR, [tensor], [result], [], process_set, [root_rank])[0]


@collective("broadcast", is_operator=True)
def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """`broadcast` in place."""
    return run_broadcast(tensor, root_rank, name, process_set, in_place=True, is_blocking=True)


@collective("broadcast")
def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast` on a copy of the tensor. Returns a handle for `poll` and `synchronize`."""
    return register(run_broadcast(tensor, root_rank, name, process_set, False, is_blocking=False))


@collective("broadcast")
def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `broadcast_`. Leave the tensor alone until the handle has been synchronized."""
    operation = run_broadcast(tensor, root_rank, name, process_set, True, is_blocking=False)
    return register(operation, written=[tensor])


def _run(
    tensors: Tensors, name: str | None, process_set: ProcessSet, root_rank: int
) -> tuple[Tensors, operators.Counts]:
    return [run_broadcast(tensors[0], root_rank, name, process_set, False, is_blocking=True)], []


def _backward(
    gradients: Tensors, rows: object, counts: object, process_set: ProcessSet, root_rank: int
) -> Tensors:
    [mean] = differentiable_allreduce(gradients, AVERAGE_OPTIONS, process_set)
    return [mean if world().rank == root_rank else torch.zeros_like(mean)]


_OPERATOR = operators.define("broadcast", ["int root"], _run, _backward, lambda it, *_: it.shape)


def run_broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
    in_place: bool,
    is_blocking: bool,
) -> Any:
    if is_tracing():
        input = tensor if is_blocking and not in_place else tensor.detach()
        results = operators.call("broadcast", [input], name, process_set, root_rank)
        [result] = operators.write_back([tensor], results) if in_place else results
        return result if is_blocking else Operation.of_result(result)
    wait_until_free([tensor], will_write=in_place)
    comm, [input] = communicator(process_set), prepare([tensor], must_copy=not in_place)
    if root_rank not in process_set.ranks:
        raise ValueError(f"broadcast: the root, rank {root_rank}, is not part of {process_set}")
    root = process_set.ranks.index(root_rank)

    def finish(_: object) -> Tensor:
        if not in_place:
            return input
        return tensor if comm.rank == root else write_back(tensor, input)

    call = scoped_name("broadcast", name), "broadcast", root
    return submit(comm, call, [input], [], is_blocking, finish)
