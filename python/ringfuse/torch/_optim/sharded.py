"""The sharded optimizer, in which each rank keeps the state for its share of every parameter.

Gradients are reduced in full as usual, so clipping and a GradScaler need nothing special. Each rank
then steps only its shares, and an allgather gives all ranks the new weights.

The state is either *split* or *whole*. Split state lies in the stepper, and the optimizer's `state`
is empty. Whole state lies in the optimizer's `state`, where `load_state_dict` and `consolidate` put
it. Each step first splits whatever is whole, so the number of ranks may have changed meanwhile.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import program_error
from ..._horovod.process_sets import global_process_set
from ..._native import agree_on_sharded_step
from .._ops.allgather import allgather_shares_, own_share
from .._ops.barrier import RECALL_NAME
from .._ops.broadcast import broadcast_async_
from .._ops.objects import broadcast_object
from .._ops.waits import synchronize
from .backward import members_of
from .reductions import Reducer
from .steppers import ReducingStepper
from .wrapper import Closure, PlainStep

# The optimizers that update each element from that element's own gradient and state alone.
_ELEMENT_WISE = "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD"
# What those keep for a parameter as a whole. All their other tensors have the parameter's shape.
_SCALARS = ("step", "eta", "mu", "mu_product")
# A GradScaler gives these to a fused optimizer for the time of a step.
_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")
# The steppers for which a joined rank may be recalled, in the order in which they were made.
_recallable: list[weakref.ref[ShardedStepper]] = []


def check_is_element_wise(optimizer: Optimizer) -> None:
    known = [inspect.unwrap(getattr(torch.optim, name).step) for name in _ELEMENT_WISE.split()]
    if inspect.unwrap(type(optimizer).step) not in known:
        raise ValueError(
            f"shard=True cannot be used with {type(optimizer).__name__}, whose update of an "
            "element may depend on other elements. It works with "
            + _ELEMENT_WISE.replace(" ", ", ")
        )


class _Step(NamedTuple):
    """All that a step needs, apart from the gradients."""

    options: list[dict[str, Any]]
    has_gradient: list[bool]
    scaler: dict[str, Tensor]


class ShardedStepper(ReducingStepper):
    def __init__(self, plain: Optimizer, reducer: Reducer, names: dict[Tensor, str]) -> None:
        super().__init__(plain, reducer, names)
        self.split_state: dict[Tensor, dict[str, Any]] = {}
        # A script may save and load through the plain optimizer too. That must not keep this alive.
        ours = weakref.ref(self)
        if self.process_set is global_process_set:
            _recallable.append(ours)

        def before_saving(_: object) -> None:
            if stepper := ours():
                stepper.check_is_whole()

        def after_loading(_: object) -> None:
            if stepper := ours():
                stepper.split_state.clear()

        plain.register_state_dict_pre_hook(before_saving)
        plain.register_load_state_dict_post_hook(after_loading)

    @property
    def key(self) -> str:
        described = repr([(self._names.get(it), it.shape, it.stride()) for it in self.parameters])
        return f"sharded {type(self.plain).__name__} {zlib.crc32(described.encode()):08x}"

    def check_is_whole(self) -> None:
        if self.split_state and len(self.process_set.ranks) == 1:
            self.consolidate()
        if self.split_state:
            raise RuntimeError(
                "this rank has only its share of the optimizer's state. Call "
                "optimizer.consolidate_state_dict() on all ranks before you save or copy it"
            )

    def step(self, plain_step: PlainStep, closure: Closure | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._instead_of_plain_update():
            super().step(plain_step, None)
        return loss

    @contextlib.contextmanager
    def _instead_of_plain_update(self) -> Iterator[None]:
        """The plain step still runs the script's hooks around ours, but finds no parameters."""
        plain, groups = self.plain, self.plain.param_groups

        def update(*_: object) -> None:
            self._on_all_ranks(self._describe_step())
            plain.param_groups = []

        def restore(*_: object) -> None:
            plain.param_groups = groups

        with plain.register_step_pre_hook(update), plain.register_step_post_hook(restore) as hook:
            plain._optimizer_step_post_hooks.move_to_end(hook.id, last=False)
            try:
                yield
            finally:
                restore()

    def consolidate(self) -> None:
        self.claim_parameters()
        self._on_all_ranks(None)

    def _describe_step(self) -> _Step:
        grads = [each.grad for each in self.parameters]
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise ValueError("shard=True needs dense gradients. Give sparse_as_dense=True")
        given = {name: getattr(self.plain, name, None) for name in _SCALER_ATTRIBUTES}
        return _Step(
            options=[{**group, "params": None} for group in self.plain.param_groups],
            has_gradient=[grad is not None for grad in grads],
            scaler={name: value.cpu() for name, value in given.items() if value is not None},
        )

    @torch._disable_dynamo
    def _on_all_ranks(self, step: _Step | None) -> None:
        """Makes the step, or for None consolidates the state. Joined ranks take part too."""
        description = repr((self.key, step and step.has_gradient))
        is_global = self.process_set is global_process_set
        root = agree_on_sharded_step(members_of(self.process_set), description, is_global)
        if root is not None:
            place = [each() for each in _recallable].index(self)
            task = functools.partial(_take_part, self.key, place, step, root)
            broadcast_object(task, root, RECALL_NAME)
        self.run(step, root, is_recalled=False)

    @torch.no_grad()
    def run(self, step: _Step | None, root: int | None, is_recalled: bool) -> None:
        """`root` is an active rank if any rank has been recalled."""
        self.claim_parameters()
        self._split()
        if step is None:
            self._gather_state()
            return
        stepped = [each for each, has in zip(self.parameters, step.has_gradient) if has]
        grads = {each: torch.empty_like(each) if is_recalled else each.grad for each in stepped}
        if root is not None:
            # The active ranks may have clipped or unscaled the gradients since their reduction.
            named = {f"ringfuse.sharded gradient {at}": it for at, it in enumerate(grads.values())}
            for handle in [broadcast_async_(grad, root, name) for name, grad in named.items()]:
                synchronize(handle)
        self._step_shares(step, grads)
        if stepped:
            weights = [_flat(each, each) for each in stepped]
            allgather_shares_(weights, "ringfuse.sharded weights", self.process_set)

    def _step_shares(self, step: _Step, grads: dict[Tensor, Tensor]) -> None:
        """Runs the class's own update on a copy of the optimizer whose parameters are shares."""
        shares = {each: self._share(each, each) for each in grads}
        state: Any = collections.defaultdict(dict)
        for parameter, share in shares.items():
            share.grad = self._share(grads[parameter], parameter)
            state[share] = self.split_state.setdefault(parameter, {})
        groups = [
            {**options, "params": [shares[each] for each in group["params"] if each in shares]}
            for options, group in zip(step.options, self.plain.param_groups)
        ]
        scaler = {name: it.to(self.parameters[0].device) for name, it in step.scaler.items()}
        inner = object.__new__(type(self.plain))
        vars(inner).update(vars(self.plain), state=state, param_groups=groups, **scaler)
        inspect.unwrap(type(inner).step)(inner)

    def _share(self, tensor: Tensor, parameter: Tensor) -> Tensor:
        return own_share(_flat(tensor, parameter), self.process_set)

    def _split(self) -> None:
        while self.plain.state:
            parameter, state = self.plain.state.popitem()
            if state:
                self.split_state[parameter] = {
                    key: self._share(value, parameter).clone() if _is_split(key, value) else value
                    for key, value in state.items()
                }

    def _gather_state(self) -> None:
        whole = {
            each: {**self.split_state[each]} for each in self.parameters if each in self.split_state
        }
        tensors = []
        for parameter, state in whole.items():
            for key in sorted(key for key in state if _is_split(key, state[key])):
                share, state[key] = state[key], torch.empty_like(parameter, dtype=state[key].dtype)
                self._share(state[key], parameter).copy_(share)
                tensors.append(_flat(state[key], parameter))
        if tensors:
            allgather_shares_(tensors, "ringfuse.sharded state", self.process_set)
        self.plain.state.update(whole)
        self.split_state.clear()


def _take_part(key: str, place: int, step: _Step | None, root: int) -> None:
    """What a recalled rank does. In an elastic job it may have made fewer steppers than `root`."""
    alike = {at: it for at, each in enumerate(_recallable) if (it := each()) and it.key == key}
    stepper = alike.get(place if len(alike) != 1 else next(iter(alike)))
    if stepper is None:
        raise program_error(f"rank {root} uses the {key}, which this rank does not have")
    stepper.run(step, root, is_recalled=True)


def _flat(tensor: Tensor, parameter: Tensor) -> Tensor:
    """The elements of a tensor of the parameter's shape, in the order of the parameter's memory."""
    if parameter.is_contiguous():
        return tensor.detach().reshape(-1)
    order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    if not parameter.permute(order).is_contiguous():
        raise ValueError("shard=True cannot step a parameter that has gaps between its elements")
    return tensor.detach().permute(order).reshape(-1)


def _is_split(key: str, value: object) -> bool:
    return isinstance(value, Tensor) and key not in _SCALARS
