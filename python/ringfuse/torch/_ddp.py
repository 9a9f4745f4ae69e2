"""ringfuse under an existing `DistributedDataParallel`."""

import concurrent.futures
import functools
from typing import Any, Optional

import torch
from torch import Tensor
from torch.futures import Future

from ._movement import first
from ._process_sets import ProcessSet, global_process_set
from ._reduction import Average, sparse_allreduce_async, start_allreduce


# DistributedDataParallel compares these annotations with its own types, so they cannot be text.
def allreduce_hook(
    state: Optional[ProcessSet], bucket: torch.distributed.GradBucket
) -> Future[Tensor]:
    """Averages a bucket: `model.register_comm_hook(None, hvd.allreduce_hook)`.

    `state` is the process set that matches the model's process group, or None for all ranks.
    """
    tensor, ranks = bucket.buffer(), state or global_process_set
    if tensor.is_sparse:
        wait = sparse_allreduce_async(tensor, None, Average, ranks)
    else:
        wait = start_allreduce([tensor], None, (Average, 1.0, 1.0), ranks, True, first).wait
    future: Any = Future(devices=[tensor.device] if tensor.is_cuda else None)

    def complete() -> None:
        try:
            future.set_result(wait())
        except Exception as error:
            future.set_exception(error)

    _waiter().submit(complete)
    # Only an exception from a callback reaches DistributedDataParallel as one.
    return future.then(lambda done: done.value())


@functools.cache
def _waiter() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(1, "ringfuse-ddp")
