"""Submits calls to the engine, and keeps the handles by which users wait for them."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._errors import program_error
from ..._native import Communicator, Handle, confirm, forget_unconfirmed, stop_allocators
from .tensors import Tensors, allocate, describe, from_engine

# Makes the result of a call. For an allgather or alltoall, the argument has each new tensor with
# the number of rows that came from each rank. For the other collectives it is empty.
Finish = Callable[[list[tuple[Tensor, list[int]]]], Any]

_operations: dict[int, Operation] = {}
_numbers = itertools.count(1)
_first_number_of_job = 0


def submit(
    comm: Communicator,
    call: tuple[str, str, object],
    inputs: Tensors,
    outputs: Tensors,
    is_blocking: bool,
    finish: Finish,
) -> Any:
    """Returns what `finish` makes if the call is blocking, and an `Operation` otherwise.

    `call` is the scoped name, the collective and its arguments. The inputs come from `prepare`. An
    allreduce or broadcast with no outputs overwrites its inputs.
    """
    tensors = [*map(describe, inputs)], [*map(describe, outputs)], (inputs, outputs)
    if inputs[0].is_cuda:
        stream = torch.cuda.current_stream(inputs[0].device)
        gpu = stream.device.index, stream.cuda_stream, functools.partial(allocate, stream)
        # The extension makes the call's GPU the thread's current device, and this changes it back.
        with torch.cuda.device(stream.device):
            handle = comm.submit(call, *tensors, gpu, is_blocking)
        wait = functools.partial(_wait_on_gpu, handle, inputs, outputs, stream, finish)
    else:
        handle = comm.submit(call, *tensors, None, is_blocking)
        wait = functools.partial(_wait_on_host, handle, inputs, finish)
    return wait() if is_blocking else Operation(handle, wait)


def _results(handle: Handle, inputs: Tensors) -> list[tuple[Tensor, list[int]]]:
    pairs = zip(handle.wait(), inputs)
    return [(from_engine(memory, sum(counts), input), counts) for (memory, counts), input in pairs]


def _wait_on_host(handle: Handle, inputs: Tensors, finish: Finish) -> Any:
    return finish(_results(handle, inputs))


def _wait_on_gpu(
    handle: Handle, inputs: Tensors, outputs: Tensors, stream: Any, finish: Finish
) -> Any:
    """The extension makes the call's stream wait for the result. The current stream must too."""
    with torch.cuda.device(stream.device):
        results = _results(handle, inputs)
    current = torch.cuda.current_stream(stream.device)
    if current != stream:
        current.wait_stream(stream)
    # The operation may still be running. PyTorch must not reuse its memory for another stream.
    for tensor in (*inputs, *outputs, *(result for result, _ in results)):
        tensor.record_stream(current)
    return finish(results)


def _confirm_before_saving(storage: object) -> None:
    confirm()


# `torch.save` and `pickle` ask each registered package where a storage lies, in the order of these
# numbers, and PyTorch's own begin at 10. So nothing is saved that a failed operation may have
# written. The number is an unusual one, because two packages cannot have the same.
torch.serialization.register_package(-7464, _confirm_before_saving, lambda storage, location: None)
atexit.register(stop_allocators)
# A forked child has neither its parent's operations nor its threads.
os.register_at_fork(after_in_child=forget_unconfirmed)
os.register_at_fork(after_in_child=lambda: atexit.unregister(stop_allocators))


class Operation:
    """An asynchronous call. It keeps its result or its error once it has ended."""

    def __init__(self, handle: Handle, wait: Callable[[], Any]) -> None:
        self.handle, self._wait, self._lock = handle, wait, threading.Lock()
        self.has_ended, self._result = False, None
        self._error: BaseException | None = None

    def wait(self) -> Any:
        with self._lock:
            if not self.has_ended:
                try:
                    self._result, self.has_ended = self._wait(), True
                except BaseException as error:
                    # A wait that a signal's handler has interrupted can be repeated.
                    if self.handle.is_pending():
                        raise
                    self._error, self.has_ended = error, True
                # That function holds the call's tensors.
                del self._wait
        if self._error is not None:
            raise self._error
        return self._result

    def poll(self) -> bool:
        """Takes the result if it is ready, which frees the name. An error is kept for `wait`."""
        if self.handle.is_done():
            with contextlib.suppress(Exception):
                self.wait()
        return self.has_ended


def register(operation: Operation) -> int:
    """Returns the operation's handle, which is a number, as it is in Horovod."""
    number = next(_numbers)
    _operations[number] = operation
    return number


def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once. After True, the name may be used again."""
    if handle not in _operations:
        raise ValueError(f"there is no handle {handle!r}, or it has been synchronized")
    return _operations[handle].poll()


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous call and returns its result. A second call returns None.

    For CUDA tensors it returns once the call has been launched, and the current stream waits for
    the result. If the call fails after that, later calls and `torch.save` raise its error.
    """
    operation = _operations.get(handle)
    if operation is None:
        if isinstance(handle, int) and 0 < handle < _first_number_of_job:
            raise program_error(f"handle {handle} belongs to a job or a generation that has ended")
        return None
    try:
        return operation.wait()
    finally:
        if operation.has_ended:
            _operations.pop(handle, None)


def drop_all_handles() -> None:
    """Drops the handles that a job has left behind, before the next job or generation starts."""
    global _first_number_of_job
    _operations.clear()
    forget_unconfirmed()
    _first_number_of_job = next(_numbers)
