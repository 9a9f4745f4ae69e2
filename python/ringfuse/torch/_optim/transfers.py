"""Starts the collectives that reduce gradients. Each function here returns one that waits."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._job.process_sets import ProcessSet
from .._ops.allreduce import (
    delegate_compression,
    sparse_allreduce_async,
    start_allreduce,
    start_one,
)
from .._ops.rounds import collective
from .gradient import DENSE, Gradient, Owner

Wait = Callable[[], list[Tensor]]


def start(gradients: list[Gradient], layout: int, name: str, process_set: ProcessSet) -> Wait:
    """Starts one collective for a sparse gradient, or for any number of dense ones.

    An error comes from the wait. The other ranks start all their gradients, so this rank must too.
    """
    try:
        return _start(gradients, layout, name, process_set)
    except Exception as error:
        failure = error

    def fail() -> list[Tensor]:
        raise failure

    return fail


@collective("allreduce")
def _start(gradients: list[Gradient], layout: int, name: str, process_set: ProcessSet) -> Wait:
    grads, owner = [_take(gradient, layout) for gradient in gradients], gradients[0].owner
    if layout == DENSE:
        return _start_dense(grads, [], owner, name, process_set)
    [grad] = grads
    if not owner.sparse_as_dense:
        wait = sparse_allreduce_async(grad, name, owner.options.op, process_set)
        return lambda: [wait().coalesce()]
    # SparseAdam updates each row that the gradient lists, even a row of zeros. So a mask of the
    # listed rows travels with the values.
    mask = torch.zeros(grad.shape[:layout], dtype=torch.float32, device=grad.device)
    mask[tuple(grad._indices())] = 1
    wait_for_values = _start_dense([grad.detach().to_dense()], [mask], owner, name, process_set)

    def finish() -> list[Tensor]:
        [dense], indices = wait_for_values(), mask.nonzero().t()
        values = dense[tuple(indices)]
        return [torch.sparse_coo_tensor(indices, values, grad.shape, check_invariants=False)]

    return finish


def _take(gradient: Gradient, layout: int) -> Tensor:
    """The tensor to send, in the agreed layout. It is zeros if this rank has no gradient."""
    parameter = gradient.parameter()
    if not gradient.is_pending:
        gradient.make_local()
    grad = parameter.grad
    if grad is None:
        grad = parameter.grad = _zeros(parameter, layout)
    elif layout == DENSE and grad.is_sparse:
        grad = parameter.grad = grad.to_dense()
    gradient.mark_sent(grad)
    return grad


def _zeros(parameter: Tensor, layout: int) -> Tensor:
    if layout == DENSE:
        return torch.zeros_like(parameter)
    indices = torch.empty((layout, 0), dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty((0, *parameter.shape[layout:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def _start_dense(
    grads: list[Tensor], extra: list[Tensor], owner: Owner, name: str, process_set: ProcessSet
) -> Wait:
    """Reduces all tensors in place. A compressor written in Python does not see `extra`."""
    options, compression = delegate_compression(grads, owner.options, owner.compression)
    sent, contexts = zip(*map(compression.compress, grads))
    if len(sent) + len(extra) == 1:
        operation = start_one(sent[0], name, options, process_set, True, will_wait=False)
    else:
        tensors = [*sent, *extra]
        operation = start_allreduce(tensors, name, options, process_set, True, will_wait=False)

    def finish() -> list[Tensor]:
        operation.wait()
        for grad, reduced, context in zip(grads, sent, contexts):
            result = compression.decompress(reduced, context)
            if result is not grad:
                grad.detach().copy_(result)
        return grads

    return finish
