"""Says which round a call of `ringfuse.torch` owes, by its `name` and its `process_set`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._native import Round
from .._guard import Function, guard
from .._job.process_sets import ProcessSet, global_process_set


def collective(
    scope: str, fixed_name: str | None = None, is_operator: bool = False
) -> Callable[[Function], Function]:
    """Guards a function that submits one call, which is unnamed or is called `scope.name`.

    The scope lets two kinds of collective use one name at once, as they may in Horovod. A function
    with a `fixed_name` always uses that name, on all ranks of the job.
    """

    def refuse(given: dict[str, Any], error: BaseException) -> None:
        """A process set or a name that is itself the fault counts as if it had been left out."""
        process_set = None if fixed_name else given.get("process_set")
        comm = (process_set if isinstance(process_set, ProcessSet) else global_process_set)._comm
        name = fixed_name or given.get("name")
        try:
            owed = Round.named(None if name is None else f"{scope}.{name}")
        except Exception:
            owed = Round.named(None)
        # A rank that is not in the set has no round in it.
        if comm is not None:
            comm.refuse(Round.barrier() if scope == "barrier" else owed, error)

    def profile(call: Callable[[], Any]) -> Any:
        with torch.profiler.record_function(f"ringfuse:{scope}"):
            return call()

    return lambda function: guard(function, refuse, profile, is_operator)
