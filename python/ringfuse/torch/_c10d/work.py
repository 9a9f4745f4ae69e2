"""The handle that PyTorch gets for a call, and its futures."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._errors import HorovodInternalError
from ..._native import ErrorKind, Group, Handle
from .._futures import complete, complete_aside, new_promise
from .._guard import outside_graphs
from .errors import translated

# Before 2.7, C++ does not keep alive a Python object that it has been given as a handle.
_IS_KEPT_BY_CALLER = torch.__version__ >= "2.7"
_unclaimed: set[Work] = set()

# The values of PyTorch's `WorkResult`.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)
_succeeded: Any = torch.futures.Future()
_succeeded.set_result(_SUCCESS)


class Work(dist.Work):
    """A wait for a collective is also a wait for the earlier ones of its order."""

    _future: Any = None
    _outcome: Any = None

    def __init__(self, handles: list[Handle], tensors: list[Tensor], group: Group) -> None:
        super().__init__()
        self._handles, self._tensors, self._group = handles, tensors, group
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

    def _finish(self, seconds: float | None = None) -> list[Tensor]:
        try:
            if self._handles:
                self._group.wait(self._handles, seconds)
        except HorovodInternalError as error:
            raise translated(error) from None
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    @outside_graphs
    def is_completed(self) -> bool:
        if not all(handle.poll() for handle in self._handles):
            return False
        _unclaimed.discard(self)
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
        self.wait()
        if len(self._handles) != 1 or (source := self._handles[0].source) is None:
            raise RuntimeError("only the handle of a receive has a source rank")
        ranks = self._group.host.shuffled_ranks
        return source if ranks is None else ranks[source]

    _source_rank = source_rank

    @outside_graphs
    def get_future(self) -> Any:
        """A future of the call's tensors."""
        _unclaimed.discard(self)
        if self._future is None:
            promise, self._future = new_promise(self._tensors)
            if self._tensors and self._handles and self._handles[-1].launch_ahead():
                complete_aside(promise, self._finish, self._tensors[0])
            elif self.is_completed():
                complete(promise, self._finish)
            else:
                after_all = _after_calls(
                    len(self._handles), lambda: complete(promise, self._finish)
                )
                for handle in self._handles:
                    handle.then(after_all)
        return self._future

    @outside_graphs
    def get_future_result(self, is_urgent: bool = False) -> Any:
        """A future of a `WorkResult`. PyTorch's flight recorder asks for it in every call."""
        if self._outcome is None:
            running = [handle for handle in self._handles if not handle.has_ended]
            if not running and _outcome_of(self._handles) == _SUCCESS:
                return _succeeded
            outcome, handles = torch.futures.Future(), self._handles
            after_all = _after_calls(len(handles), lambda: outcome.set_result(_outcome_of(handles)))
            for handle in handles:
                handle.on_end(after_all, is_urgent)
            self._outcome = outcome
        return self._outcome


class Ended(dist.Work):
    """The one handle of all blocking calls, which saves a fifth of a small call.

    It has no tensors. PyTorch's NCCL backend returns None here, so no caller asks for them. None
    would not do, because the flight recorder would show the call as pending.
    """

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future_result(self, is_urgent: bool = False) -> Any:
        return _succeeded


ENDED = Ended()


def _after_calls(count: int, action: Callable[[], object]) -> Callable[[], object]:
    """A function whose call number `count` runs the action. Any threads may make the calls."""
    numbers = itertools.count(1)
    return lambda: next(numbers) == count and action()


def _outcome_of(ended: list[Handle]) -> int:
    for handle in ended:
        if (error := handle.exception()) is not None:
            return _TIMEOUT if getattr(error, "_kind", None) == ErrorKind.Stalled else _COMM_ERROR
    return _SUCCESS
