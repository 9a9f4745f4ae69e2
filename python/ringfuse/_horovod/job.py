"""Starting and leaving the job."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._log import forward_warnings, warn
from .._native import Communicator, Job, PreparedJob, describe_error, launcher_size
from .._startup import error_in_flight, is_set, prepare_through_mpi, start_job
from . import workers
from .handles import drop_all_handles
from .place import is_initialized, size
from .process_sets import ProcessSet, global_process_set
from .set_changes import add_global_set, add_initial_set, add_sets_of_parent, remove_all_sets
from .variables import read_settings

JOB = Job()
# The sets that `init` was given. Each generation of an elastic job adds them again, except for a
# set with a rank that the generation lacks.
_initial_sets: list[ProcessSet] = []


def start(
    comm: Any,
    process_sets: Sequence[ProcessSet] | str | None,
    prepare: Callable[[], PreparedJob | None],
) -> None:
    """Horovod's `init`. Unless `comm` is one of mpi4py, the front may `prepare` the job."""
    if isinstance(global_process_set._comm, workers.ParentsPlace) and not workers.is_worker():
        shutdown()
    if is_initialized():
        return
    is_dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    sets: list[Any] = [] if is_dynamic else list(process_sets or [])
    if not all(isinstance(process_set, ProcessSet) for process_set in sets):
        raise ValueError('process_sets must be a list of ProcessSet, or "dynamic"')
    sets = [each for each in sets if each is not global_process_set]
    if workers.is_worker() and (place := workers.parents_place()):
        add_sets_of_parent(place, sets)
        return
    mpi_comm = comm if hasattr(comm, "Get_rank") else None
    ranks = _read_ranks(comm) if mpi_comm is None else []
    is_elastic = is_set("RINGFUSE_MIN_RANKS")
    if is_elastic and (ranks or mpi_comm is not None):
        raise ValueError("an elastic job takes no comm")

    for each in [mpi_comm, *(process_set.mpi_comm for process_set in sets)]:
        _check_started_by_mpi(each)

    forward_warnings()
    settings = read_settings()
    if mpi_comm is not None:
        prepared: PreparedJob | None = prepare_through_mpi(mpi_comm)
    else:
        prepared = None if is_elastic else prepare()
    native = start_job(JOB, "hvd", settings, prepared, is_elastic)
    try:
        _initial_sets[:] = sets
        _open_sets(_restrict(native, ranks) if ranks else native)
    except BaseException as error:
        JOB.abort(describe_error(error))
        shutdown()
        raise


def _check_started_by_mpi(comm: Any) -> None:
    """A process that MPI has not started is a world of its own, in which every rank is rank 0."""
    mpi = sys.modules.get("mpi4py.MPI")
    if comm is None or mpi is None or comm == mpi.COMM_SELF or mpi.COMM_WORLD.Get_size() > 1:
        return
    if (count := launcher_size()) > 1:
        raise ValueError(
            f"the launcher has started {count} ranks, but MPI.COMM_WORLD has only this process. "
            "Start the job with the mpirun of mpi4py's MPI, or pass no MPI communicator to init()"
        )


def _read_ranks(comm: Any) -> list[int]:
    try:
        ranks = [] if comm is None else list(map(operator.index, comm))
    except TypeError:
        raise ValueError("comm must be a list of ranks or an mpi4py communicator") from None
    if ranks != sorted(set(ranks)):
        raise ValueError(f"the ranks of comm must be in rising order, and {ranks} are not")
    return ranks


def _restrict(native: Communicator, ranks: list[int]) -> Communicator:
    if native.rank not in ranks:
        warn(f"rank {native.rank} is not in comm={ranks}, and is a job of its own")
        ranks = [native.rank]
    return native.process_set(ranks)


def _open_sets(native: Communicator) -> None:
    drop_all_handles()
    add_global_set(native)
    workers.publish(native)
    for process_set in _initial_sets:
        if not JOB.generation() or process_set.ranks[-1] < size():
            add_initial_set(process_set)


def enter_generation(native: Communicator) -> None:
    """Switches to the communicator of an elastic job's next generation."""
    remove_all_sets("it belongs to an earlier generation of the job. Add it again in each")
    _open_sets(native)


def shutdown() -> None:
    """Leaves the job, as exiting does. On rank 0, which coordinates, it waits for all to leave.

    In a `finally` or `except` block that runs for an exception, it waits for nobody.
    """
    remove_all_sets("it belongs to a job that has been shut down")
    workers.publish(None)
    JOB.leave(error_in_flight())
