"""The tensors of one parameter's gradient.

The extension calls these methods. `Tensors` in the library's `training::step` explains each.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from ..._native import GradientView
from .checksum import checksum
from .sharing import unshare_gradient


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def values_of(grad: Any) -> Tensor:
    """The elements that a dense or sparse gradient stores."""
    return grad._values() if grad.is_sparse else grad


class Gradient:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter: Callable[[], Any] = TensorWeakRef(parameter)
        # The tensor that is in flight, which nothing but the engine may touch.
        self.sent: Tensor | None = None
        # Whether autograd has last found no gradient to add to.
        self.was_absent = False
        # The tensor that it has then made, until `unshare` has looked at that.
        self.made_by_autograd: Callable[[], Tensor | None] | None = None
        self._excess: Tensor | None = None
        # The reduced tensor, and its version. PyTorch raises a version at each change in place.
        self._reduced: Callable[[], Tensor | None] = lambda: None
        self._version = 0

    def grad(self) -> Any:
        return getattr(self.parameter(), "grad", None)

    def look(self) -> GradientView | None:
        if (grad := self.grad()) is None:
            return None
        is_changed = self._reduced() is not grad or self._version != grad._version
        return GradientView(grad.sparse_dim() if grad.is_sparse else None, is_changed)

    def is_frozen(self) -> bool:
        return not getattr(self.parameter(), "requires_grad", False)

    def is_zero(self) -> bool:
        return not values_of(self.grad()).any()

    def unshare(self) -> bool:
        """Gives a gradient that autograd has made its own memory. False for any other gradient."""
        made, self.made_by_autograd = self.made_by_autograd, None
        is_new = made is not None and (grad := made()) is not None and grad is self.grad()
        if is_new:
            unshare_gradient(self.parameter())
        return is_new

    def note_version(self) -> None:
        if self.made_by_autograd:
            self.unshare()
        if (grad := self.grad()) is not None:
            self._reduced, self._version = weakref.ref(grad), grad._version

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

    def receive(self, result: Tensor | None, share: float | None) -> None:
        """`result` is None if the reduction has failed, and `share` if it is to be discarded."""
        parameter, sent = self.parameter(), self.sent
        self.sent = None
        if share is None or parameter is None or sent is None:
            return
        result, grad = sent if result is None else result, parameter.grad
        if grad is not None and grad is not sent:
            # The tensor that was sent may be the script's own, such as a view of one flat buffer.
            is_plain = not any(each.is_sparse or each.requires_grad for each in (result, grad))
            result = result.mul_(share).add_(grad) if is_plain else result * share + grad
        if grad is not result:
            parameter.grad = result

    @staticmethod
    def checksum(gradients: list[Any]) -> int:
        return checksum([grad for each in gradients if (grad := each.grad()) is not None])
