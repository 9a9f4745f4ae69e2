"""The arithmetic on one parameter's gradient that only some steps need.

The extension calls these methods. `Tensors` in the library's `training::step` explains each.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _native
from .checksum import checksum


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def values_of(grad: Any) -> Tensor:
    """The elements that a dense or sparse gradient stores."""
    return grad._values() if grad.is_sparse else grad


class Gradient(_native.Gradient):
    _excess: Tensor | None = None

    def is_zero(self) -> bool:
        return not values_of(self.grad()).any()

    @torch.no_grad()
    def scale(self, share: float) -> None:
        self.grad().mul_(share)

    def note_excess(self, factor: float | None) -> None:
        self._excess = None if factor is None else self.grad().detach() * factor

    @torch.no_grad()
    def subtract_excess(self) -> None:
        self.grad().sub_(self._excess)
        self._excess = None

    def take_off(self, leaves_zeros: bool) -> None:
        if self.sent is not None and self.grad() is self.sent:
            self.parameter().grad = torch.zeros_like(self.sent) if leaves_zeros else None

    def receive(self, sent: Tensor, result: Tensor, share: float) -> None:
        """Gives the parameter the result, unless it still has `sent` with the result in it."""
        if (parameter := self.parameter()) is None:
            return
        grad = parameter.grad
        if grad is not None and grad is not sent:
            # The tensor that was sent may be the script's own, such as a view of one flat buffer.
            in_place = not any(each.is_sparse or each.requires_grad for each in (result, grad))
            result = result.mul_(share).add_(grad) if in_place else result * share + grad
        if grad is not result:
            parameter.grad = result

    @staticmethod
    def checksum(gradients: list[Any]) -> int:
        return checksum([grad for each in gradients if (grad := each.grad()) is not None])
