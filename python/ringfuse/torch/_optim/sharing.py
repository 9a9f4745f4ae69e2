"""Finds out whether anything but its parameter holds a gradient's memory."""

from __future__ import annotations

import ctypes
import functools

import torch
from torch import Tensor


def is_shared(grad: Tensor) -> bool:
    """`grad` is the `.grad` of a parameter. Python's references to that object do not count."""
    return not grad.is_sparse and _holders(grad) != _holders_if_alone()


def unshare_gradient(parameter: Tensor) -> None:
    """Autograd may make a gradient of a buffer that it still reads, or that others have too."""
    if (grad := parameter.grad) is not None and is_shared(grad):
        parameter.grad = grad.clone()


def _holders(tensor: Tensor) -> tuple[int, int]:
    """How many references the tensor and its storage have in C++."""
    storage = tensor.untyped_storage()
    if _HAS_COUNTS:
        return tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)
    # Old releases have no calls for this. In all of them the count follows the vtable's address.
    count_at = ctypes.c_uint32.from_address
    return count_at(tensor._cdata + 8).value, count_at(storage._cdata + 8).value


_HAS_COUNTS = hasattr(Tensor, "_use_count") and hasattr(torch._C, "_storage_Use_Count")


@functools.cache
def _holders_if_alone() -> tuple[int, int]:
    parameter, grad = (torch.empty(1, device="cpu") for _ in range(2))
    parameter.grad = grad
    return _holders(grad)
