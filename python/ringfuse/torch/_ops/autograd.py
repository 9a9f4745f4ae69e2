"""Lets gradients flow through the blocking collectives that are not in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._horovod.process_sets import ProcessSet
from .._guard import is_tracing
from .._tensors import Tensors
from .operators import Counts, Operator, rows_of, run_backward


def attach(
    operator: Operator,
    inputs: Tensors,
    results: Tensors,
    counts: Counts,
    process_set: ProcessSet,
    parameters: Sequence[Any] = (),
) -> Tensors:
    """Gives results that have already been computed their place in the graph.

    The results of a traced call have theirs from the operator.
    """
    if torch.is_grad_enabled() and any(it.requires_grad for it in inputs) and not is_tracing():
        arguments = rows_of(inputs), counts, process_set, parameters
        return _Attach.apply(results, (operator, arguments), *inputs)
    return results


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensors, call: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.operator, ctx.arguments = call
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *run_backward(ctx.operator, gradients, *ctx.arguments)
