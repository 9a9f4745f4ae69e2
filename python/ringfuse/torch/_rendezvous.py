"""Lets the ranks find rank 0 through a store of PyTorch's."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist

from .._native import PreparedJob, launcher_size
from .._startup import is_set


class TorchStore:
    """A store's own `get` waits for its key. So each key has a counter, which needs no waiting."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(f"{key}/value", value)
        self._store.add(key, 1)

    def get(self, key: str) -> bytes | None:
        return self._store.get(f"{key}/value") if self._store.add(key, 0) > 0 else None


def prepare_job() -> PreparedJob | None:
    """Returns `None` if the library is to read the launcher's variables by itself."""
    if has_process_group():
        store = dist.distributed_c10d._get_default_store()
        return PreparedJob.through_store(TorchStore(store), dist.get_rank(), dist.get_world_size())
    if _is_under_torchrun_on_several_hosts():
        store, rank, size = next(dist.rendezvous("env://"))
        return PreparedJob.through_store(TorchStore(store), rank, size)
    return None


def has_process_group() -> bool:
    """Whether torch.distributed has ranks, and they are not just a part of the launcher's job."""
    is_initialized = dist.is_available() and dist.is_initialized()
    return is_initialized and dist.get_world_size() >= max(2, launcher_size())


def _is_under_torchrun_on_several_hosts() -> bool:
    size = os.environ.get("WORLD_SIZE")
    return (
        all(map(is_set, ["TORCHELASTIC_RUN_ID", "WORLD_SIZE", "MASTER_ADDR"]))
        and os.environ.get("LOCAL_WORLD_SIZE", size) != size
        and not any(map(is_set, ["RINGFUSE_COORDINATOR", "RINGFUSE_RANK"]))
    )
