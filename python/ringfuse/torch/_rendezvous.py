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

from .._errors import HorovodInternalError
from .._native import Invitation, launcher_size_and_start_timeout
from ._job.variables import is_set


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
    store: Any, rank: int, size: int, has_all_ranks: bool = True, seconds: float | None = None
) -> Iterator[dict[str, object]]:
    """Names the job through a key-value store, and passes on rank 0's address if needed.

    `RINGFUSE_COORDINATOR` is the address of the launcher's rank 0, so other jobs cannot use it.
    The ranks wait for each other for so many `seconds`, or else for the start timeout.
    """
    seconds = launcher_size_and_start_timeout()[1] if seconds is None else seconds
    job = _agree_on_job(store, rank, size, seconds)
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


def _agree_on_job(store: Any, rank: int, size: int, seconds: float) -> str:
    """Returns a new name for the job, once every rank has said whether it is on rank 0's host.

    The store may still hold anything of an earlier job. So each rank puts a new nonce there, and
    takes the name only from rank 0's answer to that nonce.
    """

    def has(key: str) -> bool:
        # A counter can be read without waiting for it to exist.
        return store.add(f"ringfuse/{key}", 0) > 0

    def put(key: str, value: str) -> None:
        store.set(f"ringfuse/{key}/value", value)
        store.add(f"ringfuse/{key}", 1)

    def get(key: str) -> str:
        return store.get(f"ringfuse/{key}/value").decode()

    nonce, job, missing = secrets.token_hex(), None, [0]
    put(f"nonce of {rank}", nonce)
    offer, unconfirmed = json.dumps([secrets.token_hex(), _host()]), list(range(size))
    deadline, pause = time.monotonic() + seconds, 0.001
    while True:
        if rank == 0:
            unconfirmed = [it for it in unconfirmed if job is None or not has(f"{job}/{it}")]
            for other in unconfirmed:
                if has(f"nonce of {other}"):
                    put(f"answer to {get(f'nonce of {other}')}", offer)
        if job is None and has(f"answer to {nonce}"):
            job, host = json.loads(get(f"answer to {nonce}"))
            store.add(f"ringfuse/{job}/other hosts", int(host != _host()))
            store.add(f"ringfuse/{job}/{rank}", 1)
            store.add(f"ringfuse/{job}", 1)
        if job is not None and store.add(f"ringfuse/{job}", 0) == size:
            return job
        if time.monotonic() >= deadline:
            break
        time.sleep(pause)
        pause = min(1.2 * pause, 0.1)
    if job is not None:
        missing = [other for other in range(size) if not has(f"{job}/{other}")]
    raise HorovodInternalError(
        f"ranks {missing} of {size} did not call init() within {seconds:g} s"
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
