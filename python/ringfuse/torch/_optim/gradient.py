"""What this rank knows about one parameter's gradient.

A gradient is *local* if it holds something that the other ranks have not seen, and *reduced* once
all ranks have got the same value for it. This state belongs to the parameter and not to an
optimizer. So a gradient is reduced once, however many optimizers have its parameter.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from .._compression import Compression, Compressor
from .._job.process_sets import ProcessSet
from .._ops.reduction import UNSCALED, Average, Reduction

# The layout of a gradient. The layout of a sparse gradient is its number of sparse dimensions.
# Ranks use the greatest of their layouts, because the sum of a sparse and a dense tensor is dense.
ABSENT, DENSE = 0, 255


@dataclasses.dataclass(eq=False)
class Owner:
    """One optimizer's settings. They outlive the optimizer, and keep no tensor alive."""

    process_set: ProcessSet
    reduces_gradients: bool = False
    options: Reduction = UNSCALED[Average]
    compression: Compressor = Compression.none
    passes_per_step: int = 1
    sparse_as_dense: bool = False
    needs_sparse: bool = False
    # Gives the optimizer's `Stepper`, or None once the program has dropped the optimizer.
    stepper: Callable[[], Any] = lambda: None
    gradients: list[Gradient] = dataclasses.field(default_factory=list)
    groups: dict[Gradient, list[Gradient]] = dataclasses.field(default_factory=dict)
    # The backward passes that have ended since the last `step` or `zero_grad`.
    passes: int = 0
    has_stepped: bool = False
    # Whether a new optimizer has taken over from this one, which has not been used since.
    is_replaced: bool = False

    def is_due(self) -> bool:
        """Whether the gradients are reduced at the end of the backward pass that is running."""
        has_peers = len(self.process_set.ranks) > 1
        return self.reduces_gradients and has_peers and self.passes + 1 >= self.passes_per_step


