"""Follows the steps of this process's optimizers, and what becomes of the gradients at a commit.

A gradient that no step has applied may be the first part of an accumulated one, or a leftover, such
as that of a step which a GradScaler has skipped. Only what the program does next tells which.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import unserializable_hook

from ..._horovod.process_sets import global_process_set
from .._guard import outside_graphs
from .._optim.gradient import parameters_of, values_of

# For each optimizer, by the id of each parameter, the gradient of its last step and its version.
_applied: weakref.WeakKeyDictionary[Any, dict[int, tuple[Any, int]]] = weakref.WeakKeyDictionary()
_watches: weakref.WeakSet[GradientWatch] = weakref.WeakSet()
# How many steps, batches and commits this rank has made between each two joins.
_work: collections.Counter[int] = collections.Counter()
_steps = 0


class Fate(enum.IntEnum):
    """What has become of some gradients. The fate of several ranks' gradients is the greatest."""

    NONE = 0
    CLEARED = 1
    UNDECIDED = 2
    APPLIED = 3


@functools.cache
def follow_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def stepped_optimizers() -> list[Any]:
    return list(_applied)


def steps() -> int:
    return _steps


def joins() -> int:
    """A count that rises at the end of each join, and in each new generation."""
    return global_process_set._epoch


def count_work() -> None:
    _work[joins()] += 1


def work_before_joins(since: int) -> list[int]:
    """The work before each join, newest first. A rank that has missed nothing has the greatest."""
    return [_work[each] for each in reversed(range(since, joins()))]


def look_at_gradients() -> None:
    for watch in _watches:
        watch.look(list(watch._is_kept))


def with_unapplied_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    def is_applied(parameter: Tensor) -> bool:
        noted = (each[id(parameter)] for each in _applied.values() if id(parameter) in each)
        grad: Any = parameter.grad
        return any(tensor() is grad and version == grad._version for tensor, version in noted)

    found = [each for each in parameters if each.grad is not None and not is_applied(each)]
    # All kernels are launched before the first result is waited for.
    return list(itertools.compress(found, [_has_gradient(each) for each in found]))


class GradientWatch:
    """Finds out whether the present gradients of some parameters are cleared before their step.

    A program may write through `.data`, so the values decide. The answers stay on their device
    until `fate` is called. If no hook tells of the parameters' steps, the watch `is_blind`, and
    takes a change of the weights for their step.
    """

    def __init__(self, parameters: list[Tensor], is_blind: bool) -> None:
        self._is_kept: dict[Tensor, Any] = dict.fromkeys(parameters, True)
        self._is_applied: dict[Tensor, Any] = dict.fromkeys(parameters, False)
        self._weights = {each: each.detach().clone() for each in parameters if is_blind}
        for parameter in parameters:
            self._hook(parameter)
        _watches.add(self)

    def fate(self) -> Fate:
        """As of the last look at the gradients."""
        if any(self._is_applied.values()):
            return Fate.APPLIED
        return Fate.UNDECIDED if any(self._is_kept.values()) else Fate.CLEARED

    def look(self, parameters: Iterable[Tensor]) -> None:
        for each in filter(self._is_kept.__contains__, parameters):
            if each in self._weights:
                has_changed = (each.detach() != self._weights[each]).any()
                self._apply(each, has_changed & self._is_kept[each])
            if each.grad is None:
                del self._is_kept[each]
            else:
                self._is_kept[each] = self._is_kept[each] & _has_gradient(each)

    def after_step(self, parameters: list[Tensor]) -> None:
        for each in filter(self._is_kept.__contains__, [*parameters, *self._weights]):
            self._apply(each, self._is_kept.pop(each))

    def _apply(self, parameter: Tensor, is_applied: Any) -> None:
        # This is not in place, because the old answer may be from within `inference_mode`.
        self._is_applied[parameter] = self._is_applied[parameter] | is_applied

    def _hook(self, parameter: Tensor) -> None:
        ours = weakref.ref(self)

        @unserializable_hook
        @outside_graphs
        def before_accumulation(_: Tensor) -> None:
            if watch := ours():
                watch.look([parameter])

        # A GAN may have frozen the parameter for the moment.
        requires_grad, parameter.requires_grad = parameter.requires_grad, True
        weakref.finalize(self, parameter.register_hook(before_accumulation).remove)
        parameter.requires_grad = requires_grad


def _has_gradient(parameter: Tensor) -> Tensor:
    return values_of(parameter.grad).detach().any()


@outside_graphs
def _before_step(optimizer: Any, *_: object) -> None:
    for watch in _watches:
        watch.look(parameters_of(optimizer))


@outside_graphs
def _after_step(optimizer: Any, *_: object) -> None:
    """A closure may clear the gradients within the step, so only now do they count as applied."""
    global _steps
    _steps += 1
    count_work()
    parameters = parameters_of(optimizer)
    for watch in _watches:
        watch.after_step(parameters)
    grads = ((id(each), each.grad) for each in parameters)
    _applied[optimizer] = {at: (weakref.ref(it), it._version) for at, it in grads if it is not None}
