"""Subsets of the ranks."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from .._native import Communicator
from ._errors import failure
from ._group import Group
from ._tensors import Parcel


class ProcessSet:
    """Ranks, or an mpi4py communicator. Pass it to `init` or `add_process_set` on all ranks."""

    def __init__(self, ranks_or_comm: Sequence[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm: Any = ranks_or_comm if hasattr(ranks_or_comm, "Get_group") else None
        try:
            ranks = [] if self.mpi_comm is not None else ranks_or_comm
            self.ranks: list[int] = sorted(map(operator.index, ranks))
        except TypeError:
            raise ValueError("a process set takes a list of ranks or an MPI communicator") from None
        self._group: Group | None = None
        self._why_gone = "pass it to init() or add_process_set() first"
        # By the prefix of their names.
        self._optimizers: dict[str, weakref.ref[Any]] = {}

    def size(self) -> int | None:
        """None unless the set has been added."""
        if self.process_set_id is None:
            return None
        return len(self.ranks or world().ranks)

    def rank(self) -> int | None:
        """This process's rank within the set. None unless the set has been added."""
        return None if self.process_set_id is None else group_of(self).rank

    def included(self) -> bool:
        """Whether this process is in the set."""
        return world().rank in self.ranks

    def __repr__(self) -> str:
        fields = f"process_set_id={self.process_set_id}, ranks={self.ranks}"
        return f"ProcessSet({fields}, mpi_comm={self.mpi_comm})"


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
added: dict[int, ProcessSet] = {}


def world() -> Group:
    if global_process_set._group is None:
        raise ValueError("ringfuse has not been initialized: call hvd.init() first")
    return global_process_set._group


def group_of(process_set: ProcessSet) -> Group:
    if process_set._group is not None:
        return process_set._group
    rank = world().rank
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not in use: {process_set._why_gone}")
    raise ValueError(f"rank {rank} is not part of {process_set}")


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """All ranks call this, whether or not they are in the set."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("a set from an MPI communicator can only be passed to init()")
    _check_agreement("add_process_set", process_set.ranks)
    _add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks call this. False for the global set, and for one that has not been added."""
    world()
    if not process_set.process_set_id:
        return False
    _check_agreement("remove_process_set", process_set.ranks)
    _forget(process_set, "it has been removed")
    return True


def open_world(comm: Communicator) -> None:
    global_process_set.ranks = list(range(len(comm.hosts())))
    global_process_set._group = Group(comm, global_process_set.ranks)
    added[0] = global_process_set


def add_initial_set(process_set: ProcessSet) -> None:
    mpi_comm = process_set.mpi_comm
    if mpi_comm is None:
        _check_agreement("init", process_set.ranks)
    else:
        # Each rank has its own part of a split communicator, or the null one.
        own = sorted(mpi_comm.allgather(world().rank)) if mpi_comm else []
        parts = _gather_ranks("init", own)
        process_set.ranks = own or next(filter(None, parts), [])
    _add(process_set)


def close_sets(why: str) -> None:
    for process_set in list(added.values()):
        _forget(process_set, why)
    global_process_set.process_set_id, global_process_set.ranks = 0, []


def _gather_ranks(name: str, ranks: list[int]) -> list[list[int]]:
    """Each rank's list."""
    parcel = Parcel([torch.tensor(ranks, dtype=torch.int64, device="cpu")])
    gathering = world().comm.allgather(f"ringfuse.{name}", parcel.lend())
    [(values, counts)] = parcel.adopt(gathering.wait())
    flat = iter(values.tolist())
    return [list(itertools.islice(flat, count)) for count in counts]


def _check_agreement(call: str, ranks: list[int]) -> None:
    lists = _gather_ranks(call, ranks)
    for rank, theirs in enumerate(lists):
        if theirs != lists[0]:
            raise failure(f"{call}: rank 0 gave the ranks {lists[0]} but rank {rank} gave {theirs}")


def _add(process_set: ProcessSet) -> None:
    everyone, ranks = world(), process_set.ranks
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= everyone.size:
        raise ValueError(f"{ranks} is not a set of ranks from 0 to {everyone.size - 1}")
    if any(other.ranks == ranks for other in added.values()):
        raise ValueError(f"there is already a process set of the ranks {ranks}")
    if everyone.rank in ranks:
        process_set._group = Group(everyone.comm.process_set(ranks).wait(), ranks)
    process_set.process_set_id = next(number for number in itertools.count() if number not in added)
    added[process_set.process_set_id] = process_set


def _forget(process_set: ProcessSet, why: str) -> None:
    assert process_set.process_set_id is not None
    del added[process_set.process_set_id]
    process_set.process_set_id, process_set._group, process_set._why_gone = None, None, why
