"""One rank's weights and optimizer settings, which must equal those of the other ranks.

The extension decides what is compared at which step, and calls `settings` and the checksums.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ..._native import Verification
from .._tensors import checked
from .checksum import checksum, start_checksum, start_rough_checksum

# A scaler's state takes its turn like one more parameter.
_SCALER = "the state of the GradScaler"
_GRADIENTS = "the gradients of the step before"
_SCALER_STATE = ("_scale", "_growth_tracker")


class Replica:
    def __init__(self, plain: Optimizer, is_verified: bool) -> None:
        self._plain, self._is_verified = plain, is_verified
        self._scaler: Callable[[], Any] = lambda: None
        self.set_parameters([], [])

    def set_parameters(self, parameters: list[Tensor], names: list[str]) -> None:
        self._parameters = parameters
        self.verification = Verification(
            [*names, _SCALER, _GRADIENTS] if self._is_verified else None
        )
        self._wait_for_gpus: Callable[[], int] = lambda: 0
        self._wait_for_gradients: Callable[[], int] | None = None
        self._checksum_of_gradients: int | None = None
        self._versions = self._present_versions()

    def can_check_gradients_later(self) -> bool:
        """That is worth it on a GPU, where a checksum would make the host wait."""
        return self._is_verified and bool(self._parameters) and self._parameters[0].is_cuda

    @torch.no_grad()
    def check_gradients_later(self) -> None:
        """If they differ between the ranks, the next step fails."""
        device, grads = self._parameters[0].device, [each.grad for each in self._parameters]
        dense = [it for it in grads if it is not None and it.device == device and not it.is_sparse]
        if dense:
            self._wait_for_gradients = start_rough_checksum(dense)

    def set_scaler(self, scaler: object) -> None:
        """Ranks that scale their losses differently would average gradients of unequal weight."""
        self._scaler = weakref.ref(scaler)

    def before_step(self) -> None:
        if self._versions != (present := self._present_versions()):
            self._versions = present
            self.verification.note_change()

    def after_steps(self, count: int) -> None:
        self._versions = self._present_versions()
        self.verification.count_steps(count)

    def _present_versions(self) -> list[int]:
        """Loading a model changes all its parameters, so one of them is enough to show it."""
        return list(map(_version, self._parameters[-1:]))

    def settings(self) -> tuple[str, list[str], list[dict[str, Any]]]:
        keys = list(getattr(self._plain, "defaults", None) or ["lr"])
        return type(self._plain).__name__, keys, self._plain.param_groups

    def checksum_of_due(self, indices: list[int], is_restart: bool) -> int:
        """A GPU's part of it is that of the step before, so that the host does not wait."""
        wait_for_earlier = self._wait_for_gpus
        wait_for_gradients, self._wait_for_gradients = self._wait_for_gradients, None
        self._checksum_of_gradients = None
        if wait_for_gradients and not is_restart:
            self._checksum_of_gradients = hash(wait_for_gradients())
        on_host, self._wait_for_gpus = start_checksum(self._readable(indices))
        return hash(
            (on_host, 0 if is_restart else wait_for_earlier(), self._checksum_of_gradients or 0)
        )

    def checksum_of_each(self) -> list[int | None]:
        each = (self._readable([index]) for index in range(len(self._parameters) + 1))
        return [*(checksum(it) if it else None for it in each), self._checksum_of_gradients]

    def _readable(self, indices: list[int]) -> list[Tensor]:
        """An optimizer may list parameters that have no values, such as lazy ones."""
        tensors = []
        for index in indices:
            if index < len(self._parameters):
                tensors.append(_values(self._parameters[index]))
            elif index == len(self._parameters):
                tensors += [getattr(self._scaler(), name, None) for name in _SCALER_STATE]
        return [each for each in tensors if each is not None]


class LocalReplica(Replica):
    def settings(self) -> tuple[str, list[str], list[dict[str, Any]]]:
        """The inner optimizer is each rank's own, and the outer one shows in the weights."""
        return "LocalSGD", [], []


class ShardedReplica(Replica):
    """A sharded step makes the ranks' weights equal, by taking a share of each rank's.

    So a difference must be found before that step, even if the host has to wait for a GPU.
    """

    def before_step(self) -> None:
        """`checksum_of_due` finds the changes."""

    def _present_versions(self) -> list[int]:
        return list(map(_version, self._parameters))

    def checksum_of_due(self, indices: list[int], is_restart: bool) -> int:
        if is_restart:
            super().checksum_of_due([], is_restart)
            return checksum(self._readable(indices))
        changed = 0
        if self._versions != (present := self._present_versions()):
            places = [at for at, old in enumerate(self._versions) if old != present[at]]
            changed = checksum(self._readable(places))
        return hash((changed, super().checksum_of_due(indices, is_restart)))


def _version(parameter: Tensor) -> int:
    try:
        return parameter._version
    except RuntimeError:
        # A tensor that was made in inference mode has none.
        return 0


def _values(parameter: Tensor) -> Tensor | None:
    if type(parameter) is Parameter and (parameter.is_cpu or parameter.is_cuda):
        return parameter
    try:
        return checked(parameter)
    except ValueError:
        return None
