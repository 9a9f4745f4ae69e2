"""Local SGD, in which ranks step alone and combine their weights only once in each period."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import program_error
from ..._horovod.process_sets import ProcessSet, global_process_set, is_member, world
from ..._native import FloatType, Period
from .._compression import Compression, Compressor
from .._ops.objects import broadcast_state
from .._ops.reduction import ActiveAverage, Reduction
from .._ops.rounds import collective
from .backward import members_of
from .reductions import Reducer, Wait
from .replica import LocalReplica
from .unwrapped import NOT_THE_WRAPPER, refuse_step
from .wrapper import Closure, PlainStep, Stepper, Wrapper, check_is_plain, wrap

_STATE_KEY = "ringfuse.local_sgd"
OPEN_PERIOD = (
    "a period of LocalSGD is under way, so one rank's state lacks the other ranks' local steps. "
    "Call join_and_sync first"
)
_DTYPES = {
    FloatType.F16: torch.float16,
    FloatType.Bf16: torch.bfloat16,
    FloatType.F32: torch.float32,
    FloatType.F64: torch.float64,
}
# Complex weights are not listed, and keep their own type throughout.
_ARITHMETIC = {dtype: _DTYPES[each.arithmetic] for each, dtype in _DTYPES.items()}
_WIRE = {dtype: _DTYPES[each.wire] for each, dtype in _DTYPES.items()}


def LocalSGD(
    optimizer: Optimizer,
    period: int,
    *,
    outer_rate: float = 1.0,
    outer_momentum: float = 0.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
    name: str | None = None,
    verify: bool = True,
) -> Any:
    """An instance of the optimizer's class with which each rank takes `period` steps alone.

    The ranks then average how far their weights have moved. An outer SGD with Nesterov momentum
    takes that mean as its gradient, and updates the weights from which the period started. With the
    default rate and momentum, that simply averages the weights. End each epoch with
    `join_and_sync`.

    Two such optimizers whose parameters have the same shapes each need a `name`. A period fails if
    it leaves the ranks with different weights, unless `verify=False`.
    """
    check_is_plain(optimizer)
    reducer = Reducer(process_set, Reduction(ActiveAverage), compression)
    outer_loop = Period(period, outer_rate, outer_momentum)
    return wrap(_Local, LocalStepper(optimizer, reducer, outer_loop, name, verify))


class LocalStepper(Stepper):
    replica_class = LocalReplica

    def __init__(
        self,
        plain: Optimizer,
        reducer: Reducer,
        period: Period,
        name: str | None,
        is_verified: bool,
    ) -> None:
        self.is_member = is_member(reducer.process_set)
        super().__init__(plain, reducer, {}, is_verified)
        self.period, self._name = period, name
        self.load(None)

    def load(self, saved: dict[str, Any] | None) -> None:
        """`start` has the weights from which the period started, and is empty between periods."""
        saved = saved or {"local_steps": 0, "outer_steps": 0, "start": [], "velocity": []}
        self.period.local_steps = saved["local_steps"]
        self.period.outer_steps = saved["outer_steps"]
        self._has_own_steps = "owner" in saved
        weights = self._weights()
        self._start = [it.to(like, copy=True) for it, like in zip(saved["start"], weights)]
        self._velocity = [_wide(it, like).clone() for it, like in zip(saved["velocity"], weights)]

    def save(self) -> dict[str, Any]:
        steps = {"local_steps": self.period.local_steps, "outer_steps": self.period.outer_steps}
        owner = {"owner": self._place()} if self.has_open_period() else {}
        return {**steps, **owner, "start": self._start, "velocity": self._velocity}

    def has_open_period(self) -> bool:
        """Whether this rank has made steps that other ranks have yet to hear of.

        The steps of a job's only rank are the whole job's, even if the job grows within the period.
        """
        return self.period.local_steps > 0 and self._has_own_steps

    def check_may_load(self, saved: dict[str, Any]) -> None:
        """Only if each rank takes its own part of an open period does every local step count."""
        if "owner" in saved and list(saved["owner"]) != self._place():
            raise program_error(
                "this state is from within a period of LocalSGD, and has only the steps of rank "
                "{} of {}. Load each rank's own state, or save after join_and_sync. To go on "
                "without the other ranks' steps, delete its key {!r}".format(
                    *saved["owner"], _STATE_KEY
                )
            )

    def _place(self) -> list[int]:
        return [world().rank, world().size]

    def name(self) -> str:
        shapes = [list(each.shape) for each in self.parameters]
        count = sum(each.numel() for each in self.parameters)
        weights = f"{count} weights in {len(shapes)} tensors, starting with {shapes[:3]}"
        return f"local SGD of {self._name or weights}"

    def _weights(self) -> list[Tensor]:
        return [each.detach() for each in self._floats()]

    def _floats(self) -> list[Tensor]:
        return [each for each in self.parameters if each.is_floating_point() or each.is_complex()]

    def before_plain_step(self) -> None:
        refuse_step(NOT_THE_WRAPPER)

    def step(self, plain_step: PlainStep, closure: Closure | None) -> Any:
        if not self.is_member:
            return plain_step(closure)
        self._before_step()
        result = plain_step(closure)
        self._after_step()
        return result

    @torch._disable_dynamo
    def _before_step(self) -> None:
        self.claim_parameters()
        self._start += [weight.clone() for weight in self._weights()[len(self._start) :]]

    @torch._disable_dynamo
    def _after_step(self) -> None:
        self._has_own_steps |= len(self.process_set.ranks) > 1
        if self.period.count_local_step():
            steps = self.period.local_steps
            self.start_outer_step()()
            # Only now should the weights agree. `join_and_sync` cannot wait for such a round.
            self.replica.after_steps(steps)
            self.verify()

    def start_outer_step(self) -> Callable[[], None]:
        """Sends this rank's changes. The result waits for the mean, and applies it."""
        self._before_step()
        wait = self._send_changes(self.name(), self.process_set)
        return lambda: self._apply(wait())

    @collective("allreduce")
    def _send_changes(self, name: str, process_set: ProcessSet) -> Wait:
        pairs = zip(self._start, self._weights())
        changes = [(_wide(start, it) - it).to(_WIRE.get(it.dtype, it.dtype)) for start, it in pairs]
        return self.reducer.start_dense(changes, [], name, process_set)

    def _apply(self, means: list[Tensor]) -> None:
        """Each product is rounded by itself, as in Rust. With `alpha=`, PyTorch may fuse it."""
        weights, momentum = self._weights(), self.period.outer_momentum
        means = list(map(_wide, means, weights))
        if momentum:
            self._velocity += map(torch.zeros_like, means[len(self._velocity) :])
        for index, (parameter, start, mean) in enumerate(zip(self._floats(), self._start, means)):
            # A frozen parameter is only averaged, or else the momentum would go on moving it.
            if parameter.requires_grad:
                if momentum:
                    mean.add_(self._velocity[index].mul_(momentum).add_(mean) * momentum)
                mean.mul_(self.period.outer_rate)
            weights[index].copy_(start - mean)
        self._start, self._has_own_steps = [], False
        self.period.count_outer_step()

    def catch_up(self) -> None:
        """After a join, takes the result of the outer steps that this rank has missed."""

        def load(saved: Any) -> None:
            for weight, newest in zip(self._weights(), saved[0]):
                weight.copy_(newest)
            self.load(saved[1])

        root = self.period.newest_rank(members_of(self.process_set))
        if root is not None:
            send = collective("broadcast")(broadcast_state)
            send(lambda: (self._weights(), self.save()), load, root, process_set=self.process_set)


def _wide(tensor: Tensor, weight: Tensor) -> Tensor:
    """The tensor on the weight's device, in the type in which its outer step is computed."""
    return tensor.to(weight.device, _ARITHMETIC.get(weight.dtype, weight.dtype))


class _Local(Wrapper):
    def _state_dict_for_all(self: Any) -> Any:
        if self._ringfuse.has_open_period():
            raise program_error(OPEN_PERIOD)
        return self.state_dict()

    def state_dict(self: Any, *arguments: Any, **options: Any) -> Any:
        inner = super().state_dict(*arguments, **options)  # type: ignore[misc]
        return {**inner, _STATE_KEY: self._ringfuse.save()}

    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
        self._ringfuse.check_may_load(state_dict.get(_STATE_KEY, {}))
        inner = {key: value for key, value in state_dict.items() if key != _STATE_KEY}
        super().load_state_dict(inner)
        self._ringfuse.load(state_dict.get(_STATE_KEY))
