"""Operations in flight, and the numbers by which users know them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._native import Handle, HorovodInternalError
from ._errors import failure, is_about_members
from ._group import Group
from ._process_sets import ProcessSet, group_of
from ._tensors import Parcel, check

if TYPE_CHECKING:
    from .._native import _Group

_operations: dict[int, Operation] = {}
_numbers = itertools.count(1)
_first_of_job = 0
_MOST_PARTS = 16


class Operation:
    """One call. The library takes one type on one device at a time, so it may have several parts.

    Use it as a context manager, which the call's checks run in. A call that is refused then takes
    its turn all the same, and the other ranks fail too instead of meeting this rank's next call.
    """

    # What most operations never change is not set for each.
    _parts: Sequence[tuple[Handle[Any], Parcel | None, Sequence[int]]] = ()
    _finish: Callable[[list[Any]], Any] | None = None
    _outputs: list[Any]
    _result: Any = None
    _error: BaseException | None = None
    _concluded = 0
    _is_over = False

    def __init__(self, kind: str, name: str | None, process_set: ProcessSet) -> None:
        self.group: Group = group_of(process_set)
        self.name = self.group.take_name(kind, name)
        self._is_named, self._lock = name is not None, threading.Lock()

    def __enter__(self) -> Operation:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not self._parts:
            self._refuse_from(0, error)

    def submit(
        self,
        tensors: Sequence[Tensor],
        start: Callable[[str, _Group], Handle[Any]],
        finish: Callable[[list[Any]], Any],
    ) -> Operation:
        """`finish` makes the result from each tensor's new tensor and counts, if it has any."""
        places: dict[object, list[int]] = {}
        for place, tensor in enumerate(tensors):
            places.setdefault((tensor.dtype, tensor.device), []).append(place)
        if len(places) > _MOST_PARTS:
            raise ValueError(f"a group may have {_MOST_PARTS} combinations of type and device")
        for index, part in enumerate(places.values()):
            name, members = self._part_name(index), [tensors[place] for place in part]
            if index == 0 and len(places) > 1:
                # So that the first part fails on all ranks if they differ in the number of parts.
                members.append(members[0].new_empty((0, len(places))))
            parcel = Parcel(members)
            if parcel.stream is None:
                handle = start(name, parcel.lend())
            else:
                # The library's first use of a device makes it the current one.
                with torch.cuda.device(parcel.stream.device):
                    handle = start(name, parcel.lend())
            self._parts = [*self._parts, (handle, parcel, part)]
        self._outputs, self._finish = [None] * len(tensors), finish
        if self._is_named:
            self.group.in_flight[self.name] = self
        return self

    def follow(self, handle: Handle[Any], result: Tensor) -> Operation:
        """In place of `submit`, for a single part that leaves `result` complete."""
        self._parts, self._result = ((handle, None, ()),), result
        if self._is_named:
            self.group.in_flight[self.name] = self
        return self

    def poll(self) -> bool:
        rest = self._parts[self._concluded :]
        if not self._is_over and all(handle.is_done() for handle, _, _ in rest):
            self.conclude()
        return self._is_over

    def wait(self) -> Any:
        self.conclude()
        if self._error is not None:
            raise self._error
        return self._result

    def number(self) -> int:
        number = next(_numbers)
        _operations[number] = self
        return number

    def conclude(self) -> None:
        """Waits, and keeps the result or the error for `wait`."""
        with self._lock:
            if self._is_over:
                return
            for handle, parcel, places in self._parts[self._concluded :]:
                try:
                    outputs = handle.wait()
                    if outputs and parcel:
                        for place, output in zip(places, parcel.adopt(outputs)):
                            self._outputs[place] = output
                except HorovodInternalError as error:
                    if self._concluded == 0 and not is_about_members(error):
                        self._refuse_from(len(self._parts), error)
                    self._error = self._error or error
                self._concluded += 1
            self._is_over, self._parts = True, ()
            if self._is_named:
                self.group.in_flight.pop(self.name, None)
            if self._finish is not None and self._error is None:
                try:
                    self._result = self._finish(self._outputs)
                except BaseException as error:
                    self._error = error
                    raise

    def _refuse_from(self, first: int, error: BaseException) -> None:
        """Other ranks may have sent more parts, which must not be left waiting."""
        for index in range(first, _MOST_PARTS):
            self.group.comm.refuse(self._part_name(index), str(error))

    def _part_name(self, index: int) -> str:
        return f"{self.name} (part {index})" if index else self.name


def checked(tensors: Sequence[Tensor]) -> list[Tensor]:
    tensors = list(tensors)
    if not tensors:
        raise ValueError("the group has no tensors")
    for tensor in tensors:
        check(tensor)
    return tensors


def write_back(tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """For an operation in place, which had to work on a copy of those that are not flat."""
    for tensor, result in zip(tensors, results):
        if result.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(result)


def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once."""
    if handle not in _operations:
        raise ValueError(f"there is no handle {handle!r}, or it has been synchronized")
    return _operations[handle].poll()


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous call and returns its result. None if it has been synchronized."""
    operation = _operations.get(handle)
    if operation is None:
        if isinstance(handle, int) and 0 < handle < _first_of_job:
            raise failure(f"the handle {handle} belongs to a job or a generation that has ended")
        return None
    try:
        return operation.wait()
    finally:
        if operation._is_over:
            _operations.pop(handle, None)


def forget_all() -> None:
    """Lets go of the handles that a job has left behind, before the next one starts."""
    global _first_of_job
    _operations.clear()
    _first_of_job = next(_numbers)
