"""`DistributedOptimizer`."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import sys
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._blocking import allreduce, grouped_allreduce
from ._compression import Compression, Compressor
from ._gradients import Gradients, Plan
from ._process_sets import ProcessSet, global_process_set, group_of
from ._reduction import Adasum, Average, Max

Closure = Callable[[], Any]


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An instance of the optimizer's class that reduces the gradients before each step.

    A gradient starts to travel once `backward_passes_per_step` passes have been summed in it.
    `groups` is a number of groups, or lists of parameters, whose gradients travel together. With
    `op=Adasum` each rank steps alone, and the changes of the weights are combined. Optimizers whose
    parameters have the same names must be made in the same order on all ranks.
    """
    if isinstance(optimizer, _Distributed):
        raise ValueError("the optimizer is already distributed")
    if gradient_predivide_factor != 1.0 and op != Average:
        raise ValueError("gradient_predivide_factor is only for op=Average")
    if num_groups:
        warnings.warn("num_groups is the old name of groups", DeprecationWarning, stacklevel=2)
    parameters = _parameters(optimizer)
    names = _read_names(named_parameters, parameters)
    plan = Plan(
        prefix=_choose_prefix([names.get(each) for each in parameters], process_set),
        names=names,
        groups=_read_groups(num_groups or None if groups is None else groups, parameters),
        how=(op, 1 / gradient_predivide_factor, gradient_predivide_factor),
        compression=compression,
        passes=_read_passes(backward_passes_per_step),
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
    process_set._optimizers[plan.prefix] = weakref.ref(plan)

    base = type(optimizer)
    result: Any = object.__new__(type(base.__name__, (_Distributed, base), {}))
    # A scheduler that was made earlier has put a `step` of its own there.
    vars(result).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    is_member = process_set.process_set_id is None or process_set.included()
    if is_member:
        group_of(process_set)
    result._ringfuse = _Extras(plan, is_member, parameters)
    return result


class _Extras:
    """All that is added to an optimizer, in one place so that no name of its own is taken."""

    def __init__(self, plan: Plan, is_member: bool, parameters: list[Tensor]) -> None:
        self.plan = plan
        self.is_adaptive = is_member and plan.how[0] == Adasum
        self.gradients = Gradients(plan, parameters) if is_member and not self.is_adaptive else None
        self.is_skipping = self.is_ready_for_scaler = self.has_warned = False


class _Distributed(Optimizer):
    _ringfuse: _Extras

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        # A GradScaler must see the reduced gradients, or ranks would disagree about skipping a
        # step. It offers no hook, but this is how it gets at them.
        if sys._getframe(1).f_globals.get("__name__", "").endswith("grad_scaler"):
            self._prepare_for_scaler()
        return self.__dict__["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.__dict__["param_groups"] = groups

    @property
    def backward_passes_per_step(self) -> int:
        return self._ringfuse.plan.passes

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._ringfuse.plan.passes = _read_passes(passes)

    def synchronize(self) -> None:
        """Waits until the gradients are reduced, so that they can be clipped or read."""
        extras = self._ringfuse
        was_ready, extras.is_ready_for_scaler = extras.is_ready_for_scaler, False
        if extras.gradients is not None and not (was_ready and extras.gradients.is_reduced):
            extras.gradients.reduce(_parameters(self))

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For a `step` after `synchronize`."""
        self._ringfuse.is_skipping = True
        try:
            yield
        finally:
            self._ringfuse.is_skipping = False

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        extras, step = self._ringfuse, super().step
        if extras.is_adaptive:
            with self._combining_changes():
                return step(closure, **options)
        gradients = extras.gradients
        if gradients is not None and not extras.is_skipping:
            if closure is None or gradients.is_in_flight():
                self._synchronize_for_step(gradients)
            if closure is not None:
                closure = self._with_reduction(closure, gradients)
        result = step(**options) if closure is None else step(closure, **options)
        if gradients is not None:
            gradients.is_reduced = False
        return result

    # Keeps PyTorch from wrapping it, which would run the step's hooks twice.
    vars(step).update(hooked=True)

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        gradients = self._ringfuse.gradients
        if gradients is not None:
            if gradients.is_in_flight():
                raise AssertionError(
                    "zero_grad() was called after backward() but before step() or synchronize(), "
                    "while the gradients are being reduced"
                )
            gradients.discard()
        super().zero_grad(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> None:
        groups = self.param_groups
        super().load_state_dict(*arguments, **options)
        # The wrapped optimizer, and a scheduler that was made for it, still hold these.
        for kept, loaded in zip(groups, self.param_groups):
            kept.update(loaded)
        self.param_groups = groups

    def _synchronize_for_step(self, gradients: Gradients) -> None:
        extras = self._ringfuse
        if gradients.is_reduced and extras.is_ready_for_scaler:
            return
        if gradients.is_reduced and not extras.has_warned:
            extras.has_warned = True
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() context after "
                "optimizer.synchronize(), so the gradients are reduced twice",
                stacklevel=3,
            )
        self.synchronize()

    def _with_reduction(self, closure: Closure, gradients: Gradients) -> Closure:
        def evaluate() -> Any:
            loss = closure()
            if not gradients.is_reduced:
                self.synchronize()
            if not isinstance(self, torch.optim.LBFGS):
                return loss
            # Its line search goes by the loss, and must take the same turns on all ranks.
            plan, own = gradients.plan, torch.as_tensor(loss).detach()
            return allreduce(own, op=plan.how[0], process_set=plan.process_set)

        return evaluate

    def _prepare_for_scaler(self) -> None:
        extras = self._ringfuse
        if extras.is_adaptive:
            self._share_overflow()
        elif extras.gradients and not extras.gradients.is_reduced and not extras.is_skipping:
            self.synchronize()
            extras.is_ready_for_scaler = True

    def _share_overflow(self) -> None:
        grads = [each.grad for each in _parameters(self) if each.grad is not None]
        grads = [grad._values() if grad.is_sparse else grad for grad in grads]
        own = torch.tensor([int(not all(grad.isfinite().all() for grad in grads))], device="cpu")
        if allreduce(own, op=Max, process_set=self._ringfuse.plan.process_set) and grads:
            grads[0].fill_(torch.inf)

    @contextlib.contextmanager
    def _combining_changes(self) -> Iterator[None]:
        plan = self._ringfuse.plan
        weights = [each.detach() for each in _parameters(self) if each.requires_grad]
        before = [weight.clone() for weight in weights]
        yield
        changes = grouped_allreduce(
            [weight - old for weight, old in zip(weights, before)],
            name=f"{plan.prefix}changes",
            compression=plan.compression,
            op=Adasum,
            process_set=plan.process_set,
        )
        for weight, old, change in zip(weights, before, changes):
            torch.add(old, change, out=weight)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _choose_prefix(names: list[str | None], process_set: ProcessSet) -> str:
    """What tells this optimizer's tensors from those of the others that are alive."""
    digest, taken = zlib.crc32(repr(names).encode()), process_set._optimizers
    prefixes = (f"{digest:08x}.{number}/" for number in itertools.count())

    def is_alive(prefix: str) -> bool:
        return prefix in taken and taken[prefix]() is not None

    # Ranks would differ in when they happen to collect one that is no longer used.
    if any(is_alive(prefix) for prefix in taken if prefix.startswith(f"{digest:08x}")):
        gc.collect()
    return next(itertools.filterfalse(is_alive, prefixes))


def _read_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be at least 1, not {passes!r}")
    return passes


def _read_names(
    named_parameters: Iterable[tuple[str, Tensor]] | None, parameters: list[Tensor]
) -> dict[Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must be pairs, as from model.named_parameters()")
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"the names in named_parameters must be unique, but {repeated} are not")
    names = {parameter: str(name) for name, parameter in pairs}
    if unnamed := [list(parameter.shape) for parameter in parameters if parameter not in names]:
        raise ValueError(f"named_parameters lacks the optimizer's parameters of shapes {unnamed}")
    return names


def _read_groups(groups: object, parameters: list[Tensor]) -> list[list[Tensor]]:
    if groups is None:
        return []
    if isinstance(groups, int) and groups > 0:
        length, longer = divmod(len(parameters), groups)
        rest = iter(parameters)
        lists = [list(itertools.islice(rest, length + (place < longer))) for place in range(groups)]
    elif isinstance(groups, (list, tuple)) and all(isinstance(each, Iterable) for each in groups):
        lists = [list(group) for group in groups]
    else:
        raise ValueError("groups must be a number above 0, or a list of lists of parameters")
    members, own = [member for group in lists for member in group], set(parameters)
    if not all(isinstance(member, Tensor) for member in members):
        raise ValueError("groups must hold parameters")
    if len(set(members)) < len(members):
        raise ValueError("a parameter can be in only one of the groups")
    return [[member for member in group if member in own] for group in lists]
