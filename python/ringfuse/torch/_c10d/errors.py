"""The exceptions of the backend, which are of the classes that PyTorch's own backends raise."""

from __future__ import annotations

import torch.distributed as dist

from ..._errors import HorovodInternalError, RefusedError


class ArgumentError(dist.DistBackendError, ValueError):
    """This rank's own arguments have been refused. Gloo raises either of the two base classes."""


class GroupTimeoutError(dist.DistBackendError):
    """A call has outlasted its timeout, which has ended its group."""


def translated(error: BaseException) -> BaseException:
    if not isinstance(error, HorovodInternalError):
        return error
    if isinstance(error, RefusedError):
        return ArgumentError(str(error))
    return (GroupTimeoutError if error._kind == "Stalled" else dist.DistBackendError)(str(error))
