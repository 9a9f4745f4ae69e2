"""Something that happens once, and that threads can wait for or react to."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable


class Event:
    """Unlike `threading.Event` it has no lock, so a signal's handler or a destructor may use it."""

    __slots__ = ("_listeners", "is_set")

    def __init__(self) -> None:
        self.is_set, self._listeners = False, list[Callable[[], object]]()

    def set(self) -> None:
        self.is_set = True
        self._tell_listeners()

    def then(self, listener: Callable[[], object]) -> None:
        """Calls `listener` once, when the event is set, or now if it has been."""
        self._listeners.append(listener)
        if self.is_set:
            self._tell_listeners()

    def wait(self, seconds: float | None) -> bool:
        if not self.is_set:
            woken: queue.SimpleQueue[None] = queue.SimpleQueue()
            self.then(lambda: woken.put(None))
            with contextlib.suppress(queue.Empty):
                woken.get(timeout=seconds)
        return self.is_set

    def _tell_listeners(self) -> None:
        while self._listeners:
            try:
                listener = self._listeners.pop(0)
            except IndexError:
                # Another thread has taken the last one.
                return
            try:
                listener()
            except BaseException:
                # An interrupt must not cost the other listeners their turn.
                self._tell_listeners()
                raise
