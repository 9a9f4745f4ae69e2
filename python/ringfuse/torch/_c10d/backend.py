"""The adapter for PyTorch 2.16 and later: a backend within PyTorch's own process group.

Calls reach it through PyTorch's dispatcher, which serves tracing, tensor subclasses, the flight
recorder and groups that have another backend for another device.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..._errors import HorovodInternalError
from ..._native import Group
from .errors import translated
from .group import make_group
from .methods import Methods


def create(options: Any) -> Backend:
    return Backend(make_group(options, _default_group()), options.timeout)


def _default_group() -> Group | None:
    world = dist.group.WORLD
    for device in world._device_types if world else []:
        backend = world._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
        backend = getattr(backend, "wrapped_pg", backend)
        if isinstance(backend, Backend):
            return backend._group
    return None


class Backend(Methods, dist.BackendBase):
    supports_splitting = True

    def __init__(self, group: Group, timeout: timedelta) -> None:
        dist.BackendBase.__init__(self, group.host.rank, group.host.size)
        self._group, self._options = group, self.Options("ringfuse", timeout=timeout)

    @property
    def options(self) -> Any:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        super().set_timeout(timeout)

    def split(self, store: Any, ranks: list[int], options: Any) -> Backend | None:
        """All ranks of the group call this, also those that are in no part."""
        if self._group.host.rank not in ranks:
            return None
        try:
            group = self._group.subgroup(ranks, options._timeout.total_seconds())
        except HorovodInternalError as error:
            raise translated(error) from None
        return Backend(group, options._timeout)

    def perform_nocolor_split(self, device: object) -> None:
        """With a `device_id`, `new_group` calls this on the ranks that are not in the new group."""
