"""The calls about the job that need PyTorch: its rendezvous, its tracing or its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._horovod import job
from ..._horovod.place import is_initialized
from ..._horovod.process_sets import ProcessSet, world
from ..._horovod.set_changes import add_together, remove_together
from .._rendezvous import has_process_group, prepare_job
from . import operators
from .rounds import collective


class _Start:
    has_chosen_ranks = False


def init(
    comm: Sequence[int] | Any = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """Makes this process a rank of the job that its launcher has started, or rank 0 of 1.

    If `torch.distributed` has been initialised, the job has its ranks. In a DataLoader's worker,
    this only learns the place of the rank that has started the worker.

    `comm` limits the job to an mpi4py communicator or to a list of the launcher's ranks. The job is
    elastic if `RINGFUSE_MIN_RANKS` is set. Calling this again changes nothing until `shutdown`.
    """
    operators.register()
    if not is_initialized():
        _Start.has_chosen_ranks = comm is not None
    job.start(comm, process_sets, prepare_job)


def check_has_all_ranks() -> None:
    """Without a launcher, an `init` before `init_process_group` makes each process a job."""
    if world().size == 1 and not _Start.has_chosen_ranks and has_process_group():
        raise RuntimeError(
            "torch.distributed has several ranks, but this process is ringfuse's rank 0 of 1 and "
            "would train alone. Call hvd.init() after init_process_group()"
        )


@collective("ringfuse", "add_process_set")
def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Makes a set usable. All ranks call this, whether or not they are in the set."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("a set from an MPI communicator can only be passed to init()")
    add_together(process_set)
    return process_set


@collective("ringfuse", "remove_process_set")
def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks call this. It returns False for the global set, and for a set that is not added."""
    world()
    if not process_set.process_set_id:
        return False
    remove_together(process_set)
    return True


def shared_tensor(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Zeros on the CPU, which the ranks of one host can read from each other without a copy."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    memory = torch.from_dlpack(world().shared_buffer(like.numel() * like.element_size()))
    return like.new_empty(0, device="cpu").set_(memory.untyped_storage(), 0, like.shape)
