"""Process sets, which are subsets of the ranks, and their communicators."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from .._native import Communicator
from .workers import is_worker, parents_place


class ProcessSet:
    """Ranks, or an mpi4py communicator. Pass it to `init` or `add_process_set` on all ranks."""

    def __init__(self, ranks_or_comm: Sequence[int] | Any) -> None:
        # It exists only on the ranks of the set, and only until the job or its generation ends.
        self._comm: Communicator | None = None
        self._why_unusable = "pass it to init() or add_process_set() first"
        # This rises at each join, and when the communicator ends.
        self._epoch = 0
        self.process_set_id: int | None = None
        self.mpi_comm: Any = ranks_or_comm if hasattr(ranks_or_comm, "Get_group") else None
        try:
            ranks = [] if self.mpi_comm is not None else ranks_or_comm
            self.ranks: list[int] = sorted(map(operator.index, ranks))
        except TypeError:
            raise ValueError("a process set takes a list of ranks or an MPI communicator") from None

    def size(self) -> int | None:
        """The number of ranks in the set, or None unless the set has been added."""
        return None if self.process_set_id is None else len(self.ranks) or world().size

    def rank(self) -> int | None:
        """This process's rank within the set, or None unless the set has been added."""
        return None if self.process_set_id is None else communicator(self).rank

    def included(self) -> bool:
        """Whether this process is in the set."""
        return world().rank in self.ranks

    def __repr__(self) -> str:
        fields = f"process_set_id={self.process_set_id}, ranks={self.ranks}"
        return f"ProcessSet({fields}, mpi_comm={self.mpi_comm})"


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
# The sets that are in use, by their `process_set_id`.
added: dict[int, ProcessSet] = {}


def world() -> Communicator:
    """The communicator of all ranks."""
    comm = global_process_set._comm or (is_worker() and parents_place())
    if not comm:
        raise ValueError("ringfuse has not been initialized: call hvd.init() first")
    return comm


def communicator(process_set: ProcessSet) -> Communicator:
    """The set's communicator. If this rank has none, the error says why."""
    if process_set._comm is not None:
        return process_set._comm
    rank = world().rank
    if process_set.process_set_id is None:
        raise ValueError(f"{process_set} is not in use: {process_set._why_unusable}")
    raise ValueError(f"rank {rank} is not part of {process_set}")


def is_member(process_set: ProcessSet) -> bool:
    """Whether this rank is in the set. It is an error if the set is not in use."""
    if process_set.process_set_id is None:
        communicator(process_set)
    return process_set.included()
