"""A group of torch.distributed: how it is made, how it starts calls, and how it ends."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._errors import HorovodInternalError
from ..._native import Communicator, Job, check_at_exit, fail_at_exit, forget_unconfirmed, open_jobs
from .._runtime import memory
from .._runtime.guard import describe_error
from .._runtime.rendezvous import through_store
from .._runtime.startup import (
    GRACE_SECONDS,
    before_exit,
    error_in_flight,
    exit_checks,
    leave_job,
    start_job,
)
from .._runtime.tensors import Tensors
from .._runtime.variables import is_set
from . import operations
from .callbacks import ADVICE, wait_for_turn
from .calls import Call, unsettled, with_earlier
from .errors import GroupError, GroupTimeoutError, Told, translated
from .order import Order
from .work import BarrierWork, Work, confirm_gpu_calls

_NO_TIME = timedelta()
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
    job, seconds = Job(), options.timeout.total_seconds()
    # Each group has its own timeout, in place of the job's.
    settings: dict[str, object] = {} if _has_stall_timeout() else {"stall_timeout": math.inf}
    place = options.store, options.group_rank, options.group_size, not members, seconds
    try:
        with contextlib.contextmanager(through_store)(*place) as found:
            comm = start_job(job, f"group-{options.group_id}", {**settings, **found}, False)
        if len(open_jobs()) == 1:
            # What has failed on a GPU belongs to an earlier job.
            forget_unconfirmed()
        return Group(comm, list(range(comm.size)), options.timeout, Told(), job)
    except HorovodInternalError as error:
        raise translated(error) from None


def _has_stall_timeout() -> bool:
    return is_set("RINGFUSE_STALL_TIMEOUT")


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
        self._job_comm, self._members, self._told, self._job = job_comm, members, told, job
        new_set = functools.partial(job_comm.process_set, members, timeout.total_seconds())
        self._host = Order(new_set() if job is None else job_comm, members)
        self._gpus = Order(new_set(), members)
        self.rank, self.size = self._host.rank, self._host.size
        self.set_timeout(timeout)
        # How many collectives this rank has started.
        self.sequence_number = 0
        # While PyTorch coalesces calls, their handles. The engine fuses calls by itself.
        self._coalesced: list[Work] | None = None
        self._transfers: set[Call] = set()
        # For each kind of transfer, peer and tag, the latest one.
        self._latest_transfers: weakref.WeakValueDictionary[object, Call] = (
            weakref.WeakValueDictionary()
        )
        self._is_open = True
        _groups.append(self)

    def subgroup(self, ranks: list[int], timeout: timedelta) -> Group:
        """A group of some ranks of this one, in the given order."""
        members = [self._members[rank] for rank in ranks]
        try:
            return Group(self._job_comm, members, timeout, self._told)
        except HorovodInternalError as error:
            raise translated(error) from None

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()
        if not _has_stall_timeout():
            self._host.comm.set_timeout(self._seconds)
            self._gpus.comm.set_timeout(self._seconds)

    def collective(
        self,
        title: str,
        options: Any,
        read: Tensors,
        written: list[Tensor],
        operation: Callable[..., Any],
        *arguments: Any,
    ) -> Work:
        """Calls one of `operations`. The tensors that it writes are its result."""
        order, stream = self._order_of(written or read)
        if not wait_for_turn(order.turns, self._seconds):
            self.abort()
            raise GroupTimeoutError(f"the {title} has timed out behind a callback. {ADVICE}")
        self.sequence_number += 1
        order.latest = previous = unsettled(order.latest)
        is_blocking = not getattr(options, "asyncOp", True)
        timeout = getattr(options, "timeout", _NO_TIME)
        is_plain = is_blocking and stream is None and previous is None and timeout <= _NO_TIME
        try:
            if is_plain and not memory.conflicts(read, written):
                order.submit(operation, True, arguments, [])
                self._told.timeout = None
                return Work((), written, self._told, None)
            submit = functools.partial(order.submit, operation, False, arguments)
            call = Call(title, order.comm, submit, previous, stream)
            call.limit_deferral(self._seconds)
            call.start(read, written, previous)
        except GroupError as error:
            self._told.note(error)
            raise
        order.latest = call
        if timeout > _NO_TIME:
            call.set_timeout(timeout.total_seconds())
        work = self._record(Work([call], written, self._told, order.turns))
        if is_blocking and self._coalesced is None:
            work.wait()
        return work

    def barrier(self, options: Any) -> Work:
        on_gpus = with_earlier(self._gpus.latest)
        on_host = self.collective("barrier", options, (), [], operations.barrier)
        work = BarrierWork(on_host.claim_calls(), [], self._told, self._host.turns)
        work.on_gpus = on_gpus
        return work

    def transfer(self, kind: str, tensor: Tensor, peer: int | None, tag: int) -> Work:
        """A "send" or a "receive"."""
        order, stream = self._order_of([tensor])
        envelope = None if peer is None else order.position(peer), tag
        arguments = tensor, kind, envelope
        submit = functools.partial(
            order.submit, operations.transfer, False, arguments, transfer=(kind, envelope)
        )
        other = "any rank" if peer is None else f"rank {peer} of the group"
        title = f"{kind} {'to' if kind == 'send' else 'from'} {other} with tag {tag}"
        call = Call(title, order.comm, submit, None, stream)
        call.seconds_once_awaited = self._seconds
        # A receive from any rank competes with all others of its tag.
        queue = order, kind, tag, peer if kind == "send" else None
        read, written = ([tensor], []) if kind == "send" else ([], [tensor])
        try:
            call.start(read, written, self._latest_transfers.get(queue))
        except GroupError as error:
            self._told.note(error)
            raise
        self._latest_transfers[queue] = call
        self._transfers.add(call)
        call.ended.then(lambda: None if call.error else self._transfers.discard(call))
        work = Work([call], [tensor], self._told, None)
        if kind == "receive":
            work.source = lambda: order.ranks[call.operation.handle.source()]  # type: ignore
        return self._record(work)

    def _order_of(self, tensors: Tensors) -> tuple[Order, Any]:
        """The order of a call on these tensors, and its stream if it is on a GPU."""
        if not self._is_open:
            raise dist.DistBackendError(
                "the process group has been destroyed, or this process is a forked child"
            )
        for tensor in tensors:
            if tensor.is_cuda:
                return self._gpus, torch.cuda.current_stream(tensor.device)
        return self._host, None

    def _record(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work([call for work in works for call in work.calls], [], self._told, None)

    def _unsettled_collectives(self) -> list[Call]:
        return with_earlier(self._host.latest) + with_earlier(self._gpus.latest)

    def shutdown(self) -> None:
        """Finishes this rank's collectives and leaves. After an error, it waits for nobody.

        Otherwise, on rank 0 of a job, it waits until the other ranks have left too.
        """
        error = error_in_flight()
        try:
            if self._is_open and error is None and self._told.timeout is None:
                self._finish_calls()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._leave(error)

    def _finish_calls(self) -> None:
        for call in self._unsettled_collectives():
            call.ends_within(None)
        for call in list(self._transfers):
            call.limit_deferral(self._seconds)
            call.submitted.wait(None)
        for call in self._failed_unnoticed():
            call.raise_unreported_error()
        if not self._told.has_group_error:
            confirm_gpu_calls()

    def _failed_unnoticed(self) -> list[Call]:
        """The calls that have failed in a way of which the program knows nothing.

        A receive that is still open when its peer leaves has done no harm.
        """
        collectives, transfers = self._unsettled_collectives(), list(self._transfers)
        failed = [call for call in collectives + transfers if call.poll() and not call.is_settled]
        expected = collectives * self._told.has_group_error + transfers
        return [it for it in failed if not (isinstance(it.error, GroupError) and it in expected)]

    def abort(self) -> None:
        """Ends the group at once: its calls fail on all ranks, as does a job that it started."""
        if self._is_open and self._job is not None:
            self._job.abort("it has aborted its process group")
        for call in [*self._unsettled_collectives(), *self._transfers]:
            call.set_timeout(0)
            call.mark_reported()
        self._leave(RuntimeError("the process group has been aborted"))

    def _leave(self, error: BaseException | None) -> None:
        if not self._is_open:
            return
        self._is_open = False
        _groups.remove(self)
        cause = error or self._told.timeout
        reason = None if cause is None else describe_error(cause)
        self._gpus.comm.leave(reason)
        if self._job is None:
            self._host.comm.leave(reason)
        elif cause is error:
            leave_job(self._job, error)
        else:
            # The program has handled the timeout, but the rank that it waited for may hang.
            self._host.comm.leave(reason)
            self._job.close(GRACE_SECONDS)

    def _limit_deferrals(self) -> None:
        """Python is exiting, perhaps after an error, so deferred calls get only a little longer."""
        for call in [*self._unsettled_collectives(), *self._transfers]:
            call.limit_deferral(GRACE_SECONDS)

    def _check_at_exit(self) -> None:
        """The exit status is not known yet, so this must not wait for other ranks."""
        if self._told.timeout is not None:
            self._leave(None)
            return
        for call in self._failed_unnoticed():
            fail_at_exit(str(call.error))
        for call in [] if self._told.has_group_error else self._unsettled_collectives():
            if call.operation is not None and not call.is_reported:
                check_at_exit(call.operation.handle)

    def _forget(self) -> None:
        """A forked child has no part in its parent's groups."""
        self._is_open = False
        _groups.remove(self)


def _for_each_group(method: Callable[[Group], None]) -> Callable[[], None]:
    def run() -> None:
        for group in _groups[::-1]:
            method(group)

    return run


before_exit.append(_for_each_group(Group._limit_deferrals))
exit_checks.append(_for_each_group(Group._check_at_exit))
os.register_at_fork(after_in_child=_for_each_group(Group._forget))
