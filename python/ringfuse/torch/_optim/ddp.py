"""A hook with which PyTorch's `DistributedDataParallel` averages its gradients over ringfuse."""

import gc
from typing import Any, Optional

import torch
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from ..._horovod.process_sets import ProcessSet, communicator, global_process_set
from ..._native import CallOptions, Handle, ReduceOp, ReduceOptions, stream_for
from .._futures import complete, complete_aside, new_promise
from .._guard import outside_graphs
from .._ops.allgather import allgather
from .._ops.rounds import collective
from .._sparse import start_sparse_allreduce
from .._tensors import lend

# For the first parameter of each first bucket: a process set, its epoch, and the numbers that
# torch.distributed has for the set's ranks.
_ranks_of_sets = WeakTensorKeyDictionary()
# For the buffer of each first bucket, the ranks of its model's process group.
_ranks_of_models = WeakTensorKeyDictionary()


# DistributedDataParallel compares these annotations with its own types, so they cannot be strings.
@outside_graphs
def allreduce_hook(
    state: Optional[ProcessSet], bucket: torch.distributed.GradBucket
) -> Future[Tensor]:
    """Averages a bucket: `model.register_comm_hook(None, hvd.allreduce_hook)`.

    `state` is the process set that matches the model's process group, or None for all ranks.
    It is an error if the two have different ranks.
    """
    tensor, ranks = bucket.buffer(), state or global_process_set
    if bucket.index() == 0:
        _check_ranks(bucket.parameters()[0], tensor, ranks)
    handle = _start(tensor, ranks)
    promise, future = new_promise([tensor])
    if handle.launch_ahead():
        complete_aside(promise, handle.wait, tensor)
    else:
        handle.then(lambda: complete(promise, handle.wait))
    return future


@collective("allreduce")
def _start(tensor: Tensor, process_set: ProcessSet) -> Handle:
    comm, stream = communicator(process_set), stream_for([tensor])
    call = CallOptions(stream=stream, result=tensor)
    if tensor.is_sparse:
        return start_sparse_allreduce(comm, call, tensor, ReduceOp.Average)
    return comm.allreduce(call, [lend(tensor, stream)], ReduceOptions(ReduceOp.Average))


def _check_ranks(parameter: Tensor, buffer: Tensor, process_set: ProcessSet) -> None:
    """Checks that the set has the ranks of the model's process group."""
    # A sparse bucket has a new buffer in each step.
    key = parameter if buffer.is_sparse else buffer
    if key not in _ranks_of_models:
        group = _process_group_of(parameter)
        _ranks_of_models[key] = sorted(torch.distributed.get_process_group_ranks(group))
    theirs = _ranks_of_models[key]
    has_same_size = communicator(process_set).size == len(theirs)
    if not (has_same_size and _ranks_of(process_set, parameter).issubset(theirs)):
        raise ValueError(
            f"DistributedDataParallel has the ranks {theirs} of torch.distributed, but "
            f"allreduce_hook would average over ringfuse's ranks {process_set.ranks}. Call "
            "hvd.init() after init_process_group(). For a smaller process group, give "
            "register_comm_hook a process set of the same ranks"
        )


def _ranks_of(process_set: ProcessSet, parameter: Tensor) -> set[int]:
    """This needs no collective unless the parameter or the set is new."""
    known = _ranks_of_sets.get(parameter)
    if known is None or known[:2] != (process_set, process_set._epoch):
        own = torch.tensor([torch.distributed.get_rank()], device="cpu")
        ranks = allgather(own, "ringfuse.ranks of the process group", process_set)
        known = _ranks_of_sets[parameter] = process_set, process_set._epoch, set(ranks.tolist())
    return known[2]


def _process_group_of(parameter: Tensor) -> Any:
    """A hook is not told which model calls it, and a global hook on new modules would break
    compiled autograd. So this looks for the model among Python's objects, once for each model."""

    def groups() -> list[Any]:
        models = (it for it in gc.get_objects() if issubclass(type(it), DistributedDataParallel))
        own = (it for it in models if any(each is parameter for each in it.parameters()))
        return [model.process_group for model in own]

    if not (found := groups()) and gc.get_freeze_count():
        # Frozen objects are not listed.
        gc.unfreeze()
        found = groups()
        gc.freeze()
    if len(found) > 1:
        # The parameter has been wrapped again, and the earlier wrapper is garbage.
        gc.collect()
        found = groups()
    return found[-1] if found else torch.distributed.group.WORLD
