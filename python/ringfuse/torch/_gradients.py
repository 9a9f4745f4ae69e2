"""The reduction of an optimizer's gradients, which starts during the backward pass."""

from __future__ import annotations

import collections
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ._blocking import allreduce_
from ._compression import Compressor
from ._group import Group
from ._process_sets import ProcessSet, group_of
from ._reduction import Max, Reduction, sparse_allreduce_async, start_allreduce, start_one

# What a rank has of a gradient. A sparse one is DENSE plus its number of sparse dimensions.
ABSENT, DENSE = 0, 1
# A parameter's hook belongs to the newest optimizer that has it.
_hooks = WeakTensorKeyDictionary()


@dataclasses.dataclass
class Plan:
    """What `DistributedOptimizer` was given."""

    prefix: str
    names: dict[Tensor, str]
    groups: list[list[Tensor]]
    how: Reduction
    compression: Compressor
    passes: int
    sparse_as_dense: bool
    process_set: ProcessSet


class Gradients:
    """A *unit* is a parameter, or a group of them that is reduced together."""

    def __init__(self, plan: Plan, parameters: list[Tensor]) -> None:
        self.plan = plan
        self.is_reduced = False
        self._group = group_of(plan.process_set)
        self._units = {member: members for members in plan.groups for member in members}
        self._passes: collections.Counter[Tensor] = collections.Counter()
        # For each unit in flight, by its first parameter, what ends its reduction.
        self._in_flight: dict[Tensor, list[Callable[[], None]]] = {}
        self._versions: list[tuple[Tensor, Tensor, int]] = []
        self._taken_over: set[Tensor] = set()
        self._watch(parameters)

    def is_in_flight(self) -> bool:
        self._follow_job()
        return bool(self._in_flight)

    def discard(self) -> None:
        """The gradients have been zeroed, and no pass so far counts."""
        self._forget()
        self.is_reduced = False

    def reduce(self, parameters: list[Tensor]) -> None:
        """Leaves the same gradients on all ranks. One that only some have is zero on the others."""
        self._follow_job()
        self._watch(parameters)
        try:
            self._start_rest(parameters)
            changed = [owner for owner, grad, version in self._versions if grad._version != version]
            while self._in_flight:
                for finish in self._in_flight.pop(next(iter(self._in_flight))):
                    finish()
        finally:
            self._forget()
        if changed:
            raise AssertionError(
                f"the gradient of {self.plan.names[changed[0]]!r} was changed while it was being "
                "reduced. Call optimizer.synchronize() before you clip or scale gradients, and "
                "then step() within optimizer.skip_synchronize()"
            )
        self.is_reduced = True

    def _start_rest(self, parameters: list[Tensor]) -> None:
        layouts = [self._layout(parameter) for parameter in parameters]
        own = torch.tensor(layouts, dtype=torch.uint8, device="cpu")
        allreduce_(
            own, name=f"{self.plan.prefix}present", op=Max, process_set=self.plan.process_set
        )
        for parameter, ours, anyones in zip(parameters, layouts, own.tolist()):
            if ours == ABSENT and anyones != ABSENT:
                parameter.grad = _zeros(parameter, anyones - DENSE)
        for parameter in parameters:
            unit = self._units.get(parameter) or [parameter]
            if unit[0] not in self._in_flight:
                self._start(unit)

    def _layout(self, parameter: Tensor) -> int:
        if parameter.grad is None or not parameter.requires_grad or parameter in self._taken_over:
            return ABSENT
        is_sparse = parameter.grad.is_sparse and not self.plan.sparse_as_dense
        return DENSE + (parameter.grad.sparse_dim() if is_sparse else 0)

    def _start(self, unit: list[Tensor]) -> None:
        finishers, dense = self._in_flight.setdefault(unit[0], []), []
        for parameter in unit:
            layout = self._layout(parameter)
            if layout == DENSE:
                dense.append(parameter)
            elif layout != ABSENT:
                finishers.append(self._start_sparse(parameter))
        if dense:
            finishers.append(self._start_dense(dense))

    def _start_dense(self, parameters: list[Tensor]) -> Callable[[], None]:
        plan = self.plan
        for parameter in parameters:
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        grads = [parameter.grad for parameter in parameters]
        sent, contexts = zip(*(plan.compression.compress(grad) for grad in grads))
        name = plan.prefix + plan.names[parameters[0]]
        if len(sent) == 1:
            operation = start_one(sent[0], name, plan.how, plan.process_set, True)
        else:
            operation = start_allreduce(sent, name, plan.how, plan.process_set, True)

        def finish() -> None:
            operation.wait()
            for owner, grad, reduced, context in zip(parameters, grads, sent, contexts):
                result = plan.compression.decompress(reduced, context)
                if result is not grad:
                    grad.detach().copy_(result)
                if owner.grad is not None and owner.grad is not grad:
                    owner.grad = grad
                    warnings.warn(
                        "a gradient that was assigned between backward() and step() is dropped. "
                        "Call optimizer.synchronize() before you assign it",
                        stacklevel=1,
                    )

        return finish

    def _start_sparse(self, parameter: Tensor) -> Callable[[], None]:
        plan = self.plan
        name = plan.prefix + plan.names[parameter]
        wait = sparse_allreduce_async(parameter.grad, name, plan.how[0], plan.process_set)

        def finish() -> None:
            parameter.grad = wait()

        return finish

    def _on_gradient(self, parameter: Tensor) -> None:
        self.is_reduced = False
        group = self._follow_job()
        if group is None or group.size == 1:
            return
        self._taken_over.discard(parameter)
        self._passes[parameter] += 1
        if self._passes[parameter] > self.plan.passes:
            raise AssertionError(
                f"the gradient of {self.plan.names[parameter]!r} was computed more than "
                f"backward_passes_per_step={self.plan.passes} times before step(). Raise it"
            )
        unit = self._units.get(parameter) or [parameter]
        # Most often the first is the last to be ready, which keeps this from being quadratic.
        if all(self._passes[each] == self.plan.passes for each in unit if each.requires_grad):
            self._start(unit)
            # Gradients may be views that share a version, which the rest of the pass still changes.
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._note(unit))

    def _note(self, unit: list[Tensor]) -> None:
        present = (each for each in unit if each.grad is not None)
        self._versions += [(each, each.grad, each.grad._version) for each in present]

    def _watch(self, parameters: Sequence[Tensor]) -> None:
        """Parameters may be added, and `requires_grad` may change, between steps."""
        weak = weakref.ref(self)

        def hook(parameter: Tensor) -> None:
            gradients = weak()
            if gradients is not None:
                gradients._on_gradient(parameter)

        for place, parameter in enumerate(parameters):
            self.plan.names.setdefault(parameter, f"#{place}")
            owner, handle = _hooks.get(parameter, (None, None))
            if parameter.requires_grad and owner != weak:
                if handle is not None:
                    handle.remove()
                    self._take_over(owner(), parameter)
                _hooks[parameter] = weak, parameter.register_post_accumulate_grad_hook(hook)

    def _take_over(self, owner: Gradients | None, parameter: Tensor) -> None:
        """What another optimizer has begun to reduce is finished, and not reduced again."""
        if owner is None:
            return
        unit = owner._units.get(parameter) or [parameter]
        del owner._passes[parameter]
        owner._versions = [entry for entry in owner._versions if entry[0] is not parameter]
        for finish in owner._in_flight.pop(unit[0], []):
            finish()
            self._taken_over.update(unit)

    def _follow_job(self) -> Group | None:
        """What was in flight in an earlier job or generation has ended with it."""
        group = self.plan.process_set._group
        if group is not self._group and group is not None:
            self._group = group
            self.discard()
        return group

    def _forget(self) -> None:
        self._passes.clear()
        self._in_flight.clear()
        self._versions.clear()
        self._taken_over.clear()


def _zeros(parameter: Tensor, sparse_dims: int) -> Tensor:
    if not sparse_dims:
        return torch.zeros_like(parameter)
    indices = torch.empty((sparse_dims, 0), dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
