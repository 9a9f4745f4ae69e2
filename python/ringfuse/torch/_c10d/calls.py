"""An asynchronous call of a group, from the program's call to its end.

A call whose memory overlaps that of an earlier one is *deferred*: it is submitted only when the
earlier one has ended, and later calls that match by order queue behind it. The program does not
wait for that.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from ..._native import Communicator, Event
from .._runtime import background, memory
from .._runtime.operations import Operation
from .._runtime.tensors import Tensors
from .errors import GroupTimeoutError, translated

# How often a deferred call looks whether its deadline has changed, in seconds.
_DEADLINE_INTERVAL = 0.1


class Call:
    """`submit` gets the calls that this one goes after, which have ended.

    `previous` is the collective before this one in its order, and is None for a transfer.
    """

    claimed: object = None

    def __init__(
        self,
        title: str,
        comm: Communicator,
        submit: Callable[[list[memory.InFlight]], Operation],
        previous: Call | None,
        stream: Any,
    ) -> None:
        self.title, self._comm = title, comm
        self._submit: Callable[[list[memory.InFlight]], Operation] | None = submit
        self.previous, self.stream = previous, stream
        self.submitted, self.ended = Event(), Event()
        # This is set just after `ended`. Its listeners may run the program's code.
        self.published = Event()
        self.operation: Operation | None = None
        self.error: BaseException | None = None
        # Whether the program has been given the error, or a future that has it.
        self.is_reported = False
        # For a transfer, the timeout that begins when something waits for it.
        self.seconds_once_awaited: float | None = None
        # Until when the call may stay deferred. The engine keeps the time of a submitted call.
        self.deadline = math.inf

    def start(self, read: Tensors, written: Tensors, behind: Call | None) -> None:
        """Submits the call, now if it can, but not before the call that it is `behind`."""
        conflicts = memory.claim(self, read, written)
        is_next = behind is None or behind.submitted.is_set
        if is_next and (not conflicts or all(call.ends_within(0) for call in conflicts)):
            self._submit_now(conflicts)
            if self.operation is None:
                self.raise_error()
            return
        task = functools.partial(background.run, functools.partial(self._submit_after, conflicts))
        task() if behind is None else behind.submitted.then(task)

    def _submit_after(self, conflicts: list[memory.InFlight]) -> None:
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)
        for call in conflicts:
            if isinstance(call, Call):
                call.begin_timeout()
            while not call.ends_within(_DEADLINE_INTERVAL):
                if time.monotonic() >= self.deadline:
                    self._give_up()
                    return
        self._submit_now(conflicts)

    def _give_up(self) -> None:
        """This rank can no longer keep its place in the order, so it leaves."""
        error = f"the {self.title} has timed out behind an earlier call on the same memory"
        self._comm.leave(error)
        self._end(GroupTimeoutError(error))

    def _submit_now(self, conflicts: list[memory.InFlight]) -> None:
        if (previous := self.previous) and isinstance(previous.error, GroupTimeoutError):
            # The group has ended, and this is why.
            self._end(GroupTimeoutError(str(previous.error)))
            return
        assert self._submit is not None
        try:
            self.operation = self._submit(conflicts)
        except BaseException as error:
            self._end(error)
        else:
            self._submit = None
            self.operation.ended.then(self._end_with_operation)
            self.operation.finish_in_background(at_launch=False, is_urgent=False)
            self.submitted.set()

    def _end_with_operation(self) -> None:
        assert self.operation is not None
        self.operation.result = None
        self._end(self.operation.error)

    def _end(self, error: BaseException | None) -> None:
        """After an interrupt, a second run of this completes the first."""
        # That function holds the call's tensors.
        self._submit = None
        if error is None or self.is_reported:
            memory.release(self)
        self.error = self.error or (error and translated(error))
        self.previous = unsettled(self.previous)
        self.ended.set()
        self.submitted.set()
        self.published.set()

    def ends_within(self, seconds: float | None) -> bool:
        if self.published.is_set:
            return True
        deadline = None if seconds is None else time.monotonic() + seconds
        if not self.submitted.wait(seconds):
            return False
        if self.operation is not None:
            if not self.operation.ends_within(seconds_until(deadline)):
                return False
            if not self.published.is_set:
                self._end_with_operation()
        return True

    def poll(self) -> bool:
        is_done = self.ended.is_set or (self.operation is not None and self.operation.poll())
        return is_done and self.ends_within(0)

    def hurry(self) -> None:
        """Says that a future depends on the call, although no thread may be waiting for it."""
        self.begin_timeout()
        self._with_operation(lambda operation: operation.finish_in_background(at_launch=True))

    def end_promptly(self) -> None:
        """Without this or `hurry`, the end of a call that nobody waits for is noticed late."""
        self._with_operation(lambda operation: operation.finish_in_background(at_launch=False))

    def begin_timeout(self) -> None:
        seconds, self.seconds_once_awaited = self.seconds_once_awaited, None
        if seconds is not None:
            self.set_timeout(seconds)

    def set_timeout(self, seconds: float) -> None:
        if not self.submitted.is_set:
            for call in with_earlier(self):
                call.limit_deferral(seconds)
        self._with_operation(lambda operation: operation.handle.set_timeout(seconds))

    def limit_deferral(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def _with_operation(self, action: Callable[[Operation], None]) -> None:
        self.submitted.then(lambda: action(self.operation) if self.operation else None)

    def order_current_stream(self) -> None:
        if self.operation is not None and self.error is None:
            self.operation.order_current_stream()

    def mark_reported(self) -> None:
        self.is_reported = True
        if self.ended.is_set:
            memory.release(self)

    def raise_error(self) -> None:
        if self.error is not None:
            self.mark_reported()
            raise self.error

    def raise_unreported_error(self) -> None:
        if self.error is not None and not self.is_reported:
            self.mark_reported()
            message = f"an earlier {self.title} has failed, and nobody has waited for it"
            raise torch.distributed.DistBackendError(f"{message}: {self.error}") from self.error

    @property
    def is_settled(self) -> bool:
        """Whether no later wait has to do anything about this call."""
        return self.ended.is_set and (self.error is None or self.is_reported)


def unsettled(call: Call | None) -> Call | None:
    """The latest of this call and those before it that is not settled."""
    while call is not None and call.is_settled:
        call = call.previous
    return call


def with_earlier(call: Call | None) -> list[Call]:
    """The calls of an order that are not settled, up to this one, with the oldest first."""
    calls = []
    while (call := unsettled(call)) is not None:
        calls.append(call)
        call = call.previous
    return calls[::-1]


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0.0, deadline - time.monotonic())
