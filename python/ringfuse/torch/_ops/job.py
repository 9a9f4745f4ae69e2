"""Starting and leaving the job."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..._horovod import workers
from ..._horovod.place import is_initialized, size
from ..._horovod.process_sets import (
    ProcessSet,
    add_global_set,
    add_sets_of_parent,
    global_process_set,
    remove_all_sets,
    world,
)
from ..._horovod.variables import read_settings
from ..._log import forward_warnings, warn
from ..._native import Communicator, Job, describe_error
from ..._startup import error_in_flight, is_set, start_job
from .._rendezvous import prepare_job
from . import operators
from .handles import drop_all_handles
from .set_changes import add_initial_set

JOB = Job()
# The sets that `init` was given. Each generation of an elastic job adds them again, except for a
# set with a rank that the generation lacks.
_initial_sets: list[ProcessSet] = []


def init(
    comm: Sequence[int] | Any = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """Makes this process a rank of the job that its launcher has started, or rank 0 of 1.

    If `torch.distributed` has been initialised, the job has its ranks. In a DataLoader's worker,
    this only learns the place of the rank that has started the worker.

    `comm` limits the job to an mpi4py communicator or to a list of the launcher's ranks. The job is
    elastic if `RINGFUSE_MIN_RANKS` is set. Calling this again changes nothing until `shutdown`.
    """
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

    forward_warnings()
    operators.register()
    settings = read_settings()
    prepared = None if is_elastic else prepare_job(mpi_comm)
    native = start_job(JOB, "hvd", settings, prepared, is_elastic)
    try:
        _initial_sets[:] = sets
        _open_sets(_restrict(native, ranks) if ranks else native)
    except BaseException as error:
        JOB.abort(describe_error(error))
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


def shared_tensor(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Zeros on the CPU, which the ranks of one host can read from each other without a copy."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    memory = torch.from_dlpack(world().shared_buffer(like.numel() * like.element_size()))
    return like.new_empty(0, device="cpu").set_(memory.untyped_storage(), 0, like.shape)
