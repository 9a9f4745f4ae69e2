"""Decides which commits count, and when newcomers are admitted. It does not communicate.

A commit is *open* if it lies within a step: a rank has gradients that no step has applied, or local
steps that no outer step has combined. The position in the data would then count samples that a
recovery cannot bring back. So an open commit counts only once its gradients have been cleared.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._errors import program_error
from ._parts import Parts
from ._progress import Fate, GradientWatch, look_at_gradients, steps

# The values of `era`. A process that enters a running job has no state. A founder, which is one of
# the job's first processes, has the initial state. After a sync, the era is SYNCED plus the
# generation.
NO_STATE, INITIAL, SYNCED = range(3)

# A job goes on without a commit that counts for at most this many steps with a commit in them, and
# at most this many steps in all. Under local SGD, a period is a step.
_MOST_MISSES, _MOST_STEPS = 10, 1000
UNPROTECTED = (
    "the latest commits do not count, so a failure would undo them. Each has gradients that are "
    "not as a step has left them, or lies within a period of LocalSGD. Commit after "
    "optimizer.step() and zero_grad(), and under LocalSGD at a multiple of the period or after "
    "join_and_sync"
)


class Status(NamedTuple):
    """What each rank tells the others at a commit, and at the start of an attempt."""

    era: int
    # The numbers of the latest commit, of the one that this rank has saved, and of its open one.
    latest: int
    saved: int
    open: int
    fate: int
    misses: int
    uncounted_steps: int
    has_carried_gradients: int
    is_recovering: int
    has_gradients: int = 0
    has_open_period: int = 0
    has_newcomers: int = 0
    is_idle: int = 0
    function: int = 0
    # Whether the program has loaded a sampler's state, and has not gone on from it yet.
    has_restored_sampler: int = 0


class OpenCommit:
    """Without a `snapshot`, the commit can never count."""

    def __init__(self, snapshot: Any, watch: GradientWatch | None, parts: Parts) -> None:
        self.snapshot, self._watch, self._parts = snapshot, watch, parts
        self._steps = steps_of(parts)

    def fate(self) -> Fate:
        fate = self._watch.fate() if self._watch else Fate.NONE
        if self.snapshot is not None and fate != Fate.APPLIED:
            return fate
        # No later commit of the same step or period could count either, so they make one miss.
        is_same_period = self._parts.has_open_period() and steps_of(self._parts) == self._steps
        return Fate.UNDECIDED if is_same_period or fate == Fate.UNDECIDED else Fate.APPLIED


class Ledger:
    """One rank's record of its commits since the last sync."""

    def __init__(self, era: int, at_sync: GradientWatch | None = None) -> None:
        """`at_sync` watches the gradients that the sync has left to the root alone."""
        self.era, self._at_sync = era, at_sync
        self.open: OpenCommit | None = None
        self.misses = 0
        self._latest = self._saved = self._open_number = 0
        # The step of the first commit since the last one that has counted.
        self._uncounted_since: int | None = None

    def status(self, parts: Parts, is_recovering: bool = False, **present: int) -> Status:
        # After a failure, the values of the gradients say nothing of what the program has done.
        if not is_recovering:
            look_at_gradients()
        number, fate = (self._open_number, self.open.fate()) if self.open else (0, Fate.NONE)
        since = self._uncounted_since
        uncounted = 0 if since is None else steps_of(parts) - since
        numbers = self.era, self._latest, self._saved, number
        counts = fate, self.misses, uncounted, self._has_carried()
        return Status(*numbers, *counts, is_recovering, **present)

    def settle(self, everyone: list[Status]) -> tuple[bool, Any]:
        """Returns whether the open commit has turned out to count, and then this rank's snapshot.

        A rank that has missed the commit has no snapshot.
        """
        if any(each.has_carried_gradients for each in everyone):
            raise _carried_gradients()
        # A rank misses commits while it has joined, so all ranks take the newest numbers.
        self._latest = 1 + max(each.latest for each in everyone)
        self.misses = max(everyone, key=lambda each: each.latest).misses
        (version, fate), commit = common_fate(everyone), self.open
        if fate != Fate.UNDECIDED:
            self.open = None
        self.misses += fate == Fate.APPLIED
        if fate != Fate.CLEARED:
            return False, None
        own = commit.snapshot if commit and (self.era, self._open_number) == version else None
        self._count(self._saved if own is None else self._open_number)
        return True, own

    def count_whole(self) -> None:
        self.open = None
        self._count(self._latest)

    def hold(self, commit: OpenCommit, parts: Parts) -> None:
        self.open, self._open_number = commit, self._latest
        if self._uncounted_since is None:
            self._uncounted_since = steps_of(parts)

    def is_overdue(self, everyone: list[Status]) -> bool:
        uncounted = max(everyone, key=lambda each: each.latest).uncounted_steps
        return self.misses >= _MOST_MISSES or uncounted >= _MOST_STEPS

    def check_nothing_carried(self) -> None:
        look_at_gradients()
        if self._has_carried():
            raise _carried_gradients()

    def _count(self, number: int) -> None:
        self._saved, self.misses, self._uncounted_since = number, 0, None

    def _has_carried(self) -> bool:
        fate = self._at_sync.fate() if self._at_sync else Fate.NONE
        if fate == Fate.CLEARED:
            self._at_sync = None
        return fate == Fate.APPLIED


def common_fate(everyone: list[Status]) -> tuple[tuple[int, int], Fate]:
    """The era, number and fate of the open commit of the ranks that have missed no commit."""
    newest = max(everyone, key=lambda each: (each.era, each.latest))
    version = newest.era, newest.open
    fates = [each.fate for each in everyone if (each.era, each.open) == version]
    # A commit stays open only if all ranks hold it, since they must agree on when to make the next.
    is_dropped = max(fates) == Fate.UNDECIDED and len(fates) < len(everyone)
    return version, Fate.NONE if is_dropped else Fate(max(fates))


def newest_rank(everyone: list[Status]) -> int:
    """The first rank with the newest commit that counts."""
    version, fate = common_fate(everyone)
    versions = [
        version if fate == Fate.CLEARED and (it.era, it.open) == version else (it.era, it.saved)
        for it in everyone
    ]
    return versions.index(max(versions))


def steps_of(parts: Parts) -> int:
    local = parts.local_steppers
    return sum(each.period.outer_steps for each in local) if local else steps()


def _carried_gradients() -> Exception:
    return program_error(
        "a step has used gradients from before the call of the elastic function, which only one "
        "rank had kept. Call step() or zero_grad() before that function"
    )
