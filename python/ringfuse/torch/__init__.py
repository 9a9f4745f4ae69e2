"""The interface of `horovod.torch`, on ringfuse: `import ringfuse.torch as hvd`."""

import _ringfuse_backend

from .._errors import HorovodInternalError
from .._horovod.capabilities import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from .._horovod.job import shutdown
from .._horovod.place import (
    cross_rank,
    cross_size,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
    start_timeline,
    stats,
    stop_timeline,
)
from .._horovod.process_sets import ProcessSet, global_process_set
from . import elastic
from ._batch_norm import SyncBatchNorm
from ._compression import Compression
from ._ops.allgather import allgather, allgather_async, grouped_allgather, grouped_allgather_async
from ._ops.allreduce import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    sparse_allreduce_async,
)
from ._ops.alltoall import alltoall, alltoall_async
from ._ops.barrier import barrier
from ._ops.broadcast import broadcast, broadcast_, broadcast_async, broadcast_async_
from ._ops.job import add_process_set, init, remove_process_set, shared_tensor
from ._ops.objects import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from ._ops.reducescatter import (
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from ._ops.reduction import ActiveAverage, Adasum, Average, Max, Min, Product, Sum
from ._ops.waits import poll, synchronize
from ._optim.ddp import allreduce_hook
from ._optim.epoch import join_and_sync
from ._optim.join import join
from ._optim.local_sgd import LocalSGD
from ._optim.optimizer import DistributedOptimizer

# PyTorch does this by itself from release 2.5 on.
_ringfuse_backend.register()

__all__ = [
    "ActiveAverage",
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "HorovodInternalError",
    "LocalSGD",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "SyncBatchNorm",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "allreduce_hook",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "join_and_sync",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "shared_tensor",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stats",
    "stop_timeline",
    "synchronize",
]
