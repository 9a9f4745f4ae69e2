"""Starts the collectives that reduce gradients, when the extension says so."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._horovod.process_sets import ProcessSet
from ..._native import ReduceOptions
from .._compression import Compression, Compressor
from .._ops.allreduce import (
    delegate_compression,
    sparse_allreduce_async,
    start_allreduce,
    start_one,
)
from .._ops.reduction import Reduction
from .._ops.rounds import collective
from .._tensors import Tensors
from .gradient import Gradient

Wait = Callable[[], list[Tensor]]


@dataclasses.dataclass
class Reducer:
    """How one optimizer's tensors travel. It outlives the optimizer, and keeps no tensor alive."""

    process_set: ProcessSet
    reduction: Reduction
    compression: Compressor = Compression.none
    sparse_as_dense: bool = False
    # Gives the optimizer's `Stepper`, or None once the program has dropped the optimizer.
    stepper: Callable[[], Any] = lambda: None

    def plain_options(self) -> ReduceOptions | None:
        """With these, the extension sends a plain gradient by itself. None if Python compresses."""
        reduction, compression = delegate_compression([], self.reduction, self.compression)
        return reduction.options if compression is Compression.none else None

    @collective("allreduce")
    def start(
        self, gradients: list[Any], sparse_dimensions: int | None, name: str, process_set: Any
    ) -> Wait:
        """Starts one collective for a sparse gradient, or for any number of dense ones."""
        grads, sent = zip(*[_take(gradient, sparse_dimensions) for gradient in gradients])
        if sparse_dimensions is None:
            return self.start_dense(sent, [], name, process_set, into=grads)
        [grad] = grads
        if not self.sparse_as_dense:
            wait = sparse_allreduce_async(grad, name, self.reduction.op, process_set)
            return lambda: [wait().coalesce()]
        # SparseAdam updates each row that the gradient lists, even a row of zeros. So a mask of the
        # listed rows travels with the values.
        mask = torch.zeros(grad.shape[:sparse_dimensions], dtype=torch.float32, device=grad.device)
        mask[tuple(grad._indices())] = 1
        wait_for_values = self.start_dense([grad.detach().to_dense()], [mask], name, process_set)

        def finish() -> list[Tensor]:
            [dense], indices = wait_for_values(), mask.nonzero().t()
            values = dense[tuple(indices)]
            return [torch.sparse_coo_tensor(indices, values, grad.shape, check_invariants=False)]

        return finish

    def start_dense(
        self,
        tensors: Tensors,
        extra: Tensors,
        name: str,
        process_set: ProcessSet,
        into: Tensors | None = None,
    ) -> Wait:
        """Reduces all tensors in place, and perhaps copies the results `into` others.

        A compressor written in Python does not see `extra`.
        """
        targets = list(into or tensors)
        reduction, compression = delegate_compression(tensors, self.reduction, self.compression)
        sent, contexts = zip(*map(compression.compress, tensors))
        if len(sent) + len(extra) == 1:
            call = start_one(sent[0], name, reduction, process_set, True, will_wait=False)
        else:
            call = start_allreduce([*sent, *extra], name, reduction, process_set, True, False)

        def finish() -> list[Tensor]:
            call.wait()
            for tensor, reduced, context in zip(targets, sent, contexts):
                result = compression.decompress(reduced, context)
                if result is not tensor:
                    tensor.detach().copy_(result)
            return targets

        return finish


def _take(gradient: Gradient, sparse_dimensions: int | None) -> tuple[Tensor, Tensor]:
    """The gradient in the agreed layout, or zeros if this rank has none, and the tensor to send."""
    parameter = gradient.parameter()
    if parameter.grad is None:
        parameter.grad = _zeros(parameter, sparse_dimensions)
    elif sparse_dimensions is None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return gradient.take()


def _zeros(parameter: Tensor, sparse_dimensions: int | None) -> Tensor:
    if sparse_dimensions is None:
        return torch.zeros_like(parameter)
    indices = torch.empty((sparse_dimensions, 0), dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty((0, *parameter.shape[sparse_dimensions:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
