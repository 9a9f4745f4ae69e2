"""Lets the active ranks give a task to the ranks that have joined.

A rank that has joined can submit nothing, but a sharded optimizer needs it in every step. So the
active ranks join too, which ends the join. All ranks then gather each other's requests. If there is
one, they carry it out together, and the ranks that had run out of batches join again.
"""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from ..._errors import program_error
from .._job.process_sets import world
from .objects import allgather_object


class Handler(Protocol):
    @property
    def key(self) -> str:
        """Describes the handler. Handlers with one key match in the order of their making."""

    def run_task(self, task: Any, root: int, joined: list[int]) -> None:
        """Runs on all ranks. `root` is the first active rank, and `task` is its request."""


# Every handler that has been made, in order.
_handlers: list[weakref.ref[Handler]] = []
# The world in which a handler has been used. Its ranks may since have differed in freeing handlers.
_used_in: object = None


def add_handler(handler: Handler) -> None:
    _handlers.append(weakref.ref(handler))


def note_use() -> None:
    global _used_in
    _used_in = world()


def join_and_serve() -> int:
    """Joins, and carries out tasks until all ranks have joined for good."""
    served = 0
    while True:
        last = world().join()
        if _used_in is not world() and all(each() is None for each in _handlers):
            return last
        counts = _exchange(served, None)
        if counts is not None:
            # A rank that has served has the newest weights, but old buffers and an old scheduler.
            return last if counts[last] == min(counts) else counts.index(min(counts))
        served += 1


def run_with_joined_ranks(handler: Handler, task: object) -> None:
    """All active ranks call this together."""
    world().join()
    place = [each() for each in _handlers].index(handler)
    _exchange(0, (handler.key, place, task), handler)


def _exchange(served: int, request: object, handler: Handler | None = None) -> list[int] | None:
    """Runs the task that was asked for. If there is none, returns how many each rank has served."""
    counts, requests = zip(*allgather_object((served, request), "ringfuse.after the join"))
    joined = [rank for rank, each in enumerate(requests) if each is None]
    if len(joined) == len(requests):
        return list(counts)
    root = min({*range(len(requests))} - {*joined})
    key, place, task = requests[root]
    if handler is None:
        alike = {at: it for at, each in enumerate(_handlers) if (it := each()) and it.key == key}
        # A process that has entered an elastic job may have made fewer handlers than the root.
        handler = alike.get(place if len(alike) != 1 else next(iter(alike)))
    if handler is None:
        raise program_error(f"rank {root} uses the {key}, which this rank does not have")
    note_use()
    handler.run_task(task, root, joined)
    return None
