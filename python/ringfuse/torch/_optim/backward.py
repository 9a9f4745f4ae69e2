"""Autograd hooks that send gradients during a backward pass, and wait for them at its end."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

from .._job.process_sets import ProcessSet, added
from .gradient import Gradient, Owner
from .reducer import reducer_of

# Only these process sets have a bit in `Status.later_sets`.
_ANNOUNCED_SETS = range(63)
_gradients = WeakTensorKeyDictionary()
# The running passes, by the id of autograd's graph task. The task's final callback keeps each
# alive.
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


def known_gradient(parameter: Tensor) -> Gradient | None:
    return _gradients.get(parameter)


def gradient_of(parameter: Tensor) -> Gradient:
    """The parameter's one `Gradient`, which its hooks keep up to date from the first call on."""
    if parameter in _gradients:
        return _gradients[parameter]
    gradient = _gradients[parameter] = Gradient(parameter)

    @unserializable_hook
    @torch._disable_dynamo
    def before(_: Tensor) -> None:
        gradient.before_accumulation()

    @unserializable_hook
    @torch._disable_dynamo
    def after(parameter: Tensor) -> None:
        gradient.after_accumulation(parameter)
        owner = gradient.owner
        if owner.process_set._comm is not None and not owner.is_replaced:
            _running_pass().add(gradient, owner)

    # A lazy module's parameter refuses these calls, although it keeps its hooks once it has a
    # shape.
    with torch._C.DisableTorchFunction():
        if parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex()):
            with _unfrozen(parameter):
                parameter.register_hook(before)
                parameter.register_post_accumulate_grad_hook(after)
    return gradient


@contextlib.contextmanager
def _unfrozen(parameter: Tensor) -> Iterator[None]:
    """PyTorch gives no hook to a frozen parameter, but the program may unfreeze it at any time."""
    requires_grad = parameter.requires_grad
    parameter.requires_grad = True
    try:
        yield
    finally:
        parameter.requires_grad = requires_grad


def _running_pass() -> _Pass:
    task = torch._C._current_graph_task_id()
    running = _passes.get(task)
    if running is None:
        running = _passes[task] = _Pass()
        torch.autograd.Variable._execution_engine.queue_callback(running.end)
    return running


class _Pass:
    """One call of `backward`."""

    def __init__(self) -> None:
        self._computed: set[Gradient] = set()
        self._owners: dict[Owner, None] = {}
        # A gradient is sent only when the next one comes. By then all hooks that the program has
        # put on its parameter have run, and those may change the gradient.
        self._latest: list[Gradient] = []

    def add(self, gradient: Gradient, owner: Owner) -> None:
        ready, self._latest = self._latest, []
        if ready:
            reducer_of(ready[0].owner.process_set).send_early(ready)
        self._computed.add(gradient)
        self._owners[owner] = None
        if owner.is_due() and owner.stepper() is not None:
            group = owner.groups.get(gradient)
            if group is None:
                self._latest = [gradient]
            # A group's first parameter is usually the last to come, so `all` mostly stops at once.
            elif all(each in self._computed or _is_frozen(each) for each in group):
                self._latest = [each for each in group if each in self._computed]

    @torch._disable_dynamo
    def end(self) -> None:
        outer_node = torch._C._current_autograd_node()
        following = [node for node, _ in outer_node.next_functions if node] if outer_node else []
        if following:
            self._continue_before(following)
            return
        # A model whose optimizers are all gone is this rank's own again. Otherwise an optimizer
        # that is gone counts like any other, because another rank may have kept it.
        if all(owner.stepper() is None for owner in self._owners):
            return
        for process_set in {owner.process_set for owner in self._owners}:
            reducer_of(process_set).count_pass()
        due: dict[ProcessSet, list[Owner]] = {}
        for owner in self._owners:
            if owner.is_due():
                due.setdefault(owner.process_set, []).append(owner)
            owner.passes += 1
        _reduce(due)

    def _continue_before(self, nodes: list[Any]) -> None:
        """Makes this pass a part of the pass that has called it, as a reentrant checkpoint does."""

        def merge(_: object) -> None:
            for handle in handles:
                handle.remove()
            outer = _running_pass()
            outer._computed |= self._computed
            outer._owners.update(self._owners)

        handles = [node.register_prehook(merge) for node in nodes]


def _is_frozen(gradient: Gradient) -> bool:
    parameter = gradient.parameter()
    return parameter is None or not parameter.requires_grad


def _reduce(due: dict[ProcessSet, list[Owner]]) -> None:
    """Goes through the process sets in the order of their ids.

    A rank's pass may not have reached the parameters of a set at all, such as an expert that got no
    input. The rank then hears of that set from the others, in its exchange on an earlier set.
    """
    ids = {process_set.process_set_id for process_set in due}
    announced = sum(1 << number for number in ids if number in _ANNOUNCED_SETS and number)
    for number, process_set in sorted(added.items()):
        is_announced = number in _ANNOUNCED_SETS and announced >> number & 1
        if process_set._comm is not None and (number in ids or is_announced):
            announced = reducer_of(process_set).finish_backward(due.get(process_set, []), announced)
