"""What an elastic job commits, restores and syncs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from ..._native import Job
from .._blocking import allgather, allreduce_
from .._errors import failure
from .._objects import broadcast_state
from .._process_sets import world
from .._reduction import Max

_NO_STATE, _INITIAL, _SYNCED = range(3)


class HostsUpdatedInterrupt(RuntimeError):
    """Processes wait to be admitted. `run` catches this."""


class ObjectState:
    """Each keyword becomes an attribute that is committed, restored and synced.

    A value with `state_dict` and `load_state_dict`, such as a model, a scheduler or a sampler, is
    restored in place. Any other is replaced by a copy, and must be picklable. Horovod's
    `bcast_object` and `get_rank` are not needed.
    """

    root_rank = 0
    """Whose state `sync` spreads: a rank with the newest commit. Rank 0 may be a newcomer."""

    # Whether this process has held the job's state, after which it counts as a founder does.
    _has_synced = False

    def __init__(self, bcast_object: object = None, get_rank: object = None, **values: Any) -> None:
        if taken := [name for name in values if hasattr(type(self), name) or name[0] == "_"]:
            raise ValueError(f"{taken} cannot be the names of values in a state")
        vars(self).update(values)
        self._names = list(values)
        self._reset_callbacks: list[Callable[[], object]] = []
        # Later commits have higher numbers. From _SYNCED on, the era counts generations.
        self._era = _INITIAL if Job.is_founder() or ObjectState._has_synced else _NO_STATE
        self._commits = 0
        ObjectState.save(self)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def commit(self) -> None:
        """Saves the state in memory and admits newcomers. All ranks call it at the same point."""
        self.save()
        self._commits += 1
        # A rank that was joined has missed commits, and catches up in the count here.
        self._commits, are_waiting = self._compare()
        if are_waiting:
            raise HostsUpdatedInterrupt

    def check_host_updates(self) -> None:
        """Like `commit`, but it saves only if there are newcomers."""
        commits, are_waiting = self._compare()
        if are_waiting:
            self.save()
            self._commits = commits + 1
            raise HostsUpdatedInterrupt

    def save(self) -> None:
        self._saved = copy.deepcopy(self._snapshot())

    def restore(self) -> None:
        """Goes back to this rank's last commit."""
        self._load(copy.deepcopy(self._saved))

    def sync(self) -> None:
        """Gives all ranks the state of `root_rank`."""
        is_root = world().rank == self.root_rank
        snapshot = broadcast_state(self._snapshot() if is_root else None, self.root_rank)
        if not is_root:
            self._load(snapshot)

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run on the survivors in each new generation, after `restore` and before `sync`."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def reset(self) -> None:
        """For subclasses. It runs before the reset callbacks."""

    def _compare(self) -> list[int]:
        """The most commits that a rank has counted, and whether any knows of newcomers."""
        news = torch.tensor([self._commits, Job.has_newcomers()], device="cpu")
        if Job.generation() is not None:
            allreduce_(news, name="ringfuse.commit", op=Max)
        return news.tolist()

    def _find_newest(self) -> None:
        own = torch.tensor([[self._era, self._commits]], device="cpu")
        versions = allgather(own, name="ringfuse.commits").tolist()
        if max(versions)[0] == _NO_STATE:
            raise failure("every rank that held the job's state has been lost")
        self.root_rank = versions.index(max(versions))

    def _take_newest(self) -> None:
        self.sync()
        self.save()
        ObjectState._has_synced = True
        self._era, self._commits = _SYNCED + (Job.generation() or 0), 0

    def _snapshot(self) -> dict[str, tuple[bool, Any]]:
        """Each value, or its `state_dict` and True."""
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
            # What a failed step has left of its gradients must not be added to the next one's.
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
