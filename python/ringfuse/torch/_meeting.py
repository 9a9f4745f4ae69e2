"""Telling all ranks where rank 0 is, through an mpi4py communicator or torchrun's store."""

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

from .._native import HorovodInternalError, Invitation
from ._variables import is_set

_PATIENCE_SECONDS = 120


@contextlib.contextmanager
def arrange(mpi_comm: Any, is_elastic: bool) -> Iterator[dict[str, object]]:
    """Settings that hold until the job has started. The library reads a launcher's itself."""
    if mpi_comm is not None:
        yield from _through_mpi(mpi_comm)
    elif _is_under_torchrun_on_several_hosts() and not is_elastic:
        yield from _through_store()
    else:
        yield {}


def _describe(invitation: Invitation) -> dict[str, object]:
    return {"coordinator": invitation.coordinator(), "secret": invitation.secret()}


def _through_mpi(comm: Any) -> Iterator[dict[str, object]]:
    host = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")
    needs_address = len(set(comm.allgather(host))) > 1 and not is_set("RINGFUSE_COORDINATOR")
    settings: dict[str, object] = {"job": secrets.token_hex()}
    try:
        if needs_address and comm.Get_rank() == 0:
            invitation = Invitation(None)
            settings.update(_describe(invitation))
    finally:
        # Without an address the others fail too, and do not wait here for good.
        settings = comm.bcast(settings, root=0)
    yield {**settings, "rank": comm.Get_rank(), "size": comm.Get_size()}


def _is_under_torchrun_on_several_hosts() -> bool:
    size = os.environ.get("WORLD_SIZE")
    return (
        all(map(is_set, ["TORCHELASTIC_RUN_ID", "WORLD_SIZE", "MASTER_ADDR"]))
        and os.environ.get("LOCAL_WORLD_SIZE", size) != size
        and not any(map(is_set, ["RINGFUSE_COORDINATOR", "RINGFUSE_RANK"]))
    )


def _through_store() -> Iterator[dict[str, object]]:
    """The store may outlive a job, so an invitation counts only once all ranks have signed it."""
    store, rank, size = next(torch.distributed.rendezvous("env://"))
    if rank == 0:
        invitation = Invitation("lo" if _is_loopback(os.environ["MASTER_ADDR"]) else None)
        store.set("ringfuse/invitation", json.dumps([secrets.token_hex(), _describe(invitation)]))
        store.add("ringfuse/invitations", 1)
    signed, is_fresh, deadline = None, False, time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        if store.add("ringfuse/invitations", 0):
            name, settings = json.loads(store.get("ringfuse/invitation"))
            if name != signed:
                signed, is_fresh = name, store.add(f"ringfuse/{name}/{rank}", 1) == 1
                store.add(f"ringfuse/{name}", int(is_fresh))
            if is_fresh and store.add(f"ringfuse/{name}", 0) == size:
                yield {**settings, "rank": rank, "size": size}
                return
        time.sleep(0.02)
    missing = [other for other in range(size) if not store.add(f"ringfuse/{signed}/{other}", 0)]
    raise HorovodInternalError(
        f"ranks {missing or [0]} of {size} did not call init() within {_PATIENCE_SECONDS} s"
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
