"""One rank's weights and optimizer settings, which must equal those of the other ranks.

The extension decides what is compared at which step, and calls `settings` and the checksums.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ..._native import Verification
from .._tensors import checked
from .checksum import checksum, start_checksum

# A scaler's state takes its turn like one more parameter.
_SCALER = "the state of the GradScaler"
_SCALER_STATE = ("_scale", "_growth_tracker")


class Replica:
    def __init__(self, plain: Optimizer, is_verified: bool) -> None:
        self._plain, self._is_verified = plain, is_verified
        self._scaler: Callable[[], Any] = lambda: None
        self.set_parameters([], [])

    def set_parameters(self, parameters: list[Tensor], names: list[str]) -> None:
        self._parameters = parameters
        self.verification = Verification([*names, _SCALER] if self._is_verified else None)
        self._wait_for_gpus: Callable[[], int] = lambda: 0
        self._version = self._present_version()

    def set_scaler(self, scaler: object) -> None:
        """Ranks that scale their losses differently would average gradients of unequal weight."""
        self._scaler = weakref.ref(scaler)

    def before_step(self) -> None:
        if self._version != self._present_version():
            self._version = self._present_version()
            self.verification.note_change()

    def after_steps(self, count: int) -> None:
        self._version = self._present_version()
        self.verification.count_steps(count)

    def _present_version(self) -> int:
        """Loading a model changes all its parameters, so one of them is enough to show it."""
        last = self._parameters[-1:]
        return last[0]._version if last and not _is_inference(last[0]) else 0

    def settings(self) -> tuple[str, list[str], list[dict[str, Any]]]:
        keys = list(getattr(self._plain, "defaults", None) or ["lr"])
        return type(self._plain).__name__, keys, self._plain.param_groups

    def checksum_of_due(self, indices: list[int], is_restart: bool) -> int:
        """A GPU's part of it is that of the step before, so that the host does not wait."""
        wait_for_earlier = self._wait_for_gpus
        on_host, self._wait_for_gpus = start_checksum(self._readable(indices))
        return hash((on_host, 0 if is_restart else wait_for_earlier()))

    def checksum_of_each(self) -> list[int]:
        return [checksum(self._readable([index])) for index in range(len(self._parameters) + 1)]

    def _readable(self, indices: list[int]) -> list[Tensor]:
        """An optimizer may list parameters that have no values, such as lazy ones."""
        tensors = []
        for index in indices:
            if index < len(self._parameters):
                tensors.append(_values(self._parameters[index]))
            else:
                tensors += [getattr(self._scaler(), name, None) for name in _SCALER_STATE]
        return [each for each in tensors if each is not None]


def _is_inference(parameter: Tensor) -> bool:
    return type(parameter) is Parameter and parameter.is_inference()


def _values(parameter: Tensor) -> Tensor | None:
    if type(parameter) is Parameter and (parameter.is_cpu or parameter.is_cuda):
        return parameter
    try:
        return checked(parameter)
    except ValueError:
        return None
