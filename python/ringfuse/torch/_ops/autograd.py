"""Lets gradients flow through the blocking collectives that are not in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.guard import collective
from .._runtime.process_sets import ProcessSet
from .._runtime.tensors import Tensors

# Turns the gradients of a call's results into those of its inputs, with one unnamed collective.
Backward = Callable[[Tensors], Tensors]


def attach(
    inputs: Tensors, results: Tensors, process_set: ProcessSet, backward: Backward
) -> Tensors:
    """Gives results that have already been computed their place in the graph."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _Attach.apply(results, (backward, process_set), *inputs)
    return results


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensors, arguments: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.arguments = arguments
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_run_backward(gradients, *ctx.arguments)


@collective("backward")
def _run_backward(gradients: Tensors, backward: Backward, process_set: ProcessSet) -> Tensors:
    return backward(gradients)
