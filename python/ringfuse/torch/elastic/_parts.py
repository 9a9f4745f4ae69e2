"""The models, optimizers and samplers among the values of a state."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .._optim.gradient import parameters_of
from .._optim.local_sgd import LocalStepper
from .._optim.wrapper import runs_step_hooks, stepper_of
from ._progress import (
    GradientWatch,
    stepped_optimizers,
    with_unapplied_gradients,
)
from ._sampler import ElasticSampler

# Before release 2.3, PyTorch has the class only for CUDA.
SCALER = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


class Parts:
    """It looks into values that have a `state_dict`, such as a scheduler or a trainer."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.modules: list[Module] = []
        self.optimizers: list[Optimizer] = []
        self.samplers: dict[str, ElasticSampler] = {}
        self._seen: set[int] = set()
        for name, value in values.items():
            self._add(name, value)
        of_modules = {each for module in self.modules for each in module.parameters()}
        own = of_modules.union(*map(parameters_of, self.optimizers))
        # An optimizer that has no state of its own may have been left out of the state.
        known: list[Any] = [*self.optimizers, *stepper_of, *stepped_optimizers()]
        known = [each for each in known if not own.isdisjoint(parameters_of(each))]
        stepped = own & set[Tensor]().union(*map(parameters_of, known))
        # The program may update the weights itself, or through an optimizer of copies of them.
        is_by_hand = bool(of_modules) and of_modules.isdisjoint(stepped)
        self._trained = own if is_by_hand else stepped
        plain = [stepper_of[each].plain if each in stepper_of else each for each in known]
        self._is_blind = is_by_hand or not all(map(runs_step_hooks, plain))
        self.steppers = list({stepper_of[each] for each in known if each in stepper_of})
        self.local_steppers = [each for each in self.steppers if isinstance(each, LocalStepper)]

    def has_open_period(self) -> bool:
        return any(each.has_open_period() for each in self.local_steppers)

    def with_unapplied_gradients(self) -> list[Tensor]:
        return with_unapplied_gradients(self._trained)

    def watch(self, parameters: list[Tensor]) -> GradientWatch | None:
        return GradientWatch(parameters, self._is_blind) if parameters else None

    def sampler_settings(self) -> dict[str, Any]:
        """What decides the order of the samples, but is in no sampler's `state_dict`."""
        return {
            f"{name}.{key}": len(sampler.dataset) if key == "dataset" else getattr(sampler, key)
            for name, sampler in self.samplers.items()
            for key in ("dataset", "shuffle", "seed", "pad")
        }

    def clear_gradients(self) -> None:
        # A distributed optimizer comes first, because it may have gradients in flight.
        for holder in [*self.optimizers, *self.modules]:
            holder.zero_grad()

    def _add(self, name: str, value: Any) -> None:
        if not hasattr(value, "load_state_dict") or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Module):
            self.modules.append(value)
        elif isinstance(value, Optimizer):
            self.optimizers.append(value)
        elif isinstance(value, ElasticSampler):
            self.samplers[name] = value
        else:
            for key, inner in getattr(value, "__dict__", {}).items():
                self._add(f"{name}.{key}", inner)


def reset_scalers() -> None:
    """A scaler whose step has failed would take the next step's gradients to be unscaled already.

    That mark is not in its `state_dict`, and the scaler need not be in the state.
    """
    for each in gc.get_objects():
        if issubclass(type(each), SCALER):
            getattr(each, "_per_optimizer_states", {}).clear()
