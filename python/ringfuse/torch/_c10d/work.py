"""The handle of one call, and the thread that completes the futures of a process group."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._errors import HorovodInternalError, RefusedError
from .._runtime.operations import Operation

# Before 2.6, C++ does not keep alive a Python object that it has been given as a handle.
_IS_KEPT_BY_CALLER = torch.__version__ >= "2.6"
_unclaimed: set[Work] = set()


class ArgumentError(dist.DistBackendError, ValueError):
    """This rank's own arguments have been refused. Gloo raises either of the two base classes."""


def translated(error: HorovodInternalError) -> Exception:
    message = str(error)
    if "u8[0]" in message:
        message += ". A barrier travels as an allreduce of u8[0]"
    return (ArgumentError if isinstance(error, RefusedError) else dist.DistBackendError)(message)


class Work(dist.Work):
    """`operations` is empty if the call has already ended.

    `timeout` and `on_timeout` are for a plain `wait()`. `on_end` runs after each successful wait.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        tensors: list[Tensor],
        completer: Completer | None,
        timeout: timedelta | None = None,
        title: str = "the operation",
        on_end: Callable[[], None] = lambda: None,
        on_timeout: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self.operations, self._tensors, self._completer = operations, tensors, completer
        self._timeout, self._title = timeout, title
        self._on_end, self._on_timeout = on_end, on_timeout
        self._future: Any = None
        if not _IS_KEPT_BY_CALLER:
            _unclaimed.add(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a GPU this makes the current stream wait, and blocks only until the launch."""
        _unclaimed.discard(self)
        self._finish(timeout or self._timeout)
        if self._future is not None and not Completer.is_running_here():
            self._future.wait()
        return True

    def _finish(self, timeout: timedelta | None) -> None:
        seconds = timeout.total_seconds() if timeout else 0
        try:
            for operation in self.operations:
                if seconds > 0 and not operation.handle.ends_within(seconds):
                    if timeout is self._timeout:
                        self._on_timeout()
                    late = f"{self._title} has timed out after {seconds:g} s"
                    raise dist.DistBackendError(late)
                operation.wait()
            self._on_end()
        except HorovodInternalError as error:
            raise translated(error) from None

    def is_completed(self) -> bool:
        return all(operation.poll() for operation in self.operations)

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self._finish(None)
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int | None:
        self.wait()
        return self.operations[0].handle.source()

    source_rank = _source_rank

    def get_future(self) -> Any:
        _unclaimed.discard(self)
        if self._future is None:
            devices = list({tensor.device for tensor in self._tensors if tensor.is_cuda})
            outcome: Any = torch.futures.Future(devices=devices)
            # C++ would take an exception for the result, unless a callback raises it.
            self._future = outcome.then(lambda done: done.value())
            # A callback may wait for a future of its own, which its thread could never complete.
            if Completer.is_running_here() or self.is_completed():
                self.complete(outcome)
            else:
                # A receive may wait for any time, so it must not hold up other futures.
                (self._completer or Completer()).add(self, outcome)
        return self._future

    def complete(self, outcome: Any) -> None:
        try:
            self._finish(self._timeout)
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(self._tensors)


class Completer:
    """Completes futures in order, on a thread that ends when it has been idle for some seconds."""

    _local = threading.local()

    def __init__(self) -> None:
        self._queue: queue.Queue[tuple[Work, Any]] = queue.Queue()
        self._lock, self._has_thread = threading.Lock(), False

    @classmethod
    def is_running_here(cls) -> bool:
        return hasattr(cls._local, "is_completer")

    def add(self, work: Work, outcome: Any) -> None:
        with self._lock:
            self._queue.put((work, outcome))
            if not self._has_thread:
                threading.Thread(target=self._run, name="ringfuse-futures", daemon=True).start()
                self._has_thread = True

    def wait_for_callbacks(self) -> None:
        """In a backward pass, waits until the earlier futures have run their callbacks.

        A communication hook's callback may make calls of its own, as PowerSGD's does. Calls match
        by their order, so those must come before the next bucket's call on every rank.
        """
        is_in_backward = self._has_thread and torch._C._current_graph_task_id() != -1
        if is_in_backward and not self.is_running_here():
            self._queue.join()

    def _run(self) -> None:
        self._local.is_completer = True
        while True:
            with contextlib.suppress(queue.Empty):
                Work.complete(*self._queue.get(timeout=5))
                self._queue.task_done()
                continue
            with self._lock:
                if self._queue.empty():
                    self._has_thread = False
                    return
