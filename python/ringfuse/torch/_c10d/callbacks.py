"""Keeps the calls that futures' callbacks make in the same order on all ranks.

Calls match by their order, and a communication hook such as PowerSGD's makes calls from callbacks.
Those run on several threads, beside the backward pass. So a call in a callback first waits until
the callbacks of the earlier futures have returned, and a call in a backward pass waits for those of
all futures in its order. Nothing else waits: futures complete as soon as their calls end.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable

import torch

from ..._log import warn
from ..._native import Event

_WARNING_SECONDS = 10.0
ADVICE = "A callback must not wait for a later callback that makes a collective call"

_numbers = itertools.count()


class _Running(threading.local):
    turn: Turn | None = None


_running = _Running()


class Turn:
    """The place of one future's callbacks among the `turns` of its order.

    A future that a callback has made comes directly after that callback's own.
    """

    def __init__(self, turns: list[Turn]) -> None:
        outer = _running.turn
        self.place: tuple[int, ...] = (*(outer.place if outer else ()), next(_numbers))
        self._turns, self._has_begun, self._over = turns, False, Event()
        turns.append(self)

    def take(self, run_callbacks: Callable[[], None]) -> None:
        _running.turn, self._has_begun = self, True
        try:
            run_callbacks()
        finally:
            _running.turn = None
            self._turns.remove(self)
            self._over.set()

    def earlier(self) -> list[Turn]:
        """The turns before this one, except those of the callbacks that have made its future."""
        before = [turn for turn in list(self._turns) if turn.place < self.place]
        return [turn for turn in before if turn.place != self.place[: len(turn.place)]]

    def is_over_within(self, seconds: float) -> bool:
        # The call of a turn that has not begun has a timeout of its own.
        while not self._has_begun:
            if self._over.wait(1):
                return True
        if seconds > _WARNING_SECONDS and not self._over.wait(_WARNING_SECONDS):
            warn(f"a call has waited {_WARNING_SECONDS:g} s for a future's callback. {ADVICE}")
            seconds -= _WARNING_SECONDS
        return self._over.wait(seconds)


def wait_for_turn(turns: list[Turn], seconds: float) -> bool:
    """Comes before each collective. Returns False if a callback has taken longer than `seconds`."""
    own = _running.turn
    if own is None and not (turns and torch._C._current_graph_task_id() != -1):
        return True
    while awaited := own.earlier() if own else list(turns):
        if not awaited[0].is_over_within(seconds):
            return False
    return True
