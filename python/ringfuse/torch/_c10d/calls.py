"""An asynchronous call of a group, from the program's call to its end.

A call whose memory overlaps that of an earlier one is submitted only when the earlier one has ended,
and later calls that match by order queue behind it. The program does not wait for that.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from .._runtime import background, memory
from .._runtime.event import Event
from .._runtime.operations import Operation
from .._runtime.tensors import Tensors
from .errors import translated


class Call:
    """`previous` is the collective before this one in its order, and is None for a transfer."""

    def __init__(
        self, title: str, submit: Callable[[], Operation], previous: Call | None, stream: Any
    ) -> None:
        self.title, self._submit, self.previous, self.stream = title, submit, previous, stream
        self.submitted, self.ended = Event(), Event()
        # This is set just after `ended`. Its listeners may run the program's code.
        self.published = Event()
        self.operation: Operation | None = None
        self.error: BaseException | None = None
        # Whether the program has been given the error, or a future that has it.
        self.is_reported = False
        # For a transfer, the timeout that begins when something waits for it.
        self.seconds_once_awaited: float | None = None

    def start(self, read: Tensors, written: Tensors, behind: Call | None) -> None:
        """Submits the call, now if it can. It is not submitted before the call that it is `behind`."""
        conflicts = memory.claim(self, read, written)
        awaited = [call.ended for call in conflicts] + ([behind.submitted] if behind else [])
        if all(event.is_set for event in awaited):
            self._submit_now(conflicts)
            if self.operation is None:
                self.raise_error()
        else:
            for call in conflicts:
                call.hurry()
            self._submit_after(awaited, conflicts)

    def _submit_after(self, awaited: list[Event], conflicts: list[memory.InFlight]) -> None:
        if awaited:
            awaited.pop().then(
                lambda: background.run(lambda: self._submit_after(awaited, conflicts))
            )
            return
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)
        self._submit_now(conflicts)

    def _submit_now(self, conflicts: list[memory.InFlight]) -> None:
        try:
            for call in conflicts:
                call.order_current_stream()
            self.operation = operation = self._submit()
        except BaseException as error:
            self.submitted.set()
            self._end(error)
        else:
            operation.ended.then(lambda: self._end(operation.error))
            operation.finish_in_background(at_launch=False)
            self.submitted.set()
        # That function holds the call's tensors.
        del self._submit

    def _end(self, error: BaseException | None) -> None:
        self.error = error and translated(error)
        self.previous = unsettled(self.previous)
        self.ended.set()
        self.published.set()

    def ends_within(self, seconds: float | None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        return self.ended.is_set or (
            self.submitted.wait(seconds)
            and (self.operation is None or self.operation.ends_within(seconds_until(deadline)))
            and self.ended.wait(seconds_until(deadline))
        )

    def poll(self) -> bool:
        return self.ended.is_set or (
            self.operation is not None and self.operation.poll() and self.ended.is_set
        )

    def hurry(self) -> None:
        self.begin_timeout()
        self._with_operation(Operation.hurry)

    def begin_timeout(self) -> None:
        seconds, self.seconds_once_awaited = self.seconds_once_awaited, None
        if seconds is not None:
            self.set_timeout(seconds)

    def set_timeout(self, seconds: float) -> None:
        self._with_operation(lambda operation: operation.handle.set_timeout(seconds))

    def _with_operation(self, action: Callable[[Operation], None]) -> None:
        self.submitted.then(lambda: self.operation and action(self.operation))

    def order_current_stream(self) -> None:
        if self.operation is not None and self.error is None:
            self.operation.order_current_stream()

    def raise_error(self) -> None:
        if self.error is not None:
            self.is_reported = True
            raise self.error

    def raise_unreported_error(self) -> None:
        if self.error is not None and not self.is_reported:
            self.is_reported = True
            message = f"an earlier {self.title} has failed, and nobody has waited for it"
            kind = type(self.error) if isinstance(self.error, RuntimeError) else RuntimeError
            raise kind(f"{message}: {self.error}") from self.error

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
