"""Local SGD, in which ranks step alone and combine their weights only once in each period."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compression import Compression, Compressor
from .._job.process_sets import ProcessSet, global_process_set, is_member
from .._ops.allgather import allgather
from .._ops.allreduce import delegate_compression, start_allreduce
from .._ops.objects import broadcast_state
from .._ops.reduction import ActiveAverage, Reduction
from .._ops.rounds import collective
from .gradient import Owner
from .wrapper import Closure, PlainStep, Stepper, Wrapper, check_is_plain, wrap

_STATE_KEY = "ringfuse.local_sgd"


def LocalSGD(
    optimizer: Optimizer,
    period: int,
    *,
    outer_rate: float = 1.0,
    outer_momentum: float = 0.0,
    compression: Compressor = Compression.none,
    process_set: ProcessSet = global_process_set,
    name: str | None = None,
) -> Any:
    """An instance of the optimizer's class with which each rank takes `period` steps alone.

    The ranks then average how far their weights have moved. An outer SGD with Nesterov momentum
    takes that mean as its gradient, and updates the weights from which the period started. With the
    default rate and momentum, that simply averages the weights. End each epoch with
    `join_and_sync`.

    Two such optimizers whose parameters have the same shapes each need a `name`.
    """
    check_is_plain(optimizer)
    if not isinstance(period, int) or period < 1:
        raise ValueError(f"the period must be a whole number of at least 1, not {period!r}")
    if not (math.isfinite(outer_rate) and outer_rate >= 0 and 0 <= outer_momentum < 1):
        raise ValueError(
            "outer_rate must be at least 0, and outer_momentum at least 0 and below 1, but they "
            f"are {outer_rate!r} and {outer_momentum!r}"
        )
    owner = Owner(process_set, compression=compression)
    stepper = LocalStepper(optimizer, owner, period, outer_rate, outer_momentum, name)
    return wrap(_Local, stepper)


class LocalStepper(Stepper):
    def __init__(
        self,
        plain: Optimizer,
        owner: Owner,
        period: int,
        rate: float,
        momentum: float,
        name: str | None,
    ) -> None:
        self.is_member = is_member(owner.process_set)
        super().__init__(plain, owner, {})
        self._period, self._rate, self._momentum, self._name = period, rate, momentum, name
        self.load(None)

    def load(self, state: dict[str, Any] | None) -> None:
        """`start` has the weights from which the period started, and is empty between periods."""
        state = state or {"local_steps": 0, "outer_steps": 0, "start": [], "velocity": []}
        self.local_steps, self.outer_steps = state["local_steps"], state["outer_steps"]
        self.start, self.velocity = (
            [saved.to(weight, copy=True) for saved, weight in zip(state[key], self._weights())]
            for key in ("start", "velocity")
        )

    def state(self) -> dict[str, Any]:
        return {
            key: getattr(self, key) for key in ("local_steps", "outer_steps", "start", "velocity")
        }

    def name(self) -> str:
        shapes = [list(each.shape) for each in self.parameters]
        count = sum(each.numel() for each in self.parameters)
        weights = f"{count} weights in {len(shapes)} tensors, starting with {shapes[:3]}"
        return f"local SGD of {self._name or weights}"

    def _weights(self) -> list[Tensor]:
        return [it.detach() for it in self.parameters if it.is_floating_point() or it.is_complex()]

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
        self.start += [weight.clone() for weight in self._weights()[len(self.start) :]]

    @torch._disable_dynamo
    def _after_step(self) -> None:
        self.local_steps += 1
        if self.local_steps >= self._period:
            self.start_outer_step()()

    def start_outer_step(self) -> Callable[[], None]:
        """Sends this rank's changes. The result waits for the mean, and applies it."""
        self._before_step()
        return self._send(self.name(), self.owner.process_set)

    @collective("allreduce")
    def _send(self, name: str, process_set: ProcessSet) -> Callable[[], None]:
        weights = self._weights()
        changes = [start - weight for start, weight in zip(self.start, weights)]
        options = Reduction(ActiveAverage)
        options, compression = delegate_compression(changes, options, self.owner.compression)
        sent, contexts = zip(*map(compression.compress, changes))
        operation = start_allreduce(sent, name, options, process_set, True, will_wait=False)

        def finish() -> None:
            means = list(map(compression.decompress, operation.wait(), contexts))
            if self._momentum:
                self.velocity += map(torch.zeros_like, weights[len(self.velocity) :])
                for mean, velocity in zip(means, self.velocity):
                    velocity.mul_(self._momentum).add_(mean)
                    mean.add_(velocity, alpha=self._momentum)
            for weight, start, mean in zip(weights, self.start, means):
                torch.sub(start, mean, alpha=self._rate, out=weight)
            self.start, self.local_steps, self.outer_steps = [], 0, self.outer_steps + 1

        return finish

    def catch_up(self) -> None:
        """After a join, takes the result of the outer steps that this rank has missed."""
        process_set = self.owner.process_set
        own = torch.tensor([self.outer_steps], device="cpu")
        steps = allgather(own, "ringfuse.outer steps", process_set).tolist()

        def load(saved: Any) -> None:
            for weight, newest in zip(self._weights(), saved[0]):
                weight.copy_(newest)
            self.load(saved[1])

        if len(set(steps)) > 1:
            root = process_set.ranks[steps.index(max(steps))]
            guarded = collective("broadcast")(broadcast_state)
            guarded(lambda: (self._weights(), self.state()), load, root, process_set=process_set)


class _Local(Wrapper):
    def state_dict(self: Any, *arguments: Any, **options: Any) -> Any:
        inner = super().state_dict(*arguments, **options)  # type: ignore[misc]
        return {**inner, _STATE_KEY: self._ringfuse.state()}

    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
        inner = {key: value for key, value in state_dict.items() if key != _STATE_KEY}
        super().load_state_dict(inner)
        self._ringfuse.load(state_dict.get(_STATE_KEY))
