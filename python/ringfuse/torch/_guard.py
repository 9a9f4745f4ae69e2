"""What stands around every call of both fronts: Dynamo, tracing, the profiler and the round.

A call that raises before it reaches the extension must still take its round, or else this rank's
next call would be reduced with the one that the other ranks are waiting in. A flag for each thread
says that the running call owes its round. `guard` sets the flag, and the extension's entries clear
it. A guarded function that is called within another has a round of its own, and the outer call owes
its round again afterwards. For example, `broadcast_object` sends the length through the public
`broadcast_`, and still owes the round of the bytes.

Nothing here imports `torch._dynamo`, which takes seconds and changes PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import profiler
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._errors import HorovodInternalError
from .._native import set_round_owed

Function = TypeVar("Function", bound=Callable[..., Any])

_eval_frame = torch._C._dynamo.eval_frame
# Dynamo replaces a call of this function by True.
is_in_dynamo: Callable[[], bool] = (
    getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    or torch._utils.is_compiling
)
# Without this, a compiler could reorder collectives, or drop one whose result a rank does not use.
CAN_ORDER_OPERATORS = hasattr(torch.library.Library, "_register_effectful_op")
_TRACING_MODES = {"ProxyTorchDispatchMode", "FakeTensorMode", "FunctionalTensorMode"}


def is_tracing() -> bool:
    """Whether PyTorch is recording operators into a graph, or is running them on fake tensors."""
    if is_in_dynamo() or _is_tracing():
        return True
    if _len_torch_dispatch_stack():
        modes = _get_current_dispatch_mode_stack()
        return any(type(mode).__name__ in _TRACING_MODES for mode in modes)
    return _is_torch_function_mode_enabled() and _is_tracing_before_dispatch()


def refuse_tracing(call: str) -> None:
    """For a call that has no operator, and that a graph would therefore silently lack."""
    if is_tracing():
        raise RuntimeError(f"{call} cannot be traced here. Call it outside the traced function")


def _is_tracing_before_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def _never_compile(function: Function) -> Function:
    """Makes Dynamo leave a call of the function alone. It may still inline the function."""
    if hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(function.__code__)
    else:
        skip = _eval_frame._FrameAction.SKIP
        strategy = _eval_frame._FrameExecStrategy(skip, skip)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def outside_graphs(function: Function) -> Function:
    """Under `torch.compile`, the graph ends before the function, which runs as plain Python."""

    @_never_compile
    @functools.wraps(function)
    def uncompiled(*arguments: Any, **keywords: Any) -> Any:
        if is_in_dynamo():
            torch._dynamo.graph_break()
        compiler = _eval_frame.set_eval_frame(None)
        try:
            return function(*arguments, **keywords)
        finally:
            _eval_frame.set_eval_frame(compiler)

    return cast(Function, uncompiled)


def scoped_name(scope: str, name: str | None) -> str | None:
    """The name for the engine. As in Horovod, two kinds of collective may use one name at once."""
    return None if name is None else f"{scope}.{name}"


def guard(
    function: Function,
    refuse: Callable[[BaseException, tuple[Any, ...], dict[str, Any]], None],
    profile: Callable[[Callable[[], Any]], Any],
    is_operator: bool = False,
) -> Function:
    """Guards a function that submits one call, and keeps it `outside_graphs`.

    `refuse` gets the error and the arguments. While the profiler is on, `profile` makes
    the call. Dynamo may compile a function that `is_operator`, which only calls one when traced.
    """

    # A second wrapper would add a tenth to the time of a small call.
    @_never_compile
    @functools.wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        if is_in_dynamo():
            if is_operator and CAN_ORDER_OPERATORS:
                return function(*arguments, **keywords)
            torch._dynamo.graph_break()
        outer_owes = False
        compiler = _eval_frame.set_eval_frame(None)
        try:
            outer_owes = set_round_owed(True)
            if profiler._is_profiler_enabled:
                return profile(functools.partial(function, *arguments, **keywords))
            return function(*arguments, **keywords)
        except BaseException as error:
            owes = set_round_owed(False)
            if owes:
                refuse(error, arguments, keywords)
            # If a round fails on all ranks, none of them goes on to the round of an outer call.
            if owes or isinstance(error, HorovodInternalError) or hasattr(error, "_is_refused"):
                outer_owes = False
            raise
        finally:
            set_round_owed(outer_owes)
            _eval_frame.set_eval_frame(compiler)

    return cast(Function, guarded)
