"""Operations in flight, and the numbers by which users know them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._native import Handle, HorovodInternalError
from ._errors import failure
from ._group import Group
from ._process_sets import ProcessSet, group_of
from ._tensors import Parcel, check

if TYPE_CHECKING:
    from .._native import _Group

_operations: dict[int, Operation] = {}
_numbers = itertools.count(1)
_first_of_job = 0


class Operation:
    """One call. The library takes one type on one device at a time, so it may have several parts.

    Use it as a context manager, which the call's checks run in. A call that is refused then takes
    its turn all the same, and the other ranks fail too instead of meeting this rank's next call.
    """

    _finish: Callable[[list[Any]], Any]

    def __init__(self, kind: str, name: str | None, process_set: ProcessSet) -> None:
        self.group: Group = group_of(process_set)
        self._name, self._is_named = self.group.take_name(kind, name), name is not None
        self._parts: list[tuple[Handle[Any], Parcel, Sequence[int]]] = []
        self._outputs: list[Any] = []
        self._outcome: Any = None
        self._is_over = False
        self._lock = threading.Lock()

    def __enter__(self) -> Operation:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not self._parts:
            self.group.comm.refuse(self._name, str(error))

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
        names = self.group.name_parts(self._name, len(places)) if len(tensors) > 1 else [self._name]
        for name, part in zip(names, places.values()):
            parcel = Parcel([tensors[place] for place in part])
            if parcel.stream is None:
                handle = start(name, parcel.lend())
            else:
                # The library's first use of a device makes it the current one.
                with torch.cuda.device(parcel.stream.device):
                    handle = start(name, parcel.lend())
            self._parts.append((handle, parcel, part))
        self._outputs, self._finish = [None] * len(tensors), finish
        if self._is_named:
            self.group.in_flight[self._name] = self
        return self

    def poll(self) -> bool:
        if not self._is_over and all(handle.is_done() for handle, _, _ in self._parts):
            self.conclude()
        return self._is_over

    def wait(self) -> Any:
        self.conclude()
        if isinstance(self._outcome, HorovodInternalError):
            raise self._outcome
        return self._outcome

    def number(self) -> int:
        number = next(_numbers)
        _operations[number] = self
        return number

    def conclude(self) -> None:
        """Waits, and keeps the result or the error for `wait`."""
        with self._lock:
            if self._is_over:
                return
            try:
                while self._parts:
                    handle, parcel, places = self._parts[0]
                    outputs = handle.wait()
                    del self._parts[0]
                    for place, output in zip(places, parcel.adopt(outputs) if outputs else ()):
                        self._outputs[place] = output
                self._outcome = self._finish(self._outputs)
            except HorovodInternalError as error:
                self._outcome = error
            self._is_over, self._parts = True, []
            if self._is_named and self.group.in_flight.get(self._name) is self:
                del self.group.in_flight[self._name]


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
