"""Makes a call take its round even if it raises an exception before it reaches the engine.

A round is the n-th call of all ranks under one name, and all unnamed calls share one name. If a
failed call took no round, this rank's next call would be reduced with the call that the other ranks
are still waiting in, and all would get a wrong number. So every public collective is decorated with
`collective`, which refuses the round in that case. The other ranks then get an error.

A flag for each thread says that the running call owes its round. The decorator sets the flag, and
the extension's `submit` clears it. A decorated function that is called within another has a round
of its own, and the outer call owes its round again afterwards. For example, `broadcast_object`
sends the length through the public `broadcast_`, and still owes the round of the bytes.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import torch

from ..._errors import HorovodInternalError
from ..._native import set_round_owed
from .compiler import CAN_ORDER_OPERATORS, Function, outside_graphs
from .process_sets import ProcessSet, global_process_set

UNNAMED = ""


def scoped_name(scope: str, name: object) -> str:
    """The name for the engine. As in Horovod, two kinds of collective may use one name at once."""
    return UNNAMED if name is None else f"{scope}.{name}"


def collective(
    scope: str, fixed_name: str | None = None, is_operator: bool = False
) -> Callable[[Function], Function]:
    """Decorates a function that submits one call, under `scoped_name(scope, name)`.

    The function's parameters `name` and `process_set`, if it has them, say which round it owes. A
    function with a `fixed_name` always uses that name, on all ranks of the job. One that
    `is_operator` does nothing but call one of `operators` when traced, so Dynamo may compile it.
    """

    def decorate(function: Function) -> Function:
        parameters = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            outer_owes = False
            try:
                outer_owes = set_round_owed(True)
                if not torch._C._autograd._profiler_enabled():
                    return function(*arguments, **keywords)
                with torch.profiler.record_function(f"ringfuse:{fixed_name or scope}"):
                    return function(*arguments, **keywords)
            except BaseException as error:
                owes = set_round_owed(False)
                if owes:
                    given = {**dict(zip(parameters, arguments)), **keywords}
                    _refuse(scope, {"name": fixed_name} if fixed_name else given, error)
                # If a round fails on all ranks, none of them goes on to the round of any outer
                # call.
                if owes or isinstance(error, HorovodInternalError):
                    vars(error)["_has_failed_a_round"] = True
                outer_owes &= "_has_failed_a_round" not in vars(error)
                raise
            finally:
                set_round_owed(outer_owes)

        traced = function if is_operator and CAN_ORDER_OPERATORS else None
        return cast(Function, outside_graphs(guarded, traced))

    return decorate


def _refuse(scope: str, given: dict[str, Any], error: BaseException) -> None:
    """A process set or a name that is itself the fault counts as if it had been left out."""
    process_set = given.get("process_set")
    comm = (process_set if isinstance(process_set, ProcessSet) else global_process_set)._comm
    # A rank that is not in the set has no round in it.
    if comm is not None:
        try:
            name = None if scope == "barrier" else scoped_name(scope, given.get("name"))
            comm.refuse(name, describe_error(error))
        except Exception:
            comm.refuse(UNNAMED, describe_error(error))


def describe_error(error: BaseException) -> str:
    """The exception as the other ranks are told of it, such as `KeyError: 'weight'`."""
    try:
        return f"{type(error).__name__}: {error}".rstrip(": ")
    except Exception:
        return type(error).__name__
