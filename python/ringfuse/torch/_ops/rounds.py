"""Says which round a call of `ringfuse.torch` owes, by its `name` and its `process_set`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..._horovod.process_sets import ProcessSet, global_process_set
from ..._native import Round
from .._guard import Function, guard, scoped_name


def collective(
    scope: str, fixed_name: str | None = None, is_operator: bool = False
) -> Callable[[Function], Function]:
    """Guards a function that submits one call, under `scoped_name(scope, name)`.

    A function with a `fixed_name` always uses that name, on all ranks of the job.
    """

    def profile(call: Callable[[], Any]) -> Any:
        with torch.profiler.record_function(f"ringfuse:{scope}"):
            return call()

    def decorate(function: Function) -> Function:
        parameters = inspect.signature(function).parameters

        def refuse(error: BaseException, arguments: Any, keywords: Any) -> None:
            given = {**dict(zip(parameters, arguments)), **keywords}
            _refuse(scope, {"name": fixed_name} if fixed_name else given, error)

        return guard(function, refuse, profile, is_operator)

    return decorate


def _refuse(scope: str, given: dict[str, Any], error: BaseException) -> None:
    """A process set or a name that is itself the fault counts as if it had been left out."""
    process_set = given.get("process_set")
    comm = (process_set if isinstance(process_set, ProcessSet) else global_process_set)._comm
    try:
        owed = Round.named(scoped_name(scope, given.get("name")))
    except Exception:
        owed = Round.named(None)
    # A rank that is not in the set has no round in it.
    if comm is not None:
        comm.refuse(Round.barrier() if scope == "barrier" else owed, error)
