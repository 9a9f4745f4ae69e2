"""Keeps values out of files which a failed operation on a GPU may have written.

A stream that waits for an operation goes on when the operation's kernels have ended, well or not.
CUDA can fail a stream only together with its whole context, which an elastic job needs for its
recovery. So the check is made on the host, in the functions through which tensors leave PyTorch.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from .._native import confirm, confirm_readable
from ._guard import is_in_dynamo

# Functions that run before a file is opened, and so truncated. Those of PyTorch and safetensors are
# inner ones, which a program reaches however it has imported `save` or `save_file`.
_SAVERS = {
    "torch.serialization": ["_check_save_filelike"],
    "safetensors.torch": ["serialize", "serialize_file"],
    "numpy": ["save", "savez", "savez_compressed", "savetxt"],
}


@functools.cache
def confirm_before_saving() -> None:
    """Installs the checks. A program that makes no call on a GPU gets none."""
    # `torch.save`, `torch.package` and `pickle` ask each registered package where a storage lies,
    # in the order of these numbers. PyTorch's own begin at 10, and no two may be equal.
    torch.serialization.register_package(-7464, lambda storage: confirm(), lambda *_: None)
    for module, names in _SAVERS.items():
        # The program may import the module later. If that fails, the module saves nothing.
        with contextlib.suppress(Exception):
            for name in names:
                _precede(importlib.import_module(module), name, confirm)
    # A data loader converts tensors in each step, so this check must not wait for running kernels.
    _precede(torch.Tensor, "numpy", confirm_readable)


def _precede(owner: object, name: str, check: Callable[[], None]) -> None:
    """Has a function, if this release has it, run `check` first."""
    function = getattr(owner, name, None)
    if function is None:
        return

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not is_in_dynamo():
            check()
        return function(*args, **kwargs)

    setattr(owner, name, checked)
