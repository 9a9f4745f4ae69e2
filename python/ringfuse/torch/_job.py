"""Starting and leaving the job, and this process's place in it."""

from __future__ import annotations

import atexit
import collections
import functools
import multiprocessing
import multiprocessing.util
import operator
import os
import sys
from collections.abc import Sequence
from typing import Any

from .._log import forward_warnings, logger
from .._native import Communicator, Job
from . import _handles, _meeting
from ._process_sets import (
    ProcessSet,
    add_initial_set,
    close_sets,
    global_process_set,
    open_world,
    world,
)
from ._variables import is_set, read_settings

# Those that `init` was given. Each generation of an elastic job has them, if it has their ranks.
_initial_sets: list[ProcessSet] = []


def init(
    comm: Sequence[int] | Any = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """Makes this process a rank of the job that its launcher has started, or rank 0 of 1.

    `comm` limits the job to an mpi4py communicator or to a list of the launcher's ranks. The job is
    elastic if `RINGFUSE_MIN_RANKS` is set. Calling this again changes nothing until `shutdown`.
    """
    if is_initialized():
        return
    is_dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    sets: list[Any] = [] if is_dynamic else list(process_sets or [])
    if not all(isinstance(process_set, ProcessSet) for process_set in sets):
        raise ValueError('process_sets must be a list of ProcessSet, or "dynamic"')
    mpi_comm = comm if hasattr(comm, "Get_rank") else None
    ranks = _read_ranks(comm) if mpi_comm is None else []
    is_elastic = is_set("RINGFUSE_MIN_RANKS")
    if is_elastic and (ranks or mpi_comm is not None):
        raise ValueError("an elastic job takes no comm")

    forward_warnings()
    _watch_exit()
    settings = {**read_settings(), "is_elastic": is_elastic}
    with _meeting.arrange(mpi_comm, is_elastic) as meeting:
        native = Job.start({**settings, **meeting})
    try:
        _initial_sets[:] = [each for each in sets if each is not global_process_set]
        _open(_narrow(native, ranks) if ranks else native)
    except BaseException as error:
        Job.abort(_describe(error))
        shutdown()
        raise


def _read_ranks(comm: Any) -> list[int]:
    try:
        ranks = [] if comm is None else list(map(operator.index, comm))
    except TypeError:
        raise ValueError("comm must be a list of ranks or an mpi4py communicator") from None
    if ranks != sorted(set(ranks)):
        raise ValueError(f"the ranks of comm must be in rising order, and {ranks} are not")
    return ranks


def _narrow(native: Communicator, ranks: list[int]) -> Communicator:
    if native.rank() not in ranks:
        logger.warning("rank %d is not in comm=%s, and is a job of its own", native.rank(), ranks)
        ranks = [native.rank()]
    return native.process_set(ranks).wait()


def _open(native: Communicator) -> None:
    _handles.forget_all()
    open_world(native)
    for process_set in _initial_sets:
        if not Job.generation() or process_set.ranks[-1] < size():
            add_initial_set(process_set)


def enter_generation(native: Communicator) -> None:
    close_sets("it belongs to an earlier generation of the job. Add it again in each")
    _open(native)


def shutdown() -> None:
    """Leaves the job. Rank 0, which coordinates, returns when all have. Exiting does the same."""
    close_sets("it belongs to a job that has been shut down")
    Job.close()


@functools.cache
def _watch_exit() -> None:
    def abort_after_exception() -> None:
        error = getattr(sys, "last_value", None)
        if error is not None and not hasattr(sys, "ps1"):
            Job.abort(_describe(error))

    def shut_down_unless_failing() -> None:
        if sys.exc_info()[1] is None:
            shutdown()

    atexit.register(abort_after_exception)
    # Such a process may end with `os._exit`, which runs no exit handlers.
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, shut_down_unless_failing, exitpriority=0)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(": ")


def is_initialized() -> bool:
    return global_process_set._group is not None


def rank() -> int:
    return world().rank


def size() -> int:
    return world().size


def local_rank() -> int:
    """This process's number among those on its host."""
    group = world()
    return group.hosts[: group.rank].count(group.hosts[group.rank])


def local_size() -> int:
    group = world()
    return group.hosts.count(group.hosts[group.rank])


def cross_rank() -> int:
    """The number of this host among those that have a process with this `local_rank`."""
    return _crossing_hosts().index(world().hosts[rank()])


def cross_size() -> int:
    """How many hosts have a process with this `local_rank`."""
    return len(_crossing_hosts())


def _crossing_hosts() -> list[int]:
    place = local_rank()
    return [host for host, ranks in collections.Counter(world().hosts).items() if ranks > place]


def is_homogeneous() -> bool:
    """Whether all hosts have as many ranks."""
    return len(set(collections.Counter(world().hosts).values())) == 1


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has rank 0 record the operations of all ranks in a file that opens in Perfetto."""
    if mark_cycles:
        logger.warning("mark_cycles has no effect: ringfuse has no cycles")
    world().comm.start_timeline(os.fspath(file_path))


def stop_timeline() -> None:
    world().comm.stop_timeline()
