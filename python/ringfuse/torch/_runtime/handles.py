"""The handles by which users of `ringfuse.torch` wait for their asynchronous calls."""

from __future__ import annotations

import itertools
from typing import Any

from ..._errors import program_error
from ..._native import forget_unconfirmed
from . import memory
from .compiler import outside_graphs
from .operations import Operation
from .tensors import Tensors

_operations: dict[int, Operation] = {}
_numbers = itertools.count(1)
_first_number_of_job = 0


def register(operation: Operation, read: Tensors = (), written: Tensors = ()) -> int:
    """Returns the operation's handle, which is a number, as it is in Horovod.

    `read` and `written` are those of the caller's tensors that the operation goes on using.
    """
    if (read or written) and not operation.ended.is_set:
        memory.claim(operation, read, written)
    number = next(_numbers)
    _operations[number] = operation
    return number


@outside_graphs
def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once. After True, the name may be used again."""
    if handle not in _operations:
        raise ValueError(f"there is no handle {handle!r}, or it has been synchronized")
    return _operations[handle].poll()


@outside_graphs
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
        result = operation.wait()
    except BaseException:
        if operation.ended.is_set:
            _operations.pop(handle, None)
            operation.mark_reported()
        raise
    _operations.pop(handle, None)
    return result


def drop_all_handles() -> None:
    """Drops the handles that a job has left behind, before the next job or generation starts."""
    global _first_number_of_job
    for operation in _operations.values():
        memory.release(operation)
    _operations.clear()
    forget_unconfirmed()
    _first_number_of_job = next(_numbers)
