"""This process's place in the job, and what it has done there."""

from __future__ import annotations

import collections
import os

from .._log import warn
from .._stats import Stats
from .process_sets import global_process_set, world


def is_initialized() -> bool:
    return global_process_set._comm is not None


def rank() -> int:
    """This process's number in the job, from 0."""
    return world().rank


def size() -> int:
    """The number of ranks in the job."""
    return world().size


def local_rank() -> int:
    """This process's number among the processes on its host."""
    hosts = world().hosts
    return hosts[: rank()].count(hosts[rank()])


def local_size() -> int:
    """The number of processes on this host."""
    hosts = world().hosts
    return hosts.count(hosts[rank()])


def cross_rank() -> int:
    """The number of this host among those that have a process with this `local_rank`."""
    return _hosts_with_local_rank().index(world().hosts[rank()])


def cross_size() -> int:
    """How many hosts have a process with this `local_rank`."""
    return len(_hosts_with_local_rank())


def _hosts_with_local_rank() -> list[int]:
    own = local_rank()
    return [host for host, ranks in collections.Counter(world().hosts).items() if ranks > own]


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of ranks."""
    return len(set(collections.Counter(world().hosts).values())) == 1


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has rank 0 record the operations of all ranks in a file that opens in Perfetto."""
    if mark_cycles:
        warn("mark_cycles has no effect: ringfuse has no cycles")
    world().start_timeline(os.fspath(file_path))


def stop_timeline() -> None:
    world().stop_timeline()


def stats() -> Stats:
    """This rank's counters. The other ranks take no part in this call."""
    return world().stats()
