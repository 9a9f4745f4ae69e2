"""A hook with which PyTorch's `DistributedDataParallel` averages its gradients over ringfuse."""

import concurrent.futures
import functools
import weakref
from typing import Any, Optional

import torch
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from .._ops.allgather import allgather
from .._ops.allreduce import allreduce_async_
from .._ops.reduction import Average
from .._ops.sparse_allreduce import sparse_allreduce_async
from .._runtime.operations import synchronize
from .._runtime.process_sets import ProcessSet, communicator, global_process_set

# A hook is not told which DistributedDataParallel calls it. So all of them are listed here as they
# are made, in that order.
_models: list[weakref.ref[DistributedDataParallel]] = []
# For the first parameter of each first bucket, what its process group has been checked against.
_checked = WeakTensorKeyDictionary()


@torch.nn.modules.module.register_module_module_registration_hook
def _note_model(parent: torch.nn.Module, name: str, _: object) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module":
        _models[:] = [*(each for each in _models if each() is not None), weakref.ref(parent)]


# DistributedDataParallel compares these annotations with its own types, so they cannot be strings.
def allreduce_hook(
    state: Optional[ProcessSet], bucket: torch.distributed.GradBucket
) -> Future[Tensor]:
    """Averages a bucket: `model.register_comm_hook(None, hvd.allreduce_hook)`.

    `state` is the process set that matches the model's process group, or None for all ranks.
    It is an error if the two have different ranks.
    """
    tensor, ranks = bucket.buffer(), state or global_process_set
    if bucket.index() == 0:
        _check_ranks(bucket.parameters()[0], ranks)
    if tensor.is_sparse:
        wait = sparse_allreduce_async(tensor, None, Average, ranks)
    else:
        wait = functools.partial(synchronize, allreduce_async_(tensor, process_set=ranks))
    future: Any = Future(devices=[tensor.device] if tensor.is_cuda else None)

    def complete() -> None:
        try:
            future.set_result(wait())
        except Exception as error:
            future.set_exception(error)

    _waiter().submit(complete)
    # DistributedDataParallel would take the exception for a result, unless a callback raises it.
    return future.then(lambda done: done.value())


def _check_ranks(parameter: Tensor, process_set: ProcessSet) -> None:
    """Checks that the set has the ranks of the model's process group. This needs no collective
    unless the model or the set is new."""
    size, newest = communicator(process_set).size, _models[-1:]
    if _checked.get(parameter) == (process_set, process_set._epoch, newest):
        return
    models = filter(None, (each() for each in reversed(_models)))
    own = (model for model in models if any(each is parameter for each in model.parameters()))
    group = next((model.process_group for model in own), torch.distributed.group.WORLD)
    theirs = sorted(torch.distributed.get_process_group_ranks(group))
    rank = torch.tensor([torch.distributed.get_rank()], device="cpu")
    if size != len(theirs) or not set(
        allgather(rank, "ringfuse.ranks of the process group", process_set).tolist()
    ).issubset(theirs):
        raise ValueError(
            f"DistributedDataParallel has the ranks {theirs} of torch.distributed, but "
            f"allreduce_hook would average over ringfuse's ranks {process_set.ranks}. Call "
            "hvd.init() after init_process_group(). For a smaller process group, give "
            "register_comm_hook a process set of the same ranks"
        )
    _checked[parameter] = process_set, process_set._epoch, newest


@functools.cache
def _waiter() -> concurrent.futures.Executor:
    """The thread that waits for each bucket in order, so that the hook itself need not."""
    return concurrent.futures.ThreadPoolExecutor(1, "ringfuse-ddp")
