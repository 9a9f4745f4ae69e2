"""Barrier and join, the collectives that have no tensors."""

import torch

from ..._horovod.process_sets import ProcessSet, added, communicator, global_process_set, world
from ..._native import CallOptions
from .._guard import is_tracing, outside_graphs, refuse_tracing
from .objects import broadcast_object
from .rounds import collective

# After a recall, an active rank broadcasts a function under this name, for the recalled to call.
RECALL_NAME = "ringfuse.task of recalled ranks"
_BLOCKING = CallOptions(will_wait=True)


@collective("barrier", is_operator=True)
def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns when all ranks of the set have called it or have joined."""
    comm = communicator(process_set)
    if is_tracing():
        torch.ops.ringfuse.barrier.default(list(process_set.ranks))
    else:
        comm.barrier(_BLOCKING).wait()


@outside_graphs
def join(device: int = -1) -> int:
    """Says that this rank has run out of batches, and returns when all ranks have.

    Meanwhile, the other ranks' operations complete without this rank. The result is the rank with
    the newest weights, and `join_and_sync` also fetches those weights. `device` is ignored.
    """
    refuse_tracing("join")
    try:
        while (joined := world().join()).is_recalled:
            task = broadcast_object(None, joined.last_rank, RECALL_NAME)
            task()
        return joined.last_rank
    finally:
        for process_set in added.values():
            process_set._epoch += 1
