"""The sharded optimizer, in which each rank keeps the state for its share of every parameter.

Gradients are reduced in full as usual, so clipping and a GradScaler need nothing special. Each rank
then steps only its shares, and an allgather gives all ranks the new weights.

The state lies in the optimizer's `state`, so a script can clear it or replace parts of it as usual.
A tensor there with a value for each weight is either *whole* or a `Share`. `load_state_dict` and
`consolidate` leave whole tensors. Each step first splits whatever is whole, so the number of ranks
may have changed meanwhile.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import program_error
from ..._horovod.process_sets import global_process_set, world
from ..._native import agree_on_sharded_step
from .._ops.allgather import allgather_shares_, own_share
from .._ops.broadcast import broadcast_async_
from .._ops.plain import Parcel, broadcast_parcel
from .._ops.rounds import collective
from .._ops.waits import synchronize
from .backward import members_of
from .reductions import Reducer
from .replica import ShardedReplica
from .share import Cut, History, Share
from .steppers import ReducingStepper
from .wrapper import Closure, PlainStep, runs_step_hooks

# The optimizers that update each element from that element's own gradient and state alone.
_ELEMENT_WISE = "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD"
# What those keep for a parameter as a whole. All their other tensors have the parameter's shape.
_SCALARS = ("step", "eta", "mu", "mu_product")
# A GradScaler gives these to a fused optimizer for the time of a step.
_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")
# After a recall, an active rank says under this name what the recalled ranks must do.
_TASK_NAME = "ringfuse.task of recalled ranks"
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

    # For each group, the optimizer's own options. A script may keep any objects beside them.
    options: list[dict[str, Any]]
    has_gradient: list[bool]
    scaler: dict[str, Tensor]


class ShardedStepper(ReducingStepper):
    replica_class = ShardedReplica

    def __init__(
        self, plain: Optimizer, reducer: Reducer, names: dict[Tensor, str], is_verified: bool
    ) -> None:
        super().__init__(plain, reducer, names, is_verified)
        # A script may save through the plain optimizer too. That must not keep this alive.
        ours = weakref.ref(self)
        if self.process_set is global_process_set:
            _recallable.append(ours)

        def before_saving(_: object) -> None:
            if stepper := ours():
                stepper.check_is_whole()

        plain.register_state_dict_pre_hook(before_saving)

    @property
    def key(self) -> str:
        described = repr([(self._names.get(it), it.shape, it.stride()) for it in self.parameters])
        return f"sharded {type(self.plain).__name__} {zlib.crc32(described.encode()):08x}"

    def is_split(self) -> bool:
        states = self.plain.state.values()
        return any(isinstance(value, Share) for state in states for value in state.values())

    def check_is_whole(self) -> None:
        if self.is_split() and len(self.process_set.ranks) == 1:
            self.consolidate()
        if self.is_split():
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
                if not runs_step_hooks(plain):
                    update()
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
            options=[
                {name: value for name, value in group.items() if name in self.plain.defaults}
                for group in self.plain.param_groups
            ],
            has_gradient=[grad is not None for grad in grads],
            scaler={name: value for name, value in given.items() if value is not None},
        )

    @torch._disable_dynamo
    def _on_all_ranks(self, step: _Step | None) -> None:
        """Makes the step, or for None consolidates the state. Joined ranks take part too."""
        outlines = [_outline(self.plain.state.get(each, {})) for each in self.parameters]
        description = repr((self.key, step and step.has_gradient, outlines))
        is_global = self.process_set is global_process_set
        root = agree_on_sharded_step(members_of(self.process_set), description, is_global)
        if root is not None:
            self._send_task(step, root)
        self.run(step, root, is_recalled=False)

    @collective("broadcast", _TASK_NAME)
    def _send_task(self, step: _Step | None, root: int) -> None:
        """Tells the recalled ranks what they need for `take_part`."""
        task, parcel = None, Parcel()
        if world().rank == root:
            place = [each() for each in _recallable].index(self)
            states = [_pack_state(self.plain.state.get(it, {}), parcel) for it in self.parameters]
            task = self.key, place, parcel.pack(step), states
        broadcast_parcel(task, parcel, root, _TASK_NAME)

    def adopt(self, states: list[Any], parcel: Parcel, root: int) -> None:
        """A joined rank has missed what the script has done to the state on the active ranks."""
        for parameter, theirs in zip(self.parameters, states):
            ours = self.plain.state.pop(parameter, {})
            for key, checksum, packed in theirs:
                if checksum is None:
                    value = parcel.unpack(packed, parameter.device)
                elif getattr(value := ours.get(key), "history", None) != History(checksum):
                    raise program_error(
                        f"rank {root} has changed {key!r} in the state of the {self.key} while "
                        "this rank had joined. Change it between epochs, or consolidate first"
                    )
                self.plain.state[parameter][key] = value

    @torch.no_grad()
    def run(self, step: _Step | None, root: int | None, is_recalled: bool) -> None:
        """`root` is an active rank if any rank has been recalled."""
        self.claim_parameters()
        if step is None:
            self._gather_state()
            return
        stepped = [each for each, has in zip(self.parameters, step.has_gradient) if has]
        grads: list[Any] = [torch.empty_like(it) if is_recalled else it.grad for it in stepped]
        if root is not None:
            # The active ranks may have clipped the gradients, or clamped or loaded the weights.
            named = enumerate([*grads, *map(Tensor.detach, stepped)])
            handles = [broadcast_async_(it, root, f"ringfuse.recall {at}") for at, it in named]
            for handle in handles:
                synchronize(handle)
        weights = [_flat(each, each) for each in stepped]
        shares = [own_share(each, self.process_set) for each in weights]
        for parameter, grad, share in zip(stepped, grads, shares):
            share.grad = self._share(grad, parameter)
        self._step_shares(step, dict(zip(stepped, shares)))
        if stepped:
            allgather_shares_(shares, weights, "ringfuse.sharded weights", self.process_set)

    def _step_shares(self, step: _Step, shares: dict[Tensor, Tensor]) -> None:
        """Runs the class's own update on a copy of the optimizer whose parameters are shares."""
        own_states = {share: self._own_state(parameter) for parameter, share in shares.items()}
        state = collections.defaultdict(dict, own_states)
        groups = [
            {**group, **options, "params": [shares[it] for it in group["params"] if it in shares]}
            for options, group in zip(step.options, self.plain.param_groups)
        ]
        scaler = {name: it.to(self.parameters[0].device) for name, it in step.scaler.items()}
        inner = object.__new__(type(self.plain))
        vars(inner).update(vars(self.plain), state=state, param_groups=groups, **scaler)
        inspect.unwrap(type(inner).step)(inner)
        for parameter, share in shares.items():
            self._keep_state(parameter, state[share])

    def _share(self, tensor: Tensor, parameter: Tensor) -> Tensor:
        return own_share(_flat(tensor, parameter), self.process_set)

    def _cut(self, parameter: Tensor) -> Cut:
        strides = None if parameter.is_contiguous() else parameter.stride()
        return Cut(parameter.shape, strides, len(self.process_set.ranks))

    def _own_state(self, parameter: Tensor) -> dict[str, Any]:
        """The parameter's state, with plain tensors that hold this rank's shares."""
        own, cut = dict(self.plain.state.get(parameter, {})), self._cut(parameter)
        for key, value in own.items():
            if isinstance(value, Share):
                own[key] = _checked(key, value, cut)
            elif _is_per_weight(key, value, parameter):
                own[key] = self._share(value, parameter).clone()
        return own

    def _keep_state(self, parameter: Tensor, own: dict[str, Any]) -> None:
        if not own:
            return
        state = self.plain.state[parameter]
        for key, value in own.items():
            old = state.get(key)
            if value is old or (isinstance(old, Share) and value is old.plain):
                continue
            is_share = isinstance(value, Tensor) and key not in _SCALARS
            state[key] = Share.of(value, self._cut(parameter), History()) if is_share else value

    def _gather_state(self) -> None:
        wholes = []
        for parameter in self.parameters:
            state = self.plain.state.get(parameter, {})
            for key in sorted(key for key in state if isinstance(state[key], Share)):
                share = _checked(key, state[key], self._cut(parameter))
                whole = torch.empty_like(parameter, dtype=share.dtype, device=share.device)
                self._share(whole, parameter).copy_(share)
                wholes.append((state, key, whole, _flat(whole, parameter)))
        if wholes:
            flat = [each for *_, each in wholes]
            shares = [own_share(each, self.process_set) for each in flat]
            allgather_shares_(shares, flat, "ringfuse.sharded state", self.process_set)
        for state, key, whole, _ in wholes:
            state[key] = whole


