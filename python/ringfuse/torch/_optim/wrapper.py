"""Makes an optimizer that shares all its state with a plain one, and steps with other ranks."""

from __future__ import annotations

import functools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from ..._native import OptimizerState
from .._ops.job import check_has_all_ranks
from .._ops.reduction import engine_op
from .backward import hook_of, members_of
from .gradient import parameters_of
from .reductions import Reducer
from .replica import Replica
from .unwrapped import NOT_THE_WRAPPER, reduce_to_copy, refuse_step, set_step_guard

Closure = Callable[[], Any]
# The plain optimizer's step, with all its arguments but the closure.
PlainStep = Callable[[Any], Any]
# Among these is the code of the wrapper that runs the hooks of a step.
_HOOKED_STEP = Optimizer.profile_hook_step.__code__.co_consts


class Stepper:
    """All that ringfuse adds to one optimizer. This base class makes plain steps."""

    reduces_gradients = False
    replica_class = Replica

    def __init__(
        self, plain: Optimizer, reducer: Reducer, names: dict[Tensor, str], is_verified: bool
    ) -> None:
        self.plain, self.reducer, self._names = plain, reducer, names
        self.replica = self.replica_class(plain, is_verified)
        self.process_set = reducer.process_set
        self.parameters: list[Tensor] = []
        self.is_skipping = self.has_stepped = False
        # What a scheduler has put in the place of the distributed optimizer's `step`.
        self.replaced_step: Any = None
        # An optimizer that forwards to another has that one as an attribute.
        needs_sparse = any(isinstance(it, SparseAdam) for it in [plain, *vars(plain).values()])
        makes_dense = reducer.sparse_as_dense and not needs_sparse
        op = engine_op(reducer.reduction.op) if self.reduces_gradients else None
        options = reducer.plain_options() if self.reduces_gradients else None
        self.state = OptimizerState(reducer, self.process_set, op, makes_dense, options)
        reducer.stepper = weakref.ref(self)
        self.claim_parameters()

    def claim_parameters(self) -> None:
        """Makes the optimizer the owner of its parameters."""
        self.follow_parameters()
        self.state.claim()

    def follow_parameters(self) -> None:
        """The program may have changed the optimizer's lists of parameters."""
        given = parameters_of(self.plain)
        if len(given) != len(self.parameters) or not all(map(operator.is_, given, self.parameters)):
            names = [self._names.get(it, f"parameter {index}") for index, it in enumerate(given)]
            self.state.set_parameters(list(map(hook_of, given)), names)
            self.replica.set_parameters(given, names)
            self.parameters = given

    @torch._disable_dynamo
    def verify(self, unless_done: bool = False) -> None:
        """Compares the ranks' replicas, perhaps only if `synchronize` has not done so already."""
        members, verification = members_of(self.process_set), self.replica.verification
        if not (unless_done and verification.is_done(members)):
            self.replica.before_step()
            verification.verify(members, self.replica)

    def before_plain_step(self) -> None:
        """Runs if the script steps the plain optimizer, and has never stepped the wrapper."""

    def before_scaler(self, scaler: object) -> None:
        """Runs before a GradScaler reads the gradients."""

    def synchronize(self) -> None:
        """Does what must happen between the backward passes and the step."""

    def step(self, plain_step: PlainStep, closure: Closure | None) -> Any:
        return plain_step(closure)


# The two optimizers share their attributes, so what is only the distributed one's lies here.
stepper_of: weakref.WeakKeyDictionary[Wrapper, Stepper] = weakref.WeakKeyDictionary()


class _StepAttribute:
    """Lets each of the two optimizers have its own `step`, although they share their attributes.

    A scheduler replaces the `step` of the optimizer for which it was made.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # This keeps PyTorch from wrapping the function, which would run the step's hooks twice.
        vars(function).update(hooked=True)

    def __get__(self, instance: Any, _: object = None) -> Any:
        if instance is None:
            return self._function
        return instance._ringfuse.replaced_step or types.MethodType(self._function, instance)

    def __set__(self, instance: Any, step: object) -> None:
        instance._ringfuse.replaced_step = step

    def __delete__(self, instance: Any) -> None:
        self.__set__(instance, None)


class Wrapper:
    """The first base of a distributed optimizer's class. The second is the plain class."""

    @property
    def _ringfuse(self) -> Any:
        # Lightning's wrapper derives from this class, and forwards the attributes that it lacks.
        if self not in stepper_of:
            raise AttributeError("_ringfuse")
        return stepper_of[self]

    @_StepAttribute
    def step(self: Any, closure: Closure | None = None, *arguments: Any, **options: Any) -> Any:
        # A scheduler that was made for the plain optimizer must see that optimizer step.
        step = vars(self).get("step") or super().step  # type: ignore[misc]

        def plain_step(closure: Closure | None) -> Any:
            first = (closure,) if closure is not None or arguments else ()
            return step(*first, *arguments, **options)

        stepper = self._ringfuse
        if not stepper.has_stepped:
            check_has_all_ranks()
            stepper.has_stepped = True
            set_step_guard(stepper.plain, None)
        return stepper.step(plain_step, closure)

    @torch._disable_dynamo
    def zero_grad(self: Any, *arguments: Any, **options: Any) -> Any:
        self._ringfuse.claim_parameters()
        self._ringfuse.state.before_clearing()
        result = super().zero_grad(*arguments, **options)  # type: ignore[misc]
        self._ringfuse.state.after_clearing()
        return result

    def add_param_group(self: Any, *arguments: Any, **options: Any) -> None:
        super().add_param_group(*arguments, **options)  # type: ignore[misc]
        self._ringfuse.claim_parameters()

    def load_state_dict(self: Any, *arguments: Any, **options: Any) -> None:
        super().load_state_dict(*arguments, **options)  # type: ignore[misc]
        self._ringfuse.claim_parameters()
        self._ringfuse.replica.verification.restart()

    def __reduce_ex__(self, _: Any) -> Any:
        return reduce_to_copy(self._ringfuse.plain)


def runs_step_hooks(optimizer: Any) -> bool:
    """In PyTorch 2.1, any use of `torch.compile` takes the hooks out of all optimizers' steps."""
    step = type(optimizer).step
    while step and getattr(step, "__code__", step) not in _HOOKED_STEP:
        step = getattr(step, "__wrapped__", None)
    return step is not None


def check_is_plain(optimizer: object) -> None:
    if isinstance(optimizer, Wrapper):
        raise ValueError("the optimizer is already distributed")
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")


def wrap(wrapper: Any, stepper: Stepper) -> Any:
    """`wrapper` is a subclass of `Wrapper`."""
    plain_class: Any = type(stepper.plain)
    result: Any = object.__new__(_subclass(wrapper, plain_class))
    object.__setattr__(result, "__dict__", vars(stepper.plain))
    stepper_of[result] = stepper
    set_step_guard(stepper.plain, functools.partial(_before_plain_step, weakref.ref(stepper)))
    return result


@torch._disable_dynamo
def _before_plain_step(ours: Callable[[], Stepper | None]) -> None:
    """The script may have dropped the distributed optimizer, by not assigning it."""
    if stepper := ours():
        stepper.before_plain_step()
    else:
        refuse_step(NOT_THE_WRAPPER)


@functools.cache
def _subclass(wrapper: type, plain: type) -> type:
    body = {"__module__": plain.__module__}
    return types.new_class(plain.__name__, (wrapper, plain), exec_body=lambda it: it.update(body))
