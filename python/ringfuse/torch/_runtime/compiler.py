"""Tells whether PyTorch is tracing or compiling, and keeps Dynamo out of ringfuse's own code.

Nothing here imports `torch._dynamo`, which takes seconds and changes PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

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
    if is_in_dynamo() or torch._C._is_tracing():
        return True
    if torch._C._len_torch_dispatch_stack():
        modes = _get_current_dispatch_mode_stack()
        return any(type(mode).__name__ in _TRACING_MODES for mode in modes)
    return torch._C._is_torch_function_mode_enabled() and _is_tracing_before_dispatch()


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


def outside_graphs(function: Function, traced: Callable[..., Any] | None = None) -> Function:
    """Under `torch.compile`, the graph ends before the function, which then runs as plain Python.

    If there is a `traced` form of the function, Dynamo puts that into its graph instead.
    """

    @_never_compile
    @functools.wraps(function)
    def uncompiled(*arguments: Any, **keywords: Any) -> Any:
        if is_in_dynamo():
            if traced is not None:
                return traced(*arguments, **keywords)
            torch._dynamo.graph_break()
        compiler = _eval_frame.set_eval_frame(None)
        try:
            return function(*arguments, **keywords)
        finally:
            _eval_frame.set_eval_frame(compiler)

    return cast(Function, uncompiled)
