"""Makes the collectives of `ringfuse.torch` operators of PyTorch, with gradients, for its graphs.

Only a call that is being traced goes through its operator, since the dispatcher costs microseconds.
In a graph every call is blocking, and the calls keep their order.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._horovod.process_sets import ProcessSet, added, communicator, world
from ..._native import CallOptions
from .._guard import CAN_ORDER_OPERATORS, is_tracing
from .._tensors import Tensors
from .rounds import collective

# For each tensor of a ragged collective, the rows that have come from each rank.
Counts = Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Operator:
    """The operator `ringfuse::<name>`, and `ringfuse::<name>_backward` for its gradients.

    Each of the functions gets the `parameters` after the arguments that are listed here.
    """

    name: str
    # A part of a schema, such as "int root".
    parameters: Sequence[str]
    # Takes the tensors, the call's name and the process set. Returns the results and the counts.
    run: Callable[..., tuple[Tensors, Counts]]
    # Takes the results' gradients, the inputs' rows, the counts and the process set.
    backward: Callable[..., Tensors]
    # Takes an input, this rank's place in the process set, and the set's size. It is None for a
    # ragged collective, whose operator returns the counts as a last tensor.
    result_shape: Callable[[Tensor, int, int], Sequence[int]] | None

    def attach(
        self,
        inputs: Tensors,
        results: Tensors,
        counts: Counts,
        process_set: ProcessSet,
        parameters: Sequence[Any] = (),
    ) -> tuple[Tensors, Counts]:
        """Lets gradients flow through a call that has ended. A traced call needs no help."""
        if torch.is_grad_enabled() and any(it.requires_grad for it in inputs) and not is_tracing():
            call = self, _rows_of(inputs), counts, process_set, parameters
            results = _Attach.apply(results, call, *inputs)
        return results, counts


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensors, call: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.operator, *ctx.arguments = call
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_run_backward(ctx.operator, gradients, *ctx.arguments)


_operators: list[Operator] = []


def define(*fields: Any) -> Operator:
    """Takes the fields of an `Operator`. PyTorch learns of it when a job starts."""
    _operators.append(Operator(*fields))
    return _operators[-1]


def trace(
    operator: str,
    tensors: Tensors,
    name: str | None,
    process_set: ProcessSet,
    parameters: Sequence[Any],
    will_wait: bool,
    in_place: bool = False,
) -> list[Tensor]:
    """Calls an operator. Only a blocking call that is not in place has a gradient."""
    communicator(process_set)
    inputs = list(tensors) if will_wait and not in_place else [each.detach() for each in tensors]
    # The ranks are arguments, so that no graph is used for other ranks than it was made for.
    place = list(process_set.ranks), world().rank
    name = None if name is None else f"{name}"
    results = getattr(torch.ops.ringfuse, operator).default(inputs, name, *place, *parameters)
    if not in_place:
        return results
    # The operators themselves change no input.
    for input, result in zip(inputs, results):
        input.copy_(result)
    return list(tensors)


@functools.cache
def register() -> Any:
    """Tells PyTorch of the operators. They last as long as the result does."""
    library = torch.library.Library("ringfuse", "FRAGMENT")
    for operator in _operators:
        _register(library, operator)
    _add(library, "barrier(int[] ranks) -> ()", _run_barrier, lambda ranks: None)
    return library


def _add(library: Any, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = library.define(schema)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.fx.node.has_side_effect(getattr(torch.ops.ringfuse, name).default)
    if CAN_ORDER_OPERATORS:
        torch.library.register_fake(f"ringfuse::{name}", fake, lib=library)
        library._register_effectful_op(f"ringfuse::{name}", torch.library.EffectType.ORDERED)
    else:
        library.impl(name, _refuse_fake_tensors, "Meta")


def _refuse_fake_tensors(*_: Any) -> None:
    raise RuntimeError(
        "exporting ringfuse's collectives, or calling them on fake tensors, needs PyTorch 2.10 or "
        "later. Older releases could reorder or drop them"
    )


def _process_set(ranks: list[int]) -> ProcessSet:
    for process_set in added.values():
        if process_set.ranks == list(ranks):
            return process_set
    raise ValueError(f"the graph uses the ranks {ranks}, of which there is no process set")


def _run_barrier(ranks: list[int]) -> None:
    communicator(_process_set(ranks)).barrier(CallOptions(will_wait=True)).wait()


def _register(library: Any, operator: Operator) -> None:
    is_ragged, run = operator.result_shape is None, collective(operator.name)(operator.run)

    def kernel(tensors: Tensors, name: str | None, ranks: list[int], _: int, *rest: Any) -> Tensors:
        results, counts = run(tensors, name, _process_set(ranks), *rest)
        return [*results, torch.tensor(counts, device="cpu")] if is_ragged else list(results)

    def fake(tensors: Tensors, name: str | None, ranks: list[int], rank: int, *_: Any) -> Tensors:
        if operator.result_shape is not None:
            place = ranks.index(rank), len(ranks)
            return [each.new_empty(operator.result_shape(each, *place)) for each in tensors]
        new_size = torch.library.get_ctx().new_dynamic_size
        results = [each.new_empty((new_size(), *each.shape[1:])) for each in tensors]
        return [*results, torch.empty(len(tensors), len(ranks), dtype=torch.int64, device="cpu")]

    def backward_kernel(
        gradients: Tensors, rows: list[int], counts: Tensor | None, ranks: list[int], *rest: Any
    ) -> Tensors:
        arguments = gradients, rows, [] if counts is None else counts.tolist()
        results = _run_backward(operator, *arguments, _process_set(ranks), rest)
        return [each.detach().clone(memory_format=torch.contiguous_format) for each in results]

    def backward_fake(gradients: Tensors, rows: list[int], *_: Any) -> Tensors:
        shapes = [(count, *it.shape[1:])[: it.dim()] for it, count in zip(gradients, rows)]
        return [gradient.new_empty(shape) for gradient, shape in zip(gradients, shapes)]

    def schema(name: str, *first: str) -> str:
        return f"{name}({', '.join([*first, *operator.parameters])}) -> Tensor[]"

    name, backward_name = operator.name, f"{operator.name}_backward"
    _add(library, schema(name, "Tensor[] tensors, str? name, int[] ranks, int rank"), kernel, fake)
    first = "Tensor[] gradients, SymInt[] rows, Tensor? counts, int[] ranks"
    _add(library, schema(backward_name, first), backward_kernel, backward_fake)

    class Differentiable(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, arguments: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
            with torch._C._AutoDispatchBelowAutograd():
                results = getattr(torch.ops.ringfuse, name).default(list(tensors), *arguments)
            ctx.save_for_backward(results[-1] if is_ragged else None)
            ctx.rows, ctx.arguments = _rows_of(tensors), (arguments[1], *arguments[3:])
            return tuple(results)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            own = list(gradients[: len(ctx.rows)]), ctx.rows, *ctx.saved_tensors
            return None, *getattr(torch.ops.ringfuse, backward_name).default(*own, *ctx.arguments)

    library.impl(
        name, lambda tensors, *rest: list(Differentiable.apply(rest, *tensors)), "Autograd"
    )


def _rows_of(tensors: Tensors) -> list[int]:
    return [tensor.shape[0] if tensor.dim() else 0 for tensor in tensors]


@collective("backward")
def _run_backward(
    operator: Operator,
    gradients: Tensors,
    rows: list[int],
    counts: Counts,
    process_set: ProcessSet,
    parameters: Sequence[Any],
) -> Tensors:
    """Turns the gradients of a call's results into those of its inputs, by one unnamed call."""
    return operator.backward(gradients, rows, counts, process_set, *parameters)
