"""Waiting for asynchronous calls."""

from typing import Any

from ..._horovod import handles
from .._guard import outside_graphs


@outside_graphs
def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once. After True, the name may be used again."""
    return handles.poll(handle)


@outside_graphs
def synchronize(handle: int) -> Any:
    """Waits for an asynchronous call and returns its result. A second call returns None.

    For CUDA tensors it returns once the call has been launched, and the current stream waits for
    the result. If the call fails after that, later calls and `torch.save` raise its error.
    """
    return handles.synchronize(handle)
