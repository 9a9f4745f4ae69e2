"""Makes the extension's group for a process group of PyTorch's."""

from __future__ import annotations

import math
from typing import Any

from ..._errors import HorovodInternalError
from ..._native import Group, Job, PreparedJob, Settings, forget_unconfirmed, open_groups, open_jobs
from ..._startup import error_in_flight, is_set, start_job
from .._rendezvous import TorchStore
from .errors import translated


def make_group(options: Any, default_group: Group | None) -> Group:
    """Only a group's members make it. It is a job of its own if the default group is not ours."""
    members, seconds = list(options.global_ranks_in_group), options.timeout.total_seconds()
    try:
        if default_group is not None and members:
            return default_group.subgroup(members, seconds)
        if not members:
            # Old releases of PyTorch do not tell a group that it has been destroyed.
            for group in open_groups():
                group.shutdown(error_in_flight())
        return _start_job(options, seconds, has_all_ranks=not members)
    except HorovodInternalError as error:
        raise translated(error) from None


def _start_job(options: Any, seconds: float, has_all_ranks: bool) -> Group:
    job, settings, has_stall_timeout = Job(), Settings(), is_set("RINGFUSE_STALL_TIMEOUT")
    if not has_stall_timeout:
        # Each group has its own timeout, in place of the job's.
        settings.stall_timeout = math.inf
    place = TorchStore(options.store), options.group_rank, options.group_size
    prepared = PreparedJob.through_store(*place, has_all_ranks=has_all_ranks, seconds=seconds)
    comm = start_job(job, f"group-{options.group_id}", settings, prepared)
    if len(open_jobs()) == 1:
        # What has failed on a GPU belongs to an earlier job.
        forget_unconfirmed()
    return Group.of_job(job, comm, seconds, has_stall_timeout)
