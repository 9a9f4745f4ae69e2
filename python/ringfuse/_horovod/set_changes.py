"""Adding and removing process sets. All ranks do so together, and check that they agree."""

from __future__ import annotations

import itertools
import json
from typing import Any

from .._bytes import allgather_bytes
from .._errors import program_error
from .._native import Communicator
from .process_sets import ProcessSet, added, global_process_set, world


def add_together(process_set: ProcessSet) -> None:
    _check_agreement("add_process_set", process_set.ranks)
    _add(process_set)


def remove_together(process_set: ProcessSet) -> None:
    _check_agreement("remove_process_set", process_set.ranks)
    _remove(process_set, "it has been removed")


def add_initial_set(process_set: ProcessSet) -> None:
    """Adds one of the sets that were given to `init`."""
    mpi_comm = process_set.mpi_comm
    if mpi_comm is None:
        _check_agreement("init", process_set.ranks)
    else:
        # Each rank has its own part of a split communicator. A rank that has the null communicator
        # is in no part, and takes the first part's ranks.
        own = sorted(mpi_comm.allgather(world().rank)) if mpi_comm else []
        parts = _gather_ranks("init", own)
        process_set.ranks = own or next(filter(None, parts), [])
    _add(process_set)


def _gather_ranks(function: str, ranks: list[int]) -> list[list[int]]:
    """The list that each rank has given to `function`."""
    everyone = allgather_bytes(world(), f"ringfuse.{function}", json.dumps(ranks).encode())
    return [json.loads(text or "[]") for text in everyone]


def _check_agreement(function: str, ranks: list[int]) -> None:
    lists = _gather_ranks(function, ranks)
    for rank, theirs in enumerate(lists):
        if theirs != lists[0]:
            message = f"{function}: rank 0 gave the ranks {lists[0]} but rank {rank} gave {theirs}"
            raise program_error(message)


def add_global_set(comm: Communicator) -> None:
    global_process_set.ranks, global_process_set._comm = list(range(comm.size)), comm
    added[0] = global_process_set


def add_sets_of_parent(place: Any, process_sets: list[ProcessSet]) -> None:
    """Lets a worker ask about its parent's job, and about the sets that were given to `init`."""
    add_global_set(place)
    for number, process_set in enumerate(process_sets, 1):
        ranks = process_set.ranks
        if place.rank in ranks:
            process_set._comm = type(place)(ranks.index(place.rank), ranks)
        process_set.process_set_id, added[number] = number, process_set


def remove_all_sets(why: str) -> None:
    """`why` goes into the error that a later use of one of the sets raises."""
    for process_set in list(added.values()):
        _remove(process_set, why)
    global_process_set.process_set_id, global_process_set.ranks = 0, []


def _add(process_set: ProcessSet) -> None:
    everyone, ranks = world(), process_set.ranks
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= everyone.size:
        raise ValueError(f"{ranks} is not a set of ranks from 0 to {everyone.size - 1}")
    if any(other.ranks == ranks for other in added.values()):
        raise ValueError(f"there is already a process set of the ranks {ranks}")
    if everyone.rank in ranks:
        process_set._comm = everyone.process_set(ranks)
    process_set.process_set_id = next(number for number in itertools.count() if number not in added)
    added[process_set.process_set_id] = process_set


def _remove(process_set: ProcessSet, why: str) -> None:
    assert process_set.process_set_id is not None
    del added[process_set.process_set_id]
    process_set._epoch += 1
    process_set.process_set_id, process_set._comm, process_set._why_unusable = None, None, why
