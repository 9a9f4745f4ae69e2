"""The barrier."""

import torch

from ..._horovod.process_sets import ProcessSet, communicator, global_process_set
from ..._native import CallOptions
from .._guard import is_tracing
from .rounds import collective

_BLOCKING = CallOptions(will_wait=True)


@collective("barrier", is_operator=True)
def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns when all ranks of the set have called it or have joined."""
    comm = communicator(process_set)
    if is_tracing():
        torch.ops.ringfuse.barrier.default(list(process_set.ranks))
    else:
        comm.barrier(_BLOCKING).wait()
