"""The handle that PyTorch gets for a call, and its futures."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._errors import HorovodInternalError
from ..._native import Event, confirm
from .._runtime import background
from .._runtime.compiler import outside_graphs
from .._runtime.futures import complete, new_promise
from .callbacks import Turn
from .calls import Call, seconds_until, with_earlier
from .errors import GroupTimeoutError, Told, translated

# Before 2.7, C++ does not keep alive a Python object that it has been given as a handle.
_IS_KEPT_BY_CALLER = torch.__version__ >= "2.7"
_unclaimed: set[Work] = set()

# The values of PyTorch's `WorkResult`.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)
_succeeded: Any = torch.futures.Future()
_succeeded.set_result(_SUCCESS)


class Work(dist.Work):
    """Stands for `calls`, which is empty if the call has already ended.

    A wait for a collective is also a wait for the earlier ones of its order, and raises the error
    of one that nobody has waited for. `turns` is None unless the calls are collectives.
    """

    _future: Any = None
    _outcome: Any = None
    # After a receive, this gives the sender's rank in the group.
    source: Callable[[], int] | None = None

    def __init__(
        self, calls: Sequence[Call], tensors: list[Tensor], told: Told, turns: list[Turn] | None
    ) -> None:
        super().__init__()
        self.calls, self._tensors, self._told, self._turns = calls, tensors, told, turns
        if not _IS_KEPT_BY_CALLER:
            _unclaimed.add(self)

    @outside_graphs
    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a GPU this makes the current stream wait, and blocks only until the launch.

        If a `timeout` of its own runs out, the call goes on and the wait can be repeated.
        """
        _unclaimed.discard(self)
        self._finish(timeout.total_seconds() if timeout and timeout > timedelta() else None)
        if self._future is not None:
            self._future.wait()
        return True

    def claim_calls(self) -> Sequence[Call]:
        """Gives the calls to another handle, which PyTorch gets in place of this one."""
        _unclaimed.discard(self)
        return self.calls

    def _earlier(self) -> list[Call]:
        return [each for call in self.calls for each in with_earlier(call.previous)]

    def _finish(self, seconds: float | None) -> None:
        deadline, earlier = None if seconds is None else time.monotonic() + seconds, self._earlier()
        for call in (*earlier, *self.calls):
            # On a GPU, nothing else would limit the time from the launch to the end.
            if seconds is None or call.stream is not None:
                call.begin_timeout()
            if not call.ends_within(seconds_until(deadline)):
                error = dist.DistBackendError(f"the {call.title} has timed out after {seconds:g} s")
                if self._turns is not None:
                    self._told.timeout = error
                raise error
            call.order_current_stream()
        for call in self.calls:
            self._told.note(call.error)
            call.raise_error()
        for call in earlier:
            call.raise_unreported_error()

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    @outside_graphs
    def is_completed(self) -> bool:
        if not all(call.poll() for call in (*self.calls, *self._earlier())):
            return False
        _unclaimed.discard(self)
        for call in self.calls:
            call.order_current_stream()
        return True

    def exception(self) -> BaseException | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        if self.source is None:
            raise RuntimeError("only the handle of a receive has a source rank")
        self.wait()
        return self.source()

    _source_rank = source_rank

    @outside_graphs
    def get_future(self) -> Any:
        """A future of the call's tensors."""
        _unclaimed.discard(self)
        if self._future is None:
            promise, self._future = new_promise(self._tensors)
            for call in self.calls:
                call.mark_reported()
            if self.is_completed():
                complete(promise, self._finished_tensors)
            else:
                self._complete_later(promise)
        return self._future

    def _complete_later(self, promise: Any) -> None:
        stream = next((call.stream for call in self.calls), None)
        task = functools.partial(complete, promise, self._finished_tensors, stream)
        # A receive may wait for any time, so the callbacks of other futures do not wait for it.
        if self._turns is not None:
            task = functools.partial(Turn(self._turns).take, task)
        for call in self.calls:
            call.hurry()
        _after_all([call.ended for call in self.calls], lambda: background.run(task))

    def _finished_tensors(self) -> list[Tensor]:
        self._finish(None)
        return self._tensors

    @outside_graphs
    def get_future_result(self) -> Any:
        """A future of a `WorkResult`. PyTorch's flight recorder asks for it in every call."""
        if not self.calls:
            return _succeeded
        if self._outcome is None:
            self._outcome = torch.futures.Future()
            listener = functools.partial(_set_outcome, self._outcome, self.calls)
            _after_all([call.published for call in self.calls], listener)
        return self._outcome


class BarrierWork(Work):
    """When a barrier ends, so have this rank's earlier collectives on GPUs."""

    on_gpus: Sequence[Call] = ()

    def _earlier(self) -> list[Call]:
        return [*super()._earlier(), *self.on_gpus]

    def _finish(self, seconds: float | None) -> None:
        super()._finish(seconds)
        confirm_gpu_calls()


def confirm_gpu_calls() -> None:
    """Waits for the end of the calls that have been launched, and raises the error of one."""
    try:
        confirm()
    except HorovodInternalError as error:
        raise translated(error) from None


def _set_outcome(future: Any, calls: Sequence[Call]) -> None:
    for call in calls:
        if call.error is not None:
            future.set_result(
                _TIMEOUT if isinstance(call.error, GroupTimeoutError) else _COMM_ERROR
            )
            return
    future.set_result(_SUCCESS)


def _after_all(events: list[Event], listener: Callable[[], object]) -> None:
    while events and events[-1].is_set:
        events.pop()
    if len(events) == 1:
        events[0].then(listener)
    elif events:
        events.pop().then(lambda: _after_all(events, listener))
    else:
        listener()
