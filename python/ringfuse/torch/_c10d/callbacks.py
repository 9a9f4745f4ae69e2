"""Keeps the calls that futures' callbacks make in the same order on all ranks.

Calls match by their order, and a communication hook such as PowerSGD's makes calls from callbacks.
Those run on several threads, beside the backward pass. So a call in a callback first waits until
the callbacks of the group's earlier futures have returned, and a call in a backward pass waits for
those of all its futures. Nothing else waits: futures complete as soon as their calls end.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable

import torch

from .._runtime.background import ThreadClock
from .._runtime.event import Event
from .calls import Call

# A callback that has slept for so many seconds, with no call of its own in flight, may be waiting
# for the very call that waits for it. That call then goes ahead.
_BLOCKED_AFTER = 0.5

_numbers = itertools.count()


class _Running(threading.local):
    turn: Turn | None = None


_running = _Running()


class Turn:
    """The place of one future's callbacks among those of its group.

    A future that a callback has made comes directly after that callback's own.
    """

    def __init__(self, turns: list[Turn]) -> None:
        outer = _running.turn
        self.place: tuple[int, ...] = (*(outer.place if outer else ()), next(_numbers))
        self.latest_call: Call | None = None
        self._turns, self._over = turns, Event()
        self._clock: ThreadClock | None = None
        turns.append(self)

    def take(self, run_callbacks: Callable[[], None]) -> None:
        _running.turn, self._clock = self, ThreadClock()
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

    def wait(self) -> None:
        while not self._is_blocked() and not self._over.wait(_BLOCKED_AFTER / 5):
            pass

    def _is_blocked(self) -> bool:
        if self._clock is None or (self.latest_call and not self.latest_call.ended.is_set):
            return False
        return self._clock.seconds_asleep() >= _BLOCKED_AFTER


def wait_for_turn(turns: list[Turn]) -> None:
    """Comes before each collective. `turns` are those of the collective's group."""
    own, passed = _running.turn, set()
    if own is None and not (turns and torch._C._current_graph_task_id() != -1):
        return
    while awaited := [it for it in (own.earlier() if own else list(turns)) if it not in passed]:
        for turn in awaited:
            turn.wait()
        passed.update(awaited)


def note_call(call: Call) -> None:
    if _running.turn is not None:
        _running.turn.latest_call = call
