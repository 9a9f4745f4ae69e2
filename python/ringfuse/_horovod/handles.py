"""The handles by which users wait for their asynchronous calls."""

from __future__ import annotations

import itertools
import os
from typing import Any, Union

from .._errors import program_error
from .._native import Handle, forget_unconfirmed


class Traced:
    """Stands in for the handle of a call that has been traced, and so has already ended."""

    has_ended = True

    def __init__(self, result: Any) -> None:
        self._result = result

    def wait(self) -> Any:
        return self._result


Call = Union[Handle, Traced]

_calls: dict[int, Call] = {}
_numbers = itertools.count(1)
_first_number_of_job = 0
# A forked child must not touch these calls, whose locks another thread may have held at the fork.
_calls_of_parent: dict[int, Call] = {}


def _set_calls_aside() -> None:
    _calls_of_parent.update(_calls)
    _calls.clear()


os.register_at_fork(after_in_child=_set_calls_aside)


def _refuse_if_of_parent(handle: int) -> None:
    if handle in _calls_of_parent:
        raise program_error(f"this process is a forked child, and handle {handle} is its parent's")


def register(call: Call) -> int:
    """Returns the call's handle for the user, which is a number, as it is in Horovod."""
    if isinstance(call, Handle):
        call.claim_memory()
    number = next(_numbers)
    _calls[number] = call
    return number


def poll(handle: int) -> bool:
    if handle not in _calls:
        _refuse_if_of_parent(handle)
        raise ValueError(f"there is no handle {handle!r}, or it has been synchronized")
    call = _calls[handle]
    return isinstance(call, Traced) or call.poll()


def synchronize(handle: int) -> Any:
    call = _calls.get(handle)
    if call is None:
        _refuse_if_of_parent(handle)
        if isinstance(handle, int) and 0 < handle < _first_number_of_job:
            raise program_error(f"handle {handle} belongs to a job or a generation that has ended")
        return None
    try:
        return call.wait()
    finally:
        # A wait that a signal's handler has interrupted can be repeated.
        if call.has_ended:
            _calls.pop(handle, None)


def drop_all_handles() -> None:
    """Drops the handles that a job has left behind, before the next job or generation starts."""
    global _first_number_of_job
    for call in _calls.values():
        if isinstance(call, Handle):
            call.abandon()
    _calls.clear()
    forget_unconfirmed()
    _first_number_of_job = next(_numbers)
