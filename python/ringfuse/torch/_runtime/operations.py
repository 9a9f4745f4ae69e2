"""Submits calls to the engine, and finishes them."""

from __future__ import annotations

import atexit
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..._errors import program_error
from ..._native import Communicator, Event, Handle, confirm, forget_unconfirmed, stop_allocators
from . import background, memory
from .compiler import refuse_tracing
from .tensors import Tensors, allocate, describe, from_engine

# Makes the result of a call. For an allgather or alltoall, the argument has each new tensor with
# the number of rows that came from each rank. For the other collectives it is empty.
Finish = Callable[[list[tuple[Tensor, list[int]]]], Any]
# The shapes that this rank sends in a ragged collective, and those that it expects of each rank.
Parts = tuple[Sequence[Sequence[int]], Sequence[Sequence[int]]]


def submit(
    comm: Communicator,
    call: tuple[str, str, object],
    inputs: Tensors,
    outputs: Tensors,
    is_blocking: bool,
    finish: Finish,
    parts: Parts | None = None,
) -> Any:
    """Returns what `finish` makes if the call is blocking, and an `Operation` otherwise.

    `call` is the scoped name, the collective and its arguments. The inputs come from `prepare`. An
    allreduce or broadcast with no outputs overwrites its inputs.
    """
    refuse_tracing(call[1])
    tensors = [*map(describe, inputs)], [*map(describe, outputs)], (inputs, outputs)
    if inputs[0].is_cuda:
        _confirm_before_saving()
        stream = torch.cuda.current_stream(inputs[0].device)
        gpu = stream.device.index, stream.cuda_stream, functools.partial(allocate, stream)
        # The extension makes the call's GPU the thread's current device, and this changes it back.
        with torch.cuda.device(stream.device):
            handle = comm.submit(call, *tensors, gpu, is_blocking, parts)
        wait = functools.partial(_wait_on_gpu, handle, inputs, outputs, stream, finish)
    else:
        handle, stream = comm.submit(call, *tensors, None, is_blocking, parts), None
        wait = functools.partial(_wait_on_host, handle, inputs, finish)
    return wait() if is_blocking else Operation(handle, wait, stream)


def submit_ready(
    comm: Communicator,
    call: tuple[str, str, object],
    input: Tensor,
    result: Tensor,
    is_blocking: bool,
) -> Any:
    """`submit` for an allreduce of one tensor that `is_ready`, which saves some microseconds."""
    outputs = () if result is input else (describe(result),)
    # The storage stays alive even if someone assigns to the tensor's `.data`.
    owner = input.untyped_storage(), result
    handle = comm.submit(call, (describe(input),), outputs, owner, None, is_blocking)
    if not is_blocking:
        return Operation(handle, None, result=result)
    handle.wait()
    return result


def _results(handle: Handle, inputs: Tensors) -> list[tuple[Tensor, list[int]]]:
    pairs = zip(handle.wait(), inputs)
    return [(from_engine(new, sum(counts), input), counts) for (new, counts), input in pairs]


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


@functools.cache
def _confirm_before_saving() -> None:
    """Sees to it that nothing is saved which a failed operation on a GPU may have written.

    `torch.save` and `pickle` ask each registered package where a storage lies, in the order of
    these numbers, and PyTorch's own begin at 10. Two packages cannot have the same number.
    """
    torch.serialization.register_package(-7464, lambda storage: confirm(), lambda *_: None)


atexit.register(stop_allocators)
# A forked child has neither its parent's operations nor its threads.
os.register_at_fork(after_in_child=forget_unconfirmed)
os.register_at_fork(after_in_child=lambda: atexit.unregister(stop_allocators))


class Operation:
    """An asynchronous call, which keeps its result or its error once it has ended.

    Any number of threads may wait for it. The first to find it ready *finishes* it: takes its
    result from the engine, and copies that to the caller's tensors if need be. On a GPU it is ready
    once it has been launched, and `stream` is then the stream that waits for its end.
    """

    claimed: object = None

    def __init__(
        self,
        handle: Handle,
        finish: Callable[[], Any] | None,
        stream: Any = None,
        result: Any = None,
    ) -> None:
        """`finish` waits and makes the result. A call without one already knows its `result`."""
        self.handle, self._finish, self.stream = handle, finish, stream
        self.ended, self._is_hurried = Event(), False
        self.result = result
        self.error: BaseException | None = None
        # Holds the attempt that has won the right to finish. `setdefault` is atomic.
        self._finisher: dict[None, list[int]] = {}

    @classmethod
    def of_result(cls, result: Any) -> Operation:
        """Stands for a call that has been traced, and so has already ended."""
        operation = cls(cast(Handle, None), None, result=result)
        operation.ended.set()
        return operation

    def wait(self) -> Any:
        """A wait that a signal's handler has interrupted can be repeated."""
        self.ends_within(None)
        if self.error is not None:
            raise self.error
        self.order_current_stream()
        return self.result

    def poll(self) -> bool:
        """Takes the result if it is there, which frees the name. An error is kept for `wait`."""
        return self.ended.is_set or (self.handle.is_done() and self.ends_within(0))

    def ends_within(self, seconds: float | None) -> bool:
        if self.ended.is_set:
            return True
        attempt = [threading.get_ident()]
        try:
            if not self.handle.is_ready_within(seconds):
                return False
            if self._finisher.setdefault(None, attempt) is attempt:
                self._take_result()
                self.ended.set()
                return True
        except BaseException:
            if self._finisher.get(None) is attempt:
                self._end_after_interrupt()
            else:
                # The engine may have left the finishing to this thread.
                self.finish_in_background(self._is_hurried)
            raise
        if seconds is None and not self.ended.is_set and self._finisher.get(None) == attempt:
            raise RuntimeError(
                "a signal's handler cannot wait for the call that it has interrupted"
            )
        return self.ended.wait(seconds)

    def _take_result(self) -> None:
        try:
            if self._finish is None:
                self.handle.wait()
            else:
                self.result = self._finish()
            if self.stream is not None:
                self.stream = torch.cuda.current_stream(self.stream.device)
        except Exception as error:
            self.error = error
        else:
            memory.release(self)
        # That function holds the call's tensors.
        del self._finish

    def _end_after_interrupt(self) -> None:
        if hasattr(self, "_finish"):
            del self._finish
            self.error = program_error("a signal has interrupted the copying of this result")
        self.ended.set()

    def order_current_stream(self) -> None:
        """After the end, makes the current stream wait for the result too."""
        if self.stream is not None:
            current = torch.cuda.current_stream(self.stream.device)
            if current != self.stream:
                current.wait_stream(self.stream)

    def mark_reported(self) -> None:
        memory.release(self)

    def finish_in_background(self, at_launch: bool, is_urgent: bool = True) -> None:
        """Finishing at the launch holds up the call's stream until the end, so it is not free."""
        self._is_hurried |= at_launch
        background.run_when_done(self.handle, self._finish_on_own_stream, at_launch, is_urgent)

    def _finish_on_own_stream(self) -> None:
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)
        self.ends_within(0)
