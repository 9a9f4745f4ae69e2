"""Ends an epoch in which the ranks have had different numbers of batches."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from .._ops.objects import broadcast_state
from .._ops.rounds import collective
from .join import join
from .local_sgd import LocalStepper
from .wrapper import Wrapper, stepper_of


def join_and_sync(*holders: Any) -> int:
    """Joins, and then gives all ranks the state of the rank with the newest weights.

    `holders` are models, optimizers, and anything else with `state_dict` and `load_state_dict`. A
    `LocalSGD` optimizer first contributes the steps of its unfinished period, and each rank keeps
    its own state of the inner optimizer, or of a sharded one. The result is that of `join`.
    """
    local = [holder._ringfuse for holder in holders if _is_local_sgd(holder)]
    local = [stepper for stepper in local if stepper.is_member]
    others = [_Options(holder) if _has_own_state(holder) else holder for holder in holders]
    if len({(each.process_set, each.name()) for each in local}) < len(local):
        raise ValueError("two LocalSGD optimizers have the same shapes. Give each of them a name")

    _check_no_period_is_left_out(holders, local)

    def load(states: list[Any]) -> None:
        for holder, state in zip(others, states):
            holder.load_state_dict(state)

    # These are not waited for before the join, since the other ranks may need this rank to have
    # joined before they can finish their period.
    outer_steps = [stepper.start_outer_step() for stepper in local if stepper.period.local_steps]
    last = join()
    for finish in outer_steps:
        finish()
    for stepper in local:
        stepper.catch_up()
    # The round is owed only after the join, so this function itself is not decorated.
    guarded = collective("broadcast")(broadcast_state)
    guarded(lambda: [holder.state_dict() for holder in others], load, last)
    return last


def _check_no_period_is_left_out(holders: tuple[Any, ...], listed: list[LocalStepper]) -> None:
    """The newest rank's model would replace the other ranks' local steps."""
    synced = {each for it in holders if isinstance(it, Module) for each in it.parameters()}
    for stepper in list(stepper_of.values()):
        is_open = isinstance(stepper, LocalStepper) and stepper.has_open_period()
        if is_open and stepper not in listed and not synced.isdisjoint(stepper.parameters):
            raise ValueError("a period of LocalSGD is under way. Pass that optimizer too")


class _Options:
    """An optimizer's options, such as its learning rate, which must agree with its scheduler."""

    def __init__(self, optimizer: Any) -> None:
        self._groups = optimizer.param_groups

    def state_dict(self) -> list[dict[str, Any]]:
        return [{**group, "params": None} for group in self._groups]

    def load_state_dict(self, saved: list[dict[str, Any]]) -> None:
        for group, options in zip(self._groups, saved):
            group.update(options, params=group["params"])


def _is_local_sgd(holder: object) -> bool:
    return isinstance(holder, Wrapper) and isinstance(holder._ringfuse, LocalStepper)


def _has_own_state(holder: object) -> bool:
    return _is_local_sgd(holder) or hasattr(holder, "_is_state_split")
