"""The handle that PyTorch gets for a call, and its futures."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._errors import HorovodInternalError
from ..._native import ErrorKind, Handle, confirm
from .._futures import complete, new_promise
from .._guard import outside_graphs
from .group import Group

# Before 2.7, C++ does not keep alive a Python object that it has been given as a handle.
_IS_KEPT_BY_CALLER = torch.__version__ >= "2.7"
_unclaimed: set[Work] = set()

# The values of PyTorch's `WorkResult`.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)
_succeeded: Any = torch.futures.Future()
_succeeded.set_result(_SUCCESS)


class Work(dist.Work):
    """Stands for a collective. A wait for it is also a wait for the earlier ones of its order."""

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
        if timeout and timeout > timedelta():
            self._wait_for_end(timeout.total_seconds())
        self.finish()
        if self._future is not None:
            self._future.wait()
        return True

    def finish(self) -> list[Tensor]:
        try:
            self._wait_for_handles()
        except HorovodInternalError as error:
            raise self._group.told.translate(error) from None
        self._group.told.timeout = None
        return self._tensors

    def _wait_for_handles(self) -> None:
        for handle in self._handles:
            handle.wait()

    def _wait_for_end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for handle in self._awaited():
            if not handle.ends_within(deadline - time.monotonic()):
                error = dist.DistBackendError(
                    f"the {handle.title} has timed out after {seconds:g} s"
                )
                if not isinstance(self, TransferWork):
                    self._group.told.timeout = error
                raise error

    def _awaited(self) -> list[Handle]:
        return self._handles

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    @outside_graphs
    def is_completed(self) -> bool:
        if not all(handle.poll() for handle in self._awaited()):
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
        return self._group.host.ranks[source]

    _source_rank = source_rank

    @outside_graphs
    def get_future(self) -> Any:
        """A future of the call's tensors."""
        _unclaimed.discard(self)
        if self._future is None:
            promise, self._future = new_promise(self._tensors)
            if self.is_completed():
                complete(promise, self.finish)
            else:
                self._handles[-1].then(functools.partial(complete, promise, self.finish))
        return self._future

    @outside_graphs
    def get_future_result(self, is_urgent: bool = False) -> Any:
        """A future of a `WorkResult`. PyTorch's flight recorder asks for it in every call."""
        if self._outcome is None:
            running = [handle for handle in self._handles if not handle.has_ended]
            if not running and _outcome_of(self._handles) == _SUCCESS:
                return _succeeded
            self._outcome = torch.futures.Future()
            arguments = self._outcome, self._handles, itertools.count(1)
            for handle in self._handles:
                handle.on_end(functools.partial(_count_end, *arguments), is_urgent)
        return self._outcome


class TransferWork(Work):
    """Stands for sends and receives. A program may well go on when a wait for one times out."""


class BarrierWork(Work):
    """When a barrier ends, so have this rank's earlier collectives on GPUs."""

    def __init__(self, handles: list[Handle], tensors: list[Tensor], group: Group) -> None:
        super().__init__(handles, tensors, group)
        self._on_gpus = group.gpus.comm.latest_collective()

    def _awaited(self) -> list[Handle]:
        return self._handles if self._on_gpus is None else [*self._handles, self._on_gpus]

    def _wait_for_handles(self) -> None:
        super()._wait_for_handles()
        if self._on_gpus is not None:
            self._on_gpus.settle()
        confirm()


def _count_end(future: Any, handles: list[Handle], ends: Iterator[int]) -> None:
    """The calls may end on several threads. Taking a number from `ends` is atomic."""
    if next(ends) == len(handles):
        future.set_result(_outcome_of(handles))


def _outcome_of(ended: list[Handle]) -> int:
    for handle in ended:
        if (error := handle.exception()) is not None:
            return _TIMEOUT if getattr(error, "_kind", None) == ErrorKind.Stalled else _COMM_ERROR
    return _SUCCESS
