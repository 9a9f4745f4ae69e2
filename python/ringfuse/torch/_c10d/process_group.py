"""The adapter for PyTorch 2.1 to 2.15: a process group written in Python.

Python can subclass a backend from 2.14 on, but before 2.16 the handles of such a backend never say
that they have completed, or which rank has sent a tensor.

A process group of this sort is called without PyTorch's dispatcher. So this file does what the
dispatcher would, and refuses what it cannot do.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten

from .._runtime.compiler import is_tracing, outside_graphs
from .errors import Told
from .group import Group, make_group
from .methods import Methods
from .work import Work


def create(options: Any) -> ProcessGroup:
    _refuse_other_backends()
    world = dist.group.WORLD
    default_group = world._group if isinstance(world, ProcessGroup) else None
    return ProcessGroup(make_group(options, default_group), options)


def _refuse_other_backends() -> None:
    """PyTorch would drop them without a word. It tells us of them only in its local variables."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    backends = frame.f_locals["backend_config"].get_device_backend_map() if frame else {}
    if set(backends.values()) - {"ringfuse"}:
        raise ValueError(
            f"ringfuse can share a process group with another backend from PyTorch 2.16 on, and "
            f'this is {torch.__version__}. Give "ringfuse" alone, or make a group for each backend'
        )


def _dispatched(operator: str, method: Callable[..., Work]) -> Callable[..., Work]:
    """`operator` is the name that the dispatcher has for the method."""

    @outside_graphs
    @functools.wraps(method)
    def dispatch(self: Any, *arguments: Any, **keywords: Any) -> Work:
        if is_tracing():
            raise RuntimeError(
                f"a call of torch.distributed on ringfuse can be traced from PyTorch 2.16 on, and "
                f"this is {torch.__version__}. Use torch.compile or the functional collectives"
            )
        first = arguments[0] if arguments else None
        while isinstance(first, list) and first:
            first = first[0]
        if isinstance(first, Tensor) and first.is_meta:
            results = [it for it in tree_flatten(arguments[0])[0] if isinstance(it, Tensor)]
            return Work((), results, Told(), None)
        if not torch._C._autograd._profiler_enabled():
            return method(self, *arguments, **keywords)
        with torch.profiler.record_function(f"c10d::{operator}"):
            return method(self, *arguments, **keywords)

    return dispatch


class ProcessGroup(Methods, dist.ProcessGroup):
    # PyTorch asks a backend these two when it is given a `device_id`.
    supports_splitting = supports_coalescing = False

    def __init__(self, group: Group, options: Any) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        self._group, self._store = group, options.store
        self._name, self._description = options.group_id, "undefined"

    allreduce = _dispatched("allreduce_", Methods.allreduce)
    allreduce_coalesced = _dispatched("allreduce_coalesced_", Methods.allreduce_coalesced)
    reduce = _dispatched("reduce_", Methods.reduce)
    reduce_scatter = _dispatched("reduce_scatter_", Methods.reduce_scatter)
    reduce_scatter_single = _dispatched("_reduce_scatter_base_", Methods.reduce_scatter_single)
    broadcast = _dispatched("broadcast_", Methods.broadcast)
    allgather = _dispatched("allgather_", Methods.allgather)
    allgather_coalesced = _dispatched("allgather_coalesced_", Methods.allgather_coalesced)
    all_gather_single = _dispatched("_allgather_base_", Methods.all_gather_single)
    gather = _dispatched("gather_", Methods.gather)
    gather_single = _dispatched("gather_into_tensor_", Methods.gather_single)
    scatter = _dispatched("scatter_", Methods.scatter)
    all_to_all_single = _dispatched("alltoall_base_", Methods.all_to_all_single)
    alltoall = _dispatched("alltoall_", Methods.alltoall)
    barrier = _dispatched("barrier", Methods.barrier)
    send = _dispatched("send", Methods.send)
    recv = _dispatched("recv_", Methods.recv)
    recv_anysource = _dispatched("recv_any_source_", Methods.recv_anysource)

    # PyTorch has renamed these from release to release.
    _allgather_base = all_gather_single_coalesced = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single
    _reduce_scatter_base = reduce_scatter_single_coalesced = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single
    gather_into_tensor, alltoall_base = gather_single, all_to_all_single
    _start_coalescing, _end_coalescing = Methods.start_coalescing, Methods.end_coalescing
    _set_default_timeout = Methods.set_timeout

    # The base class keeps what follows in its backends, of which a Python group has none.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name, _set_group_name = property(getGroupName), setGroupName
    group_desc, _set_group_desc = property(getGroupDesc), setGroupDesc

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, _device: object) -> ProcessGroup:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        # While 2.15 makes a group that has devices, it attaches a flight recorder to its backends.
        if self not in dist.distributed_c10d._world.pg_names:
            return []
        return [torch.device(kind) for kind in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]]
