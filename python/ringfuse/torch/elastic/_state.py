"""What an elastic job commits, restores and syncs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._errors import program_error
from ..._horovod.job import JOB
from ..._horovod.process_sets import world
from ..._log import warn
from ..._native import confirm
from .._ops.allgather import allgather
from .._ops.allreduce import allreduce_
from .._ops.barrier import barrier
from .._ops.objects import broadcast_state
from .._ops.reduction import Max
from .._ops.rounds import collective
from .._optim.local_sgd import OPEN_PERIOD
from . import _progress
from ._comparison import check_sync, compare
from ._ledger import (
    INITIAL,
    NO_STATE,
    SYNCED,
    UNPROTECTED,
    Ledger,
    OpenCommit,
    Status,
    newest_rank,
)
from ._parts import SCALER, Parts

# For each name, either True and the value's `state_dict`, or False and the value.
Snapshot = dict[str, tuple[bool, Any]]


class HostsUpdatedInterrupt(RuntimeError):
    """New processes are waiting to be admitted to the job. `run` catches this."""


class ObjectState:
    """Each keyword becomes an attribute that is committed, restored and synced.

    A value with `state_dict` and `load_state_dict`, such as a model, a scheduler or a sampler, is
    restored in place. Any other is replaced by a copy, and must be picklable. Horovod's
    `bcast_object` and `get_rank` are not needed.
    """

    root_rank = 0
    """The rank whose state `sync` sends. `run` picks a rank with the newest commit."""

    # Whether this process has ever held the job's state. If so, a new state starts as a founder's.
    _has_synced = False
    # How many commits of this process have counted.
    _own_commits = 0
    _has_warned = False
    # Whether this module is the caller of `save`.
    _is_saving = False
    # What this rank had done when it last knew of newcomers.
    _last_activity: object = None

    def __init__(self, bcast_object: object = None, get_rank: object = None, **values: Any) -> None:
        if taken := [name for name in values if hasattr(type(self), name) or name[0] == "_"]:
            raise ValueError(f"{taken} cannot be the names of values in a state")
        vars(self).update(values)
        self._names = list(values)
        self._reset_callbacks: list[Callable[[], object]] = []
        self._ledger = Ledger(INITIAL if JOB.is_founder() or ObjectState._has_synced else NO_STATE)
        self._joins_at_sync = _progress.joins()
        _progress.follow_steps()
        self._saved = copy.deepcopy(self._snapshot())

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def commit(self) -> None:
        """Saves the state in memory and admits newcomers. All ranks call it at the same point.

        It fails if the ranks' values differ. A commit within an accumulated step or a period of
        local SGD does not count, and a recovery goes back to the newest one that does.
        """
        # An operation on a GPU that fails after `synchronize` has left undefined values.
        confirm()
        _progress.count_work()
        parts, ledger = self._parts(), self._ledger
        unapplied, has_newcomers = parts.with_unapplied_gradients(), JOB.has_newcomers()
        own = ledger.status(
            parts,
            has_gradients=bool(unapplied),
            has_open_period=_is_elastic() and parts.has_open_period(),
            has_newcomers=has_newcomers,
            is_idle=has_newcomers and self._is_idle(unapplied),
        )
        everyone = _exchange(own) if _is_elastic() else [own]
        has_counted = self._settle(everyone)
        has_open_period = any(each.has_open_period for each in everyone)
        if not has_open_period and not any(each.has_gradients for each in everyone):
            self._commit_whole(parts)
            has_counted = True
        elif ledger.open is None:
            # A subclass's own `save` would overwrite the last commit that counts.
            may_count = not has_open_period and type(self).save is ObjectState.save
            snapshot = self._checked_copy(parts) if may_count else None
            ledger.hold(OpenCommit(snapshot, parts.watch(unapplied), parts), parts)
        is_overdue = _is_elastic() and not has_counted and ledger.is_overdue(everyone)
        if any(each.has_newcomers for each in everyone):
            # An admission undoes the work since the last commit that counts, so it waits for the
            # next one, unless none is coming.
            if has_counted or is_overdue or all(each.is_idle for each in everyone):
                raise HostsUpdatedInterrupt
        elif is_overdue:
            raise program_error(UNPROTECTED)
        elif _is_elastic() and ledger.misses > 1 and world().rank == 0 and not self._has_warned:
            self._has_warned = True
            warn(UNPROTECTED)

    def check_host_updates(self) -> None:
        """Commits if there are newcomers. All ranks call it at the same point."""
        are_waiting = torch.tensor([int(JOB.has_newcomers())], device="cpu")
        if _is_elastic() and allreduce_(are_waiting, name="ringfuse.newcomers", op=Max):
            ObjectState.commit(self)

    def save(self) -> None:
        """Keeps a copy of the state on this rank. A subclass may extend this and `restore`."""
        if _is_elastic() and not self._is_saving:
            parts = self._parts()
            if parts.has_open_period() or parts.with_unapplied_gradients():
                raise program_error("save() within a step would lose its samples. Call commit()")
        self._saved = copy.deepcopy(self._snapshot())
        self._ledger.open = None

    def restore(self) -> None:
        """Goes back to this rank's last commit that counts."""
        if not _is_elastic():
            self._settle([self._ledger.status(self._parts())])
        self._ledger.open = None
        self._load(copy.deepcopy(self._saved))

    @collective("broadcast")
    def sync(self) -> None:
        """Gives all ranks the state of `root_rank`."""
        self._consolidate()
        broadcast_state(self._snapshot, self._load, self.root_rank)

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions that surviving ranks call in each new generation, before `sync`.

        The state has been restored by then.
        """
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def reset(self) -> None:
        """For subclasses. It runs before the reset callbacks."""

    def _parts(self) -> Parts:
        # A subclass may have attributes that it saves itself.
        return Parts(vars(self))

    def _attributes_of_subclass(self) -> dict[str, Any]:
        ours = {*self._names, *vars(ObjectState), "_ledger", "_saved", "_joins_at_sync"}
        return {name: value for name, value in vars(self).items() if name not in ours}

    def _is_idle(self, unapplied: list[Tensor]) -> bool:
        """Whether the program has made no step and no backward pass since it last asked this."""
        grads: list[Any] = [each.grad for each in unapplied]
        activity = _progress.steps(), len(grads), sum(each._version for each in grads)
        last, self._last_activity = self._last_activity, activity
        return activity == last

    def _settle(self, everyone: list[Status]) -> bool:
        """Returns whether the open commit has turned out to count."""
        counts, snapshot = self._ledger.settle(everyone)
        if snapshot is not None:
            self._saved = snapshot
        self._own_commits += counts
        return counts

    def _commit_whole(self, parts: Parts) -> None:
        missed = self._compare(parts)
        self._save()
        self._saved.update(missed)
        self._ledger.count_whole()
        self._own_commits += 1
        if _is_elastic():
            # Once `commit` has returned on one rank, all ranks hold the commit.
            barrier()

    def _checked_copy(self, parts: Parts) -> Snapshot:
        missed = self._compare(parts)
        return {**copy.deepcopy(self._snapshot()), **missed}

    def _save(self) -> None:
        self._is_saving = True
        try:
            self.save()
        finally:
            self._is_saving = False

    def _compare(self, parts: Parts) -> Snapshot:
        """Fails if the ranks' values differ. Returns those that a join has left behind on any."""
        missed: Snapshot = {}
        if not _is_elastic() or world().size == 1:
            return missed
        snapshot = self._snapshot()
        values = {
            name: value
            for name, (_, value) in snapshot.items()
            # Under local SGD, each rank's scaler follows that rank's own overflows.
            if not (parts.local_steppers and isinstance(getattr(self, name), SCALER))
        }
        work = _progress.work_before_joins(self._joins_at_sync)
        leader, names, has_all = compare({**values, **parts.sampler_settings()}, parts, work)
        if has_all and not names:
            # All ranks have caught up, so earlier joins excuse no later difference.
            self._joins_at_sync = _progress.joins()
        if stale := {name: snapshot[name] for name in names if name in snapshot}:
            collective("broadcast")(broadcast_state)(lambda: stale, missed.update, leader)
        return missed

    def _choose_root(self, function: int, is_recovering: bool) -> bool:
        """Starts an attempt of `function`. Returns whether it goes on from a restored state."""
        parts = self._parts()
        is_open = not is_recovering and parts.has_open_period()
        own = self._ledger.status(
            parts,
            is_recovering,
            has_open_period=is_open,
            function=function,
            has_restored_sampler=any(each._is_restored for each in parts.samplers.values()),
        )
        everyone = _exchange(own)
        if all(each.era == NO_STATE for each in everyone):
            JOB.report_lost_state()
            raise program_error("every rank that held the job's state has been lost")
        self.root_rank = newest_rank(everyone)
        self._settle(everyone)
        if any(each.has_open_period for each in everyone):
            raise program_error(OPEN_PERIOD)
        if own.era == NO_STATE and function != everyone[self.root_rank].function:
            raise program_error(
                "this newcomer has reached the script's first elastic function, but the job is in "
                "another. Put all stages of the training into one, and the stage into the state"
            )
        has_loaded = bool(everyone[self.root_rank].has_restored_sampler)
        return has_loaded or any(each.is_recovering for each in everyone)

    def _sync_with_root(self, is_restored: bool) -> None:
        if type(self).sync is ObjectState.sync or self.root_rank == 0:
            self.sync()
        else:
            check_sync(self.sync, self._attributes_of_subclass, self._parts(), self.root_rank)
        parts = self._parts()
        for sampler in parts.samplers.values():
            sampler._start(is_restored)
        if parts.samplers:
            compare(parts.sampler_settings(), parts, [])
        self._save()
        ObjectState._has_synced = True
        at_sync = parts.watch(parts.with_unapplied_gradients())
        self._ledger = Ledger(SYNCED + (JOB.generation() or 0), at_sync)
        self._joins_at_sync, self._last_activity = _progress.joins(), None

    def _consolidate(self) -> None:
        """A commit has the whole state of a sharded optimizer, because any rank may be lost."""
        for name in self._names:
            if getattr(value := getattr(self, name), "_is_state_split", False):
                value.consolidate_state_dict()

    def _snapshot(self) -> Snapshot:
        self._consolidate()
        values = {name: getattr(self, name) for name in self._names}
        return {
            name: (True, value.state_dict())
            if hasattr(value, "load_state_dict")
            else (False, value)
            for name, value in values.items()
        }

    def _load(self, snapshot: Snapshot) -> None:
        for name, (is_state_dict, value) in snapshot.items():
            if is_state_dict:
                getattr(self, name).load_state_dict(value)
            else:
                setattr(self, name, value)
        # A failed step may have left gradients, which must not be added to the next step's.
        self._parts().clear_gradients()


class TorchState(ObjectState):
    """An `ObjectState` with the attributes `model` and `optimizer`."""

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **values: Any,
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, **values)


def _is_elastic() -> bool:
    """In any other job a commit is each rank's own, and needs no communication."""
    return JOB.generation() is not None


def _exchange(own: Status) -> list[Status]:
    """The status of each rank that has not joined."""
    row = torch.tensor([list(map(int, own))], device="cpu")
    return list(map(Status._make, allgather(row, name="ringfuse.commits").tolist()))
