"""PyTorch's futures, in the form in which its C++ code can wait for them too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ._guard import outside_graphs
from ._streams import side_stream
from ._tensors import Tensors


def new_promise(tensors: Tensors) -> tuple[Any, Any]:
    """What to `complete`, and the future to hand out. The result will hold the `tensors`."""
    promise: Any = torch.futures.Future(devices=list({it.device for it in tensors if it.is_cuda}))
    # C++ would take an exception for the result, unless a callback raises it.
    return promise, promise.then(_value_of)


@outside_graphs
def _value_of(future: Any) -> Any:
    return future.value()


def complete(promise: Any, result: Callable[[], object]) -> None:
    """Runs the future's callbacks."""
    try:
        value = result()
    except Exception as error:
        promise.set_exception(error)
    else:
        promise.set_result(value)


def complete_aside(promise: Any, result: Callable[[], object], on_gpu: torch.Tensor) -> None:
    """For a call that has been launched. Only a stream that waits for the future is held up."""
    with torch.cuda.stream(side_stream(on_gpu.get_device())):
        complete(promise, result)
