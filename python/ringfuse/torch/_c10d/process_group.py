"""The adapter for PyTorch 2.1 to 2.15: a process group written in Python.

Python can subclass a backend from 2.14 on, but before 2.16 the handles of such a backend never say
that they have completed, or which rank has sent a tensor.

A process group of this sort is called without PyTorch's dispatcher, and has no backends.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.distributed as dist

from ..._native import Group
from .group import make_group
from .methods import Methods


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


class ProcessGroup(Methods, dist.ProcessGroup):
    # PyTorch asks a backend these two when it is given a `device_id`.
    supports_splitting = supports_coalescing = False

    def __init__(self, group: Group, options: Any) -> None:
        dist.ProcessGroup.__init__(self, group.host.rank, group.host.size)
        self._group, self._store = group, options.store
        self._name, self._description = options.group_id, "undefined"

    # PyTorch has renamed these from release to release.
    _allgather_base = allgather_into_tensor_coalesced = Methods.all_gather_single
    _reduce_scatter_base = reduce_scatter_tensor_coalesced = Methods.reduce_scatter_single
    gather_into_tensor, alltoall_base = Methods.gather_single, Methods.all_to_all_single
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