class Gradient:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter: Callable[[], Any] = TensorWeakRef(parameter)
        self._owners: list[Owner] = []
        # Whether autograd has added to the gradient since it was last sent.
        self.is_pending = False
        # How many reductions have gone into the gradient since it was last cleared or applied.
        self.reductions = 0
        # Whether an exchange since then has made the gradient reduced, or has found it so.
        self.is_in_step = False
        # The reduced tensor, and its version. PyTorch raises a version at each change in place.
        self._reduced: tuple[weakref.ref[Tensor], int] | None = None
        # If each rank sends this multiple of a reduced gradient, the reduction gives the gradient
        # back. For a Sum over 4 ranks it is 1/4.
        self._share = 1.0
        self._excess: Tensor | None = None
        # The tensor that is in flight, which nothing but the engine may touch.
        self.sent: Tensor | None = None
        self.is_discarded = self._is_taken_off = False
        # Whether one backward pass has ever added to the gradient twice, as it does for a layer in
        # two checkpointed segments. The first part is then not worth sending early.
        self.comes_in_parts = False

    @property
    def owner(self) -> Owner:
        """The optimizer that was made or used last, among those that the program still has."""
        for owner in reversed(self._owners):
            if owner.stepper() is not None:
                return owner
        return self._owners[-1]

    def replace_owners(self) -> None:
        """Says that the program has made a new optimizer for the parameter, for its next stage."""
        for owner in self._owners:
            owner.is_replaced = owner.has_stepped

    def assign_to(self, owner: Owner) -> None:
        if not self._owners or self._owners[-1] is not owner:
            others = (each for each in self._owners if each is not owner and each.stepper())
            self._owners = [*others, owner]

    def is_changed(self, grad: Tensor) -> bool:
        """Whether the program has changed or replaced the tensor that was reduced or applied."""
        reduced = self._reduced
        return reduced is None or reduced[0]() is not grad or reduced[1] != grad._version

    def _is_reduced(self, grad: Tensor) -> bool:
        """A change before the step, such as clipping, works on the reduced gradient. After the
        step, a change starts a new gradient."""
        return not self.is_pending and (self.is_in_step or not self.is_changed(grad))

    def local_layout(self) -> int:
        """The layout of what this rank has to send. It is ABSENT unless the gradient is local."""
        parameter = self.parameter()
        grad = self.sent if self.sent is not None or parameter is None else parameter.grad
        if grad is None:
            return ABSENT
        is_local = self.is_pending or (parameter.requires_grad and not self._is_reduced(grad))
        if self.sent is None and not is_local:
            return ABSENT
        owner = self.owner
        stays_sparse = grad.is_sparse and (owner.needs_sparse or not owner.sparse_as_dense)
        return max(grad.sparse_dim(), 1) if stays_sparse else DENSE

    def before_accumulation(self) -> None:
        """This also runs for `torch.autograd.grad`, so it must leave the gradient's value alone."""
        parameter, self._excess = self.parameter(), None
        if self.sent is not None:
            self.check_if_discarded()
            self.comes_in_parts = self._is_taken_off = True
            if parameter.grad is self.sent:
                parameter.grad = None
        elif parameter.grad is None:
            self.forget()
        elif self._share != 1 and self._is_reduced(parameter.grad):
            self._excess = parameter.grad.detach() * (1 - self._share)

    def after_accumulation(self, parameter: Tensor) -> None:
        if self._excess is not None:
            with torch.no_grad():
                parameter.grad -= self._excess
        self.is_pending, self._excess = True, None

    def keep(self) -> None:
        """Says that an exchange has found nothing to send, as for a gradient of the last step."""
        if not self.is_in_step and self._reduced is not None:
            grad = getattr(self.parameter(), "grad", None)
            self.is_in_step = grad is not None and not self.is_changed(grad)

    def make_local(self) -> None:
        """Prepares the gradient for one more reduction, to which only other ranks may add."""
        parameter = self.parameter()
        if parameter.grad is None:
            self.forget()
            return
        if self._share != 1 and self._is_reduced(parameter.grad):
            with torch.no_grad():
                parameter.grad *= self._share
        self.is_pending = True

    def mark_sent(self, grad: Tensor) -> None:
        self.sent, self.is_pending = grad, False

    def check_if_discarded(self) -> None:
        """After a backward pass has failed, the program may clear a gradient that is in flight."""
        parameter = self.parameter()
        if parameter is None or (
            parameter.grad is None and (self.is_pending or not self._is_taken_off)
        ):
            self.is_discarded, self.is_pending = True, False

    def receive(self, result: Tensor | None, share: float) -> None:
        """Ends the flight. `result` is None if the reduction has failed."""
        parameter, sent, is_discarded = self.parameter(), self.sent, self.is_discarded
        self.sent, self.is_discarded, self._is_taken_off = None, False, False
        if is_discarded or parameter is None or sent is None:
            return
        later = None if parameter.grad is sent else parameter.grad
        if result is None:
            result, share, self.is_pending = sent, 1.0, True
        if later is not None:
            parameter.grad = result * share + later
        elif parameter.grad is not result:
            parameter.grad = result
        self.reductions, self.is_in_step, self._share = self.reductions + 1, True, share

    def note_version(self) -> None:
        parameter = self.parameter()
        grad = None if parameter is None else parameter.grad
        self._reduced = None if grad is None else (weakref.ref(grad), grad._version)

    def mark_applied(self) -> None:
        if self._reduced is not None:
            self.note_version()
        self.start_step()

    def start_step(self) -> None:
        self.reductions, self.is_in_step = 0, False

    def clear(self) -> None:
        """Says that the optimizer is about to zero the gradient."""
        if self.sent is not None:
            self.is_discarded = True
            if self.parameter().grad is self.sent:
                self.parameter().grad = torch.zeros_like(self.sent)
        self.forget()

    def forget(self) -> None:
        self.is_pending, self._reduced = False, None
        self.start_step()
