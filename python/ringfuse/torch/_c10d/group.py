"""A group of torch.distributed: how it is made, how it numbers its ranks, and how it ends."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from ..._errors import HorovodInternalError
from ..._native import (
    Communicator,
    Job,
    PreparedJob,
    Settings,
    confirm,
    forget_unconfirmed,
    open_jobs,
)
from ..._startup import (
    GRACE_SECONDS,
    before_exit,
    error_in_flight,
    exit_checks,
    leave_job,
    start_job,
)
from .._job.variables import is_set
from .._rendezvous import TorchStore
from .errors import Told, translated

T = TypeVar("T")

# The groups that have not been shut down, oldest first.
_groups: list[Group] = []


def make_group(options: Any, default_group: Group | None) -> Group:
    """Only a group's members make it. It is a job of its own if the default group is not ours."""
    members = list(options.global_ranks_in_group)
    if default_group is not None and members:
        return default_group.subgroup(members, options.timeout)
    # Old releases of PyTorch do not tell a group that it has been destroyed.
    while _groups and not members:
        _groups[-1].shutdown()
    job = Job()
    settings = Settings()
    if not _has_stall_timeout():
        # Each group has its own timeout, in place of the job's.
        settings.stall_timeout = math.inf
    try:
        prepared = PreparedJob.through_store(
            TorchStore(options.store),
            options.group_rank,
            options.group_size,
            has_all_ranks=not members,
            seconds=options.timeout.total_seconds(),
        )
        comm = start_job(job, f"group-{options.group_id}", settings, prepared)
        if len(open_jobs()) == 1:
            # What has failed on a GPU belongs to an earlier job.
            forget_unconfirmed()
        return Group(comm, list(range(comm.size)), options.timeout, Told(), job)
    except HorovodInternalError as error:
        raise translated(error) from None


def _has_stall_timeout() -> bool:
    return is_set("RINGFUSE_STALL_TIMEOUT")


class Order:
    """The calls of a group that match by their order: those on the host, or those on GPUs.

    A process set numbers its ranks in rising order, whereas a group may have them in any. `members`
    has the job's number of each rank of the group.
    """

    def __init__(self, comm: Communicator, members: list[int]) -> None:
        self.comm, self.size = comm.keeping_order(), comm.size
        # The rank in the group of each rank of the process set, and the reverse.
        self.ranks = sorted(range(self.size), key=members.__getitem__)
        self._positions = sorted(range(self.size), key=self.ranks.__getitem__)
        self.rank, self.is_shuffled = self.ranks[comm.rank], members != sorted(members)

    def position(self, rank: int) -> int:
        """The process set's number for a rank of the group. The engine refuses one out of range."""
        return self._positions[rank] if 0 <= rank < self.size else rank

    def in_set_order(self, for_each_rank: Sequence[T]) -> list[T]:
        return [for_each_rank[rank] for rank in self.ranks]


class Group:
    """Two process sets of the ranks `members` of a job, one for the host and one for GPUs.

    The group that has started the `job` uses the job's own communicator for the host, because small
    calls are faster there.
    """

    def __init__(
        self,
        job_comm: Communicator,
        members: list[int],
        timeout: timedelta,
        told: Told,
        job: Job | None = None,
    ) -> None:
        self._job_comm, self._members, self._job = job_comm, members, job
        new_set = functools.partial(job_comm.process_set, members, timeout.total_seconds())
        self.host = Order(new_set() if job is None else job_comm, members)
        self.gpus = Order(new_set(), members)
        self._comms = self.host.comm, self.gpus.comm
        self.rank, self.size = self.host.rank, self.host.size
        self.told = told
        self.set_timeout(timeout)
        # How many collectives this rank has started.
        self.sequence_number = 0
        self.is_open = True
        _groups.append(self)

    def subgroup(self, ranks: list[int], timeout: timedelta) -> Group:
        """A group of some ranks of this one, in the given order."""
        members = [self._members[rank] for rank in ranks]
        try:
            return Group(self._job_comm, members, timeout, self.told)
        except HorovodInternalError as error:
            raise translated(error) from None

    def set_timeout(self, timeout: timedelta) -> None:
        for comm in self._comms:
            comm.set_timeout(timeout.total_seconds(), limits_collectives=not _has_stall_timeout())

    def shutdown(self) -> None:
        """Finishes this rank's collectives and leaves. After an error, it waits for nobody.

        Otherwise, on rank 0 of a job, it waits until the other ranks have left too.
        """
        error = error_in_flight()
        try:
            if self.is_open and error is None and self.told.timeout is None:
                self._finish_calls()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._leave(error)

    def _finish_calls(self) -> None:
        try:
            for comm in self._comms:
                comm.finish_calls(self.told.has_group_error)
            if not self.told.has_group_error:
                confirm()
        except HorovodInternalError as error:
            raise translated(error) from None

    def abort(self) -> None:
        """Ends the group at once: its calls fail on all ranks, as does a job that it started."""
        if self.is_open and self._job is not None:
            self._job.abort("it has aborted its process group")
        for comm in self._comms:
            comm.abort_calls()
        self._leave(RuntimeError("the process group has been aborted"))

    def _leave(self, error: BaseException | None) -> None:
        if not self.is_open:
            return
        self._forget()
        cause = error or self.told.timeout
        self.gpus.comm.leave(cause)
        if self._job is None:
            self.host.comm.leave(cause)
        elif cause is error:
            leave_job(self._job, error)
        else:
            # The program has handled the timeout, but the rank that it waited for may hang.
            self.host.comm.leave(cause)
            self._job.close(GRACE_SECONDS)

    def _limit_deferrals(self) -> None:
        """Python is exiting, perhaps after an error, so deferred calls get only a little longer."""
        for comm in self._comms:
            comm.limit_deferrals(GRACE_SECONDS)

    def _check_at_exit(self) -> None:
        if self.told.timeout is not None:
            self._leave(None)
            return
        for comm in self._comms:
            comm.check_at_exit(self.told.has_group_error)

    def _forget(self) -> None:
        self.is_open = False
        _groups.remove(self)


def _for_each_group(method: Callable[[Group], None]) -> Callable[[], None]:
    def run() -> None:
        for group in _groups[::-1]:
            method(group)

    return run


before_exit.append(_for_each_group(Group._limit_deferrals))
exit_checks.append(_for_each_group(Group._check_at_exit))
# A forked child has no part in its parent's groups.
os.register_at_fork(after_in_child=_for_each_group(Group._forget))
