"""`DistributedOptimizer`, which gives all ranks the same gradients before each step."""

from __future__ import annotations

import collections
import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._horovod.process_sets import ProcessSet, global_process_set, is_member
from .._compression import Compression, Compressor
from .._ops.reduction import ActiveAverage, Adasum, Average, Reduction
from .backward import hook_of
from .gradient import parameters_of
from .reductions import Reducer
from .scaler import hook_grad_scaler
from .sharded import ShardedStepper, check_is_element_wise
from .steppers import AdasumStepper, ReducingStepper
from .wrapper import Stepper, Wrapper, check_is_plain, wrap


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
    *,
    shard: bool = False,
    verify: bool = True,
) -> Any:
    """An instance of the optimizer's class whose gradients are reduced when `backward` returns.

    The first `backward_passes_per_step - 1` passes of a step only add to this rank's gradients.
    `groups` is a number of groups, or lists of parameters, whose gradients travel together. With
    `op=Adasum` each rank steps alone, and the changes of the weights are combined. With
    `shard=True` each rank keeps the state for only its share of the weights, and steps only those.

    A step fails if the ranks' weights or settings have come to differ, unless `verify=False`.
    """
    check_is_plain(optimizer)
    if shard:
        check_is_element_wise(optimizer)
    if shard and op == Adasum:
        raise ValueError("shard=True cannot be used with op=Adasum, in which each rank steps alone")
    if gradient_predivide_factor != 1.0 and op not in (Average, ActiveAverage):
        raise ValueError("gradient_predivide_factor is only for op=Average and op=ActiveAverage")
    if num_groups:
        warnings.warn("num_groups is the old name of groups", DeprecationWarning, stacklevel=2)
    parameters = parameters_of(optimizer)
    names = _read_names(named_parameters, parameters)
    lists = _read_groups(num_groups or None if groups is None else groups, parameters)
    kind = Stepper
    if is_member(process_set):
        kind = AdasumStepper if op == Adasum else ShardedStepper if shard else ReducingStepper
    reduction = Reduction(op, 1 / gradient_predivide_factor, gradient_predivide_factor)
    reducer = Reducer(process_set, reduction, compression, sparse_as_dense)
    stepper = kind(optimizer, reducer, names, verify)
    stepper.state.passes_per_step = backward_passes_per_step
    for group in lists:
        stepper.state.add_group(list(map(hook_of, group)))
    hook_grad_scaler()
    return wrap(_Sharded if shard else _Distributed, stepper)


class _Distributed(Wrapper):
    @property
    def backward_passes_per_step(self) -> int:
        return self._ringfuse.state.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._ringfuse.state.passes_per_step = passes

    def synchronize(self) -> None:
        """Reduces the gradients that the backward passes have not. All ranks call this."""
        self._ringfuse.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this, `step` applies the gradients as they are, and does not reduce them."""
        self._ringfuse.is_skipping = True
        try:
            yield
        finally:
            self._ringfuse.is_skipping = False


class _Sharded(_Distributed):
    """A rank that is not in the optimizer's process set has a plain stepper."""

    @property
    def _is_state_split(self) -> bool:
        return isinstance(self._ringfuse, ShardedStepper) and self._ringfuse.is_split()

    def consolidate_state_dict(self) -> None:
        """Gives every rank the whole state, until the next step. All ranks call this."""
        if isinstance(self._ringfuse, ShardedStepper):
            self._ringfuse.consolidate()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._is_state_split:
            self._ringfuse.check_is_whole()
        return super().__reduce_ex__(protocol)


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
        lists = [list(itertools.islice(rest, length + (index < longer))) for index in range(groups)]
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
