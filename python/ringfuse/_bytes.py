"""Collectives on strings of bytes, which need no array library."""

from __future__ import annotations

import io

from ._native import Array, CallOptions, Communicator


def allgather_bytes(comm: Communicator, name: str | None, own: bytes) -> list[bytes]:
    """The string of each rank. That of a rank which has joined is empty."""
    [gathered] = comm.allgather(CallOptions(name, will_wait=True), [own]).wait()
    everything = io.BytesIO(Array(gathered.memory).to_bytes())
    return [everything.read(count) for count in gathered.counts]
