"""What an elastic job commits, restores and syncs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from ..._errors import program_error
from ..._horovod.job import JOB
from ..._native import confirm
from .._ops.allgather import allgather
from .._ops.allreduce import allreduce_
from .._ops.objects import broadcast_state
from .._ops.reduction import Max
from .._ops.rounds import collective

# The values of `_era`. A process that enters a running job has no state. A founder, which is one of
# the job's first processes, has the initial state. After a sync, the era is _SYNCED plus the
# generation.
_NO_STATE, _INITIAL, _SYNCED = range(3)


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
    # How often this process has called `commit`.
    _own_commits = 0

    def __init__(self, bcast_object: object = None, get_rank: object = None, **values: Any) -> None:
        if taken := [name for name in values if hasattr(type(self), name) or name[0] == "_"]:
            raise ValueError(f"{taken} cannot be the names of values in a state")
        vars(self).update(values)
        self._names = list(values)
        self._reset_callbacks: list[Callable[[], object]] = []
        # The rank with the greatest pair of `_era` and `_commits` has the newest commit.
        self._era = _INITIAL if JOB.is_founder() or ObjectState._has_synced else _NO_STATE
        self._commits = 0
        ObjectState.save(self)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def commit(self) -> None:
        """Saves the state in memory and admits newcomers. All ranks call it at the same point."""
        # An operation on a GPU that fails after `synchronize` has left undefined values.
        confirm()
        self.save()
        self._commits += 1
        # A rank misses commits while it has joined, so all ranks take the highest count.
        self._commits, are_waiting = self._exchange_status()
        self._own_commits += 1
        if are_waiting:
            raise HostsUpdatedInterrupt

    def check_host_updates(self) -> None:
        """Like `commit`, but it saves only if there are newcomers."""
        commits, are_waiting = self._exchange_status()
        if are_waiting:
            confirm()
            self.save()
            self._commits = commits + 1
            raise HostsUpdatedInterrupt

    def save(self) -> None:
        self._consolidate()
        self._saved = copy.deepcopy(self._snapshot())

    def restore(self) -> None:
        """Goes back to this rank's last commit."""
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

    def _exchange_status(self) -> list[int]:
        """The most commits that a rank has counted, and whether any knows of newcomers."""
        status = torch.tensor([self._commits, JOB.has_newcomers()], device="cpu")
        if JOB.generation() is not None:
            allreduce_(status, name="ringfuse.commit", op=Max)
        return status.tolist()

    def _choose_root(self) -> None:
        own = torch.tensor([[self._era, self._commits]], device="cpu")
        versions = allgather(own, name="ringfuse.commits").tolist()
        if max(versions)[0] == _NO_STATE:
            raise program_error("every rank that held the job's state has been lost")
        self.root_rank = versions.index(max(versions))

    def _sync_with_root(self) -> None:
        self.sync()
        self.save()
        ObjectState._has_synced = True
        self._era, self._commits = _SYNCED + (JOB.generation() or 0), 0

    def _consolidate(self) -> None:
        """A commit has the whole state of a sharded optimizer, because any rank may be lost."""
        for name in self._names:
            if getattr(value := getattr(self, name), "_is_state_split", False):
                value.consolidate_state_dict()

    def _snapshot(self) -> dict[str, tuple[bool, Any]]:
        """For each name, either True and the value's `state_dict`, or False and the value."""
        values = {name: getattr(self, name) for name in self._names}
        return {
            name: (True, value.state_dict())
            if hasattr(value, "load_state_dict")
            else (False, value)
            for name, value in values.items()
        }

    def _load(self, snapshot: dict[str, tuple[bool, Any]]) -> None:
        for name, (is_state_dict, value) in snapshot.items():
            if not is_state_dict:
                setattr(self, name, value)
                continue
            holder = getattr(self, name)
            holder.load_state_dict(value)
            # A failed step may have left gradients, which must not be added to the next step's.
            if isinstance(holder, (torch.nn.Module, torch.optim.Optimizer)):
                holder.zero_grad()


class TorchState(ObjectState):
    """An `ObjectState` with the attributes `model` and `optimizer`."""

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **values: Any,
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, **values)
