"""The two ways in which a `DistributedOptimizer` steps: on reduced gradients, or with Adasum."""

from __future__ import annotations

from typing import Any

import torch

from .._guard import refuse_tracing
from .._ops.allreduce import allreduce, grouped_allreduce
from .._ops.reduction import Adasum, Max
from .backward import members_of
from .gradient import values_of
from .unwrapped import NOT_THE_WRAPPER, refuse_step
from .wrapper import Closure, PlainStep, Stepper


class ReducingStepper(Stepper):
    reduces_gradients = True

    def before_scaler(self, scaler: object) -> None:
        self.replica.set_scaler(scaler)
        if not self.is_skipping:
            self.synchronize(may_check_later=True)

    @torch._disable_dynamo
    def synchronize(self, may_check_later: bool = False) -> None:
        refuse_tracing("the step of a DistributedOptimizer")
        self.claim_parameters()
        replica, members = self.replica, members_of(self.process_set)
        replica.before_step()
        checks_later = may_check_later and replica.can_check_gradients_later()
        if self.state.synchronize(members, replica.verification, replica, checks_later):
            replica.check_gradients_later()

    def before_plain_step(self) -> None:
        self.synchronize()
        self._after_step()

    def step(self, plain_step: PlainStep, closure: Closure | None) -> Any:
        if self.is_skipping:
            self.verify(unless_done=True)
        elif closure is None:
            self.synchronize(may_check_later=True)
        else:
            closure = self._with_reduction(closure)
        result = plain_step(closure)
        self._after_step()
        return result

    @torch._disable_dynamo
    def _after_step(self) -> None:
        self.state.after_step()
        self.replica.after_steps(1)

    def _with_reduction(self, closure: Closure) -> Closure:
        def evaluate() -> Any:
            loss = closure()
            self.synchronize(may_check_later=True)
            if not isinstance(self.plain, torch.optim.LBFGS):
                return loss
            # The line search of L-BFGS depends on the loss, and must decide alike on all ranks.
            own = torch.as_tensor(loss, dtype=getattr(loss, "dtype", torch.float64)).detach()
            return allreduce(own, op=self.reducer.reduction.op, process_set=self.process_set)

        return evaluate


class AdasumStepper(Stepper):
    def before_plain_step(self) -> None:
        refuse_step(NOT_THE_WRAPPER)

    def before_scaler(self, scaler: object) -> None:
        """Makes a scaler skip the step on all ranks if a gradient has overflowed on any."""
        grads = [values_of(each.grad) for each in self.parameters if each.grad is not None]
        own = torch.tensor([int(not all(grad.isfinite().all() for grad in grads))], device="cpu")
        if allreduce(own, op=Max, process_set=self.process_set) and grads:
            grads[0].fill_(torch.inf)

    def step(self, plain_step: PlainStep, closure: Closure | None) -> Any:
        """Combines the changes that each rank's own step has made to the weights."""
        self.claim_parameters()
        self.verify()
        weights = [each.detach() for each in self.parameters if each.requires_grad]
        before = [weight.clone() for weight in weights]
        result = plain_step(closure)
        changes = grouped_allreduce(
            [weight - old for weight, old in zip(weights, before)],
            name="ringfuse.changes of the weights",
            compression=self.reducer.compression,
            op=Adasum,
            process_set=self.process_set,
        )
        for weight, old, change in zip(weights, before, changes):
            torch.add(old, change, out=weight)
        self.replica.after_steps(1)
        return result
