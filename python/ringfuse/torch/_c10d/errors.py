"""The exceptions of the backend, which are of the classes that PyTorch's own backends raise."""

from __future__ import annotations

import torch.distributed as dist

from ..._errors import HorovodInternalError, RefusedError


class ArgumentError(dist.DistBackendError, ValueError):
    """This rank's own arguments have been refused. Gloo raises either of the two base classes."""


def translated(error: HorovodInternalError) -> Exception:
    return (ArgumentError if isinstance(error, RefusedError) else dist.DistBackendError)(str(error))
