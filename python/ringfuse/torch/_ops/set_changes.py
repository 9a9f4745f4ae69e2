"""Adding and removing process sets. All ranks do so together, and check that they agree."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._errors import program_error
from ..._horovod.process_sets import ProcessSet, add_set, global_process_set, remove_set, world
from .allgather import start_allgather
from .rounds import collective


@collective("allgather", "ringfuse.add_process_set")
def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Makes a set usable. All ranks call this, whether or not they are in the set."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("a set from an MPI communicator can only be passed to init()")
    _check_agreement("add_process_set", process_set.ranks)
    add_set(process_set)
    return process_set


@collective("allgather", "ringfuse.remove_process_set")
def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks call this. It returns False for the global set, and for a set that is not added."""
    world()
    if not process_set.process_set_id:
        return False
    _check_agreement("remove_process_set", process_set.ranks)
    remove_set(process_set, "it has been removed")
    return True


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
    add_set(process_set)


def _gather_ranks(function: str, ranks: list[int]) -> list[list[int]]:
    """The list that each rank has given to `function`."""
    own = torch.tensor(ranks, dtype=torch.int64, device="cpu")
    [(gathered, counts)] = start_allgather([own], f"ringfuse.{function}", global_process_set).wait()
    return [each.tolist() for each in gathered.split(counts)]


def _check_agreement(function: str, ranks: list[int]) -> None:
    lists = _gather_ranks(function, ranks)
    for rank, theirs in enumerate(lists):
        if theirs != lists[0]:
            message = f"{function}: rank 0 gave the ranks {lists[0]} but rank {rank} gave {theirs}"
            raise program_error(message)