def take_part(root: int) -> None:
    """What a recalled rank does. In an elastic job it may have made fewer steppers than `root`."""
    (key, place, packed_step, states), parcel = broadcast_parcel(None, Parcel(), root, _TASK_NAME)
    alike = {at: it for at, each in enumerate(_recallable) if (it := each()) and it.key == key}
    stepper = alike.get(place if len(alike) != 1 else next(iter(alike)))
    if stepper is None:
        raise program_error(f"rank {root} uses the {key}, which this rank does not have")
    stepper.adopt(states, parcel, root)
    step = parcel.unpack(packed_step, stepper.parameters[0].device)
    stepper.run(step and _Step(*step), root, is_recalled=True)


def _outline(state: dict[str, Any]) -> list[tuple[str, int | None]]:
    """What the ranks can compare of a state whose values differ by design."""
    return [(key, it.history.checksum if type(it) is Share else None) for key, it in state.items()]


def _pack_state(state: dict[str, Any], parcel: Parcel) -> list[tuple[str, int | None, Any]]:
    """Each key, with either the checksum of its share or its whole value."""
    return [
        (key, checksum, parcel.pack(state[key]) if checksum is None else None)
        for key, checksum in _outline(state)
    ]


def _checked(key: str, share: Share, cut: Cut) -> Tensor:
    if share.cut != cut:
        raise RuntimeError(
            f"{key!r} in the optimizer's state was split for {share.cut}, but is now needed for "
            f"{cut}. Call optimizer.consolidate_state_dict() on all ranks before such a change"
        )
    return share.plain


def _flat(tensor: Tensor, parameter: Tensor) -> Tensor:
    """The elements of a tensor of the parameter's shape, in the order of the parameter's memory."""
    if parameter.is_contiguous():
        return tensor.detach().reshape(-1)
    order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    if not parameter.permute(order).is_contiguous():
        raise ValueError("shard=True cannot step a parameter that has gaps between its elements")
    return tensor.detach().permute(order).reshape(-1)


def _is_per_weight(key: str, value: object, parameter: Tensor) -> bool:
    if not isinstance(value, Tensor) or key in _SCALARS:
        return False
    if value.shape != parameter.shape:
        raise ValueError(
            f"shard=True cannot split {key!r} in the optimizer's state, whose shape "
            f"{list(value.shape)} is not its parameter's {list(parameter.shape)}"
        )
    return True
