"""Keeps an optimizer from silently stepping alone where its script takes it to be distributed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..._errors import program_error
from ..._horovod.process_sets import global_process_set

# Our key among an optimizer's hooks. PyTorch's own keys are numbers.
_KEY = "ringfuse"
NOT_THE_WRAPPER = (
    "the script steps the optimizer that it has wrapped. Step the one that "
    "hvd.DistributedOptimizer or hvd.LocalSGD has returned"
)


def set_step_guard(plain: Any, guard: Callable[[], None] | None) -> None:
    """Makes each step of the optimizer call `guard` first, or for None ends that."""
    hooks = getattr(plain, "_optimizer_step_pre_hooks", {})
    hooks.pop(_KEY, None)
    getattr(plain, "__dict__", {}).pop("__reduce_ex__", None)
    if guard is not None:
        hooks[_KEY] = lambda *_: guard()


def refuse_step(why: str) -> None:
    """One process may always step alone, whether or not it has started a job."""
    if global_process_set._comm is not None and len(global_process_set.ranks) > 1:
        raise program_error(f"this step would make the ranks' weights differ, because {why}")


def reduce_to_copy(plain: Any) -> Any:
    """What `copy` and `pickle` make of a distributed optimizer, and of each copy of one."""
    twin = object.__new__(type(plain))
    vars(twin).update({name: it for name, it in vars(plain).items() if name != "__reduce_ex__"})
    return restore_copy, (twin,)


def restore_copy(plain: Any) -> Any:
    """Users' pickles name this function, so it must keep its name and its module."""
    why = (
        "the optimizer is a copy of a distributed one. Wrap it again, with "
        "hvd.DistributedOptimizer or hvd.LocalSGD. To step on one rank alone, load its state_dict "
        "into a new optimizer"
    )
    # A shallow copy must not share its hooks with the original.
    if hasattr(plain, "_optimizer_step_pre_hooks"):
        plain._optimizer_step_pre_hooks = plain._optimizer_step_pre_hooks.copy()
    set_step_guard(plain, functools.partial(refuse_step, why))
    own = weakref.ref(plain)
    vars(plain)["__reduce_ex__"] = lambda _: reduce_to_copy(own())
    return plain
