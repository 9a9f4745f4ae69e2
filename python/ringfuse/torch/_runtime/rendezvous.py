"""Tells all ranks where rank 0 is, through an mpi4py communicator or a store of PyTorch's."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed

from ..._errors import HorovodInternalError
from ..._native import Invitation, launcher_size_and_start_timeout
from .variables import is_set


@contextlib.contextmanager
def rendezvous(mpi_comm: Any, is_elastic: bool) -> Iterator[dict[str, object]]:
    """Gives the settings with which the ranks find each other. Start the job within the `with`.

    Rank 0's `Invitation` holds its port open until then. Under other launchers there are no such
    settings, because the library reads the launcher's variables itself.
    """
    if mpi_comm is not None:
        yield from _through_mpi(mpi_comm)
    elif _has_process_group() and not is_elastic:
        store = torch.distributed.distributed_c10d._get_default_store()
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        yield from through_store(store, rank, size)
    elif _is_under_torchrun_on_several_hosts() and not is_elastic:
        yield from through_store(*next(torch.distributed.rendezvous("env://")))
    else:
        yield {}


def _host() -> str:
    """Ranks with the same value can reach each other's Unix sockets."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")


def _through_mpi(comm: Any) -> Iterator[dict[str, object]]:
    needs_address = len(set(comm.allgather(_host()))) > 1 and not is_set("RINGFUSE_COORDINATOR")
    settings: dict[str, object] = {"job": secrets.token_hex()}
    try:
        if needs_address and comm.Get_rank() == 0:
            invitation = Invitation(None)
            settings.update(invitation.settings())
    finally:
        # If rank 0 has failed, the others get no address. They then fail too, instead of waiting.
        settings = comm.bcast(settings, root=0)
    yield {**settings, "rank": comm.Get_rank(), "size": comm.Get_size()}


def _has_process_group() -> bool:
    """Whether torch.distributed has ranks, and they are not just a part of the launcher's job."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return torch.distributed.get_world_size() >= max(2, launcher_size_and_start_timeout()[0])


def _is_under_torchrun_on_several_hosts() -> bool:
    size = os.environ.get("WORLD_SIZE")
    return (
        all(map(is_set, ["TORCHELASTIC_RUN_ID", "WORLD_SIZE", "MASTER_ADDR"]))
        and os.environ.get("LOCAL_WORLD_SIZE", size) != size
        and not any(map(is_set, ["RINGFUSE_COORDINATOR", "RINGFUSE_RANK"]))
    )


def through_store(
    store: Any, rank: int, size: int, has_all_ranks: bool = True
) -> Iterator[dict[str, object]]:
    """Names the job through a key-value store, and passes on rank 0's address if needed.

    `RINGFUSE_COORDINATOR` is the address of the launcher's rank 0, so other jobs cannot use it.
    """
    job = _agree_on_job(store, rank, size)
    settings: dict[str, object] = {"job": job}
    spans_hosts = store.add(f"ringfuse/{job}/other hosts", 0) > 0
    if not has_all_ranks if is_set("RINGFUSE_COORDINATOR") else spans_hosts:
        try:
            if rank == 0:
                is_local = _is_loopback(os.environ.get("MASTER_ADDR", ""))
                invitation = Invitation("lo" if is_local else None)
                settings.update(invitation.settings())
                if is_set("RINGFUSE_SECRET"):
                    del settings["secret"]
        finally:
            # If rank 0 has failed, the others get no address. They then fail too.
            if rank == 0:
                store.set(f"ringfuse/{job}/settings", json.dumps(settings))
        settings = json.loads(store.get(f"ringfuse/{job}/settings"))
    yield {**settings, "rank": rank, "size": size}


def _agree_on_job(store: Any, rank: int, size: int) -> str:
    """Returns a new name for the job, once every rank has said whether it is on rank 0's host.

    The store may still hold the name of an earlier job. So each rank acknowledges what it reads,
    and uses a name only if it had not acknowledged that name before and all ranks now have.
    """
    if rank == 0:
        store.set("ringfuse/job", json.dumps([secrets.token_hex(), _host()]))
        store.add("ringfuse/jobs", 1)
    timeout = launcher_size_and_start_timeout()[1]
    acknowledged, is_new, deadline = None, False, time.monotonic() + timeout
    while time.monotonic() < deadline:
        if store.add("ringfuse/jobs", 0):
            job, host = json.loads(store.get("ringfuse/job"))
            if job != acknowledged:
                acknowledged, is_new = job, store.add(f"ringfuse/{job}/{rank}", 1) == 1
                if is_new:
                    store.add(f"ringfuse/{job}/other hosts", int(host != _host()))
                    store.add(f"ringfuse/{job}", 1)
            if is_new and store.add(f"ringfuse/{job}", 0) == size:
                return job
        time.sleep(0.005)
    missing = [
        other for other in range(size) if not store.add(f"ringfuse/{acknowledged}/{other}", 0)
    ]
    raise HorovodInternalError(
        f"ranks {missing or [0]} of {size} did not call init() within {timeout:g} s"
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
